//! One run of a VMM. A start that fails at any step leaves nothing behind, and says what the guest last printed.

use std::sync::Arc;
use std::time::Duration;

use aenv_egress::{Outside, Policy};
use aenv_proto::daemon::{self as wire, CaptureRequest, Console, Host, StartVmRequest, Started};
use aenv_proto::guest::VolumeMount;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tokio_util::sync::CancellationToken;

use crate::agent::Agent;
use crate::daemon::{Daemon, vm_id};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::manifest::{Drive, Manifest, Memory, Shape};
use crate::outlet::Outlet;
use crate::remote::Remote;
use crate::storage::{Kept, Storage};
use crate::team::Team;
use crate::vmm::{DiskRate, Driver};

/// A boot takes a second with KVM, and under a minute on a CPU that is emulated twice over.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restore takes well under a second, unless the host's own CPU is emulated and the snapshot is not cached.
const RESTORE_LIMIT: Duration = Duration::from_secs(180);
/// A capture takes as long as copying the memory that has changed.
const CAPTURE_LIMIT: Duration = Duration::from_secs(600);
/// A start that maps a memory file of its own faults in about this much, so siblings may together copy as much instead.
const PATCH_BUDGET: u64 = 32 << 20;
/// Copying more takes longer than those faults.
const MAX_PATCH: u64 = 16 << 20;
const ID_LENGTH: usize = 20;
const CONSOLE_LINES: usize = 15;

/// The id alone opens a sandbox's ports, so it has 103 bits.
pub fn random_id() -> String {
    let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..ID_LENGTH).filter_map(|_| alphabet.choose(&mut rand::rng())).copied().map(char::from).collect()
}

pub fn is_random_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

/// What all machines share.
#[derive(Clone)]
pub struct Site {
    pub daemon: Daemon,
    pub host: Arc<Host>,
    pub storage: Arc<Storage>,
    pub remote: Arc<Remote>,
    pub outside: Arc<Outside>,
}

pub struct Machine {
    pub id: String,
    pub link: Link,
    /// Without one, its packets have nowhere to go.
    pub outlet: Option<Outlet>,
    site: Site,
    disk_rate: DiskRate,
    /// Kept between uses that went well, so that a stopped guest can go on even while the daemon is away.
    driver: Mutex<Option<Driver>>,
    /// Ends a start or a capture that is under way.
    abort: CancellationToken,
}

pub struct Capture {
    pub kept: Arc<Kept>,
    pub added_bytes: u64,
}

/// How a machine starts from a manifest.
#[derive(Clone, Copy)]
pub enum Start {
    /// From the disk alone.
    Boot,
    /// With its memory if it has that, as one of so many that do the same.
    AsOneOf(u64),
    /// With its memory, while the daemon notes what it reads.
    Traced,
}

impl Start {
    pub const ALONE: Self = Self::AsOneOf(1);
    /// For a state that is meant to be used again and again.
    pub const SHARED: Self = Self::AsOneOf(u64::MAX);
}

impl Machine {
    /// Starts nothing.
    pub fn new(site: &Site, id: String, abort: CancellationToken) -> Self {
        let link = Link::new(site.daemon.clone(), id.clone());
        Self { link, id, outlet: None, site: site.clone(), disk_rate: DiskRate::default(), driver: None.into(), abort }
    }

    pub fn with_outlet(self, team: &Team, policy: &Policy, volumes: Vec<VolumeMount>) -> Self {
        Self { outlet: Some(Outlet::new(&self.site, &self.link, team, policy, volumes)), ..self }
    }

    pub fn limited(self, disk_rate: DiskRate) -> Self {
        Self { disk_rate, ..self }
    }

    /// Boots a guest from the disks of `manifest`, and gives it to `work`. It stays running if that succeeds.
    pub async fn boot<T, Work: Future<Output = Result<T>>>(
        &self,
        manifest: &Manifest,
        standby: bool,
        work: impl FnOnce(Agent) -> Work,
    ) -> Result<T> {
        let request = StartVmRequest { standby, ..self.request(manifest) };
        let steps = async |_| {
            if let Some(outlet) = &self.outlet {
                outlet.open(outlet.prepare().await?);
            }
            let mut driver = self.take_driver().await?;
            driver.boot(&self.site.host, manifest, standby).await?;
            driver.limit_disks(manifest, self.disk_rate).await?;
            self.put_back(driver);
            work(self.within(BOOT_LIMIT, Agent::after_boot(&self.link)).await?).await
        };
        self.launch(request, BOOT_LIMIT + RESTORE_LIMIT, steps).await
    }

    /// Restores a guest, or boots it, and gives it to `greet`, which is told
    /// whether it was restored. It stays running if that succeeds.
    pub async fn start<Greet: Future<Output = Result<()>>>(
        &self,
        kept: &Kept,
        start: Start,
        greet: impl FnOnce(Agent, bool) -> Greet,
    ) -> Result<()> {
        let manifest = kept.sound_manifest()?;
        let (max_patch_bytes, memory) = match start {
            Start::Boot => (0, None),
            Start::AsOneOf(siblings) => (MAX_PATCH.min(PATCH_BUDGET / siblings), manifest.memory.clone()),
            Start::Traced => (0, manifest.memory.clone()),
        };
        let Some(Memory { layers, device_state, fingerprint }) = memory else {
            let work = async |mut agent: Agent| {
                agent.set_image(&manifest.image).await?;
                if let Some(outlet) = &self.outlet {
                    outlet.equip(&mut agent, false).await?;
                }
                greet(agent, false).await
            };
            return self.boot(&manifest, false, work).await;
        };
        let snapshot = Some(wire::Snapshot { memory_layers: layers, device_state, fingerprint });
        let (template, trace) = (kept.is_template(), matches!(start, Start::Traced));
        let request = StartVmRequest { snapshot, template, max_patch_bytes, trace, ..self.request(&manifest) };
        let steps = async |Started { needs_patch }| {
            let patch = async { Ok(self.site.daemon.rpc().patch_memory(vm_id(&self.id)).await.map(drop)?) };
            let restore = async {
                let mut driver = self.take_driver().await?;
                driver.restore(needs_patch.then_some(patch)).await?;
                driver.limit_disks(&manifest, self.disk_rate).await?;
                self.put_back(driver);
                Agent::after_restore(&self.link).await
            };
            let Some(outlet) = &self.outlet else { return greet(restore.await?, true).await };
            let (mut agent, gateway) = tokio::try_join!(restore, outlet.prepare())?;
            // Before the outlet opens, so that no new connection is among them. A template has none.
            let had_volumes = !template && agent.hang_up().await?;
            outlet.open(gateway);
            outlet.equip(&mut agent, had_volumes).await?;
            greet(agent, true).await
        };
        self.launch(request, RESTORE_LIMIT, steps).await
    }

    /// Stops the guest, and takes what it has changed. Whatever the outcome, `stopped` then says if it has to be let go on.
    /// `outline` gives all of the manifest but its data.
    pub async fn capture(&self, outline: &Manifest, memory: bool, stopped: &mut bool) -> Result<Capture> {
        let steps = async {
            self.site.daemon.rpc().prepare_capture(vm_id(&self.id)).await?;
            let mut driver = self.take_driver().await?;
            *stopped = true;
            driver.stop().await?;
            if !memory {
                self.put_back(driver);
                return self.capture_disk(outline).await;
            }
            let _capturing = self.site.storage.capturing().await;
            let captured = driver.save(self.take_layers(true)).await;
            // It is the daemon that is more likely to fail.
            if !matches!(captured, Err(Error::Vmm { .. })) {
                self.put_back(driver);
            }
            let mut captured = captured?;
            let state = self.site.daemon.rpc().collect_state(vm_id(&self.id)).await?.into_inner();
            let (layers, fingerprint) =
                (std::mem::take(&mut captured.memory_layers), self.site.host.fingerprint.clone());
            captured.added_bytes += state.bytes;
            Ok(self.keep(outline, captured, Some(Memory { layers, device_state: state.id, fingerprint })))
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// Of a guest that is stopped, or known to write nothing.
    pub async fn capture_disk(&self, outline: &Manifest) -> Result<Capture> {
        let _capturing = self.site.storage.capturing().await;
        Ok(self.keep(outline, self.take_layers(false).await?, None))
    }

    fn keep(&self, outline: &Manifest, captured: wire::Captured, memory: Option<Memory>) -> Capture {
        let wire::Captured { disk_layers, drive_layers, added_bytes, .. } = captured;
        let drives = outline.drives.iter().zip(drive_layers).map(|(bay, stack)| Drive { layers: stack.ids, ..*bay });
        let empty = Manifest::new(outline.shape, outline.image.clone());
        let kept = self.site.storage.keep(Manifest { disk_layers, memory, drives: drives.collect(), ..empty });
        Capture { kept, added_bytes }
    }

    /// Lets the guest go on, and returns how far its clock has fallen behind, if that is known. It can be tried again.
    pub async fn go_on(&self) -> Result<Option<Duration>> {
        let steps = async {
            let mut driver = self.take_driver().await?;
            driver.go_on().await.inspect(|_| self.put_back(driver))
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// Also ends when the machine is no longer wanted.
    pub async fn within<T>(&self, limit: Duration, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.abort.run_until_cancelled(tokio::time::timeout(limit, steps)).await;
        outcome.ok_or(Error::Stopped)?.unwrap_or(Err(Error::TooSlow(limit)))
    }

    /// The same, and when its VMM exits.
    pub async fn while_alive<T>(&self, limit: Duration, steps: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = self.within(limit, steps) => outcome,
            _ = self.site.daemon.wait(&self.id) => Err(Error::Stopped),
        }
    }

    pub async fn destroy(&self) -> Console {
        self.link.cut();
        let console = self.site.daemon.destroy(&self.id).await;
        self.site.storage.tidy_soon();
        console
    }

    async fn take_layers(&self, memory: bool) -> Result<wire::Captured> {
        Ok(self.site.daemon.rpc().capture(CaptureRequest { id: self.id.clone(), memory }).await?.into_inner())
    }

    async fn take_driver(&self) -> Result<Driver> {
        let kept = self.driver.lock().take();
        match kept {
            Some(driver) => Ok(driver),
            None => Driver::connect(&self.site.daemon, &self.site.host, &self.id).await,
        }
    }

    fn put_back(&self, driver: Driver) {
        *self.driver.lock() = Some(driver);
    }

    fn request(&self, manifest: &Manifest) -> StartVmRequest {
        let Shape { cpu_count, memory_mib, disk_mib } = manifest.shape;
        let (id, disk_layers) = (self.id.clone(), manifest.disk_layers.clone());
        let drive = |Drive { size_mib, read_only, layers }| wire::Drive { size_mib, read_only, layers };
        let drives = manifest.drives.iter().cloned().map(drive).collect();
        StartVmRequest { id, cpu_count, memory_mib, disk_mib, disk_layers, drives, ..Default::default() }
    }

    async fn launch<T, Steps: Future<Output = Result<T>>>(
        &self,
        request: StartVmRequest,
        limit: Duration,
        steps: impl FnOnce(Started) -> Steps,
    ) -> Result<T> {
        let attempt = async {
            // Never abandoned, or the destroy could reach the daemon first.
            let started = self.site.daemon.rpc().start_vm(request).await?.into_inner();
            self.while_alive(limit, steps(started)).await
        };
        match tokio::time::timeout(limit, attempt).await.unwrap_or(Err(Error::TooSlow(limit))) {
            Ok(made) => Ok(made),
            // Also when the start itself failed: the answer may be all that was lost.
            Err(error) => Err(explain(error, self.destroy().await)),
        }
    }
}

/// Adds what the daemon knows to an error. A storage error is the cause of whatever else was seen.
pub fn explain(error: Error, console: Console) -> Error {
    if !console.storage_error.is_empty() {
        return Error::Storage(console.storage_error);
    }
    let printable = printable(&console.tail);
    let mut lines: Vec<&str> = printable.lines().filter(|line| !line.is_empty()).collect();
    // The stack trace that follows a panic would push its reason out.
    if let Some(panic) = lines.iter().rposition(|line| line.contains("Kernel panic")) {
        lines.truncate(panic + 1);
    }
    match &lines[lines.len().saturating_sub(CONSOLE_LINES)..] {
        [] => error,
        last => Error::WithConsole { cause: error.into(), console: last.join("\n") },
    }
}

/// For text that a guest chose, on its way to logs and terminals.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}
