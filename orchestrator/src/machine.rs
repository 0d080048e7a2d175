//! One run of a VMM. A start that fails at any step leaves nothing behind, and says what the guest last printed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{self as wire, CaptureRequest, Console, Host, StartVmRequest};
use aenv_proto::guest::Prepare;
use rand::seq::IndexedRandom;
use tokio_util::sync::CancellationToken;

use crate::agent::Agent;
use crate::daemon::{Daemon, vm_id};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::manifest::{Manifest, Memory, Shape};
use crate::storage::{Kept, Storage};
use crate::vmm::Driver;

/// A boot takes a second with KVM, and under a minute on a CPU that is emulated twice over.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restore takes well under a second, unless the host's own CPU is emulated and the snapshot is not cached.
const RESTORE_LIMIT: Duration = Duration::from_secs(180);
/// A capture takes as long as copying the memory that has changed.
const CAPTURE_LIMIT: Duration = Duration::from_secs(600);
const CONSOLE_LINES: usize = 15;

/// The id alone opens a sandbox's ports, so it has 103 bits.
pub fn random_id() -> String {
    let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..20).filter_map(|_| alphabet.choose(&mut rand::rng())).copied().map(char::from).collect()
}

/// What all machines share.
#[derive(Clone)]
pub struct Site {
    pub daemon: Daemon,
    pub host: Arc<Host>,
    pub storage: Arc<Storage>,
}

pub struct Machine {
    pub id: String,
    pub link: Link,
    site: Site,
    /// Ends a start or a capture that is under way.
    abort: CancellationToken,
}

pub struct Capture {
    pub kept: Arc<Kept>,
    pub added_bytes: u64,
}

/// A guest that may have been stopped.
pub struct Stop {
    /// Still connected, so that the guest can go on even while the daemon is away.
    driver: Option<Driver>,
    since: Option<Instant>,
}

impl Stop {
    /// By an earlier server.
    pub fn suspected() -> Self {
        Self { driver: None, since: None }
    }
}

impl Machine {
    /// Starts nothing.
    pub fn new(site: &Site, id: String, abort: CancellationToken) -> Self {
        Self { link: Link::new(site.daemon.clone(), id.clone()), id, site: site.clone(), abort }
    }

    /// Boots a guest and gives it to `work`. It stays running if that succeeds.
    pub async fn boot<T, Work: Future<Output = Result<T>>>(
        &self,
        shape: Shape,
        disk_layers: &[String],
        builder: bool,
        work_limit: Duration,
        work: impl FnOnce(Agent) -> Work,
    ) -> Result<T> {
        let request = StartVmRequest { builder, ..self.request(shape, disk_layers) };
        let steps = async {
            self.driver().await?.boot(&self.site.host, shape, builder).await?;
            work(self.within(BOOT_LIMIT, Agent::after_boot(&self.link)).await?).await
        };
        self.launch(request, BOOT_LIMIT + work_limit, steps).await
    }

    /// Restores a guest, or boots it if there is no memory or that is not wanted, and gives it to `greet`, which is told
    /// whether it was restored. It stays running if that succeeds.
    pub async fn start<Greet: Future<Output = Result<()>>>(
        &self,
        kept: &Kept,
        with_memory: bool,
        greet: impl FnOnce(Agent, bool) -> Greet,
    ) -> Result<()> {
        let manifest = kept.sound_manifest()?;
        let Manifest { shape, image, disk_layers, memory } = &*manifest;
        let Some(Memory { layers, device_state, fingerprint }) = memory.clone().filter(|_| with_memory) else {
            let work = async |mut agent: Agent| {
                agent.set_image(image).await?;
                greet(agent, false).await
            };
            return self.boot(*shape, disk_layers, false, RESTORE_LIMIT, work).await;
        };
        let snapshot = Some(wire::Snapshot { memory_layers: layers, device_state, fingerprint });
        let request = StartVmRequest { snapshot, template: kept.is_template(), ..self.request(*shape, disk_layers) };
        let steps = async {
            self.driver().await?.restore().await?;
            greet(Agent::connect(&self.link).await?, true).await
        };
        self.launch(request, RESTORE_LIMIT, steps).await
    }

    /// Stops the guest, and takes what it has changed. Whatever the outcome, `stop` then says if it has to be let go on.
    pub async fn capture(
        &self,
        shape: Shape,
        image: &Prepare,
        memory: bool,
        stop: &mut Option<Stop>,
    ) -> Result<Capture> {
        let steps = async {
            // QEMU takes one connection at a time.
            drop(stop.as_mut().and_then(|earlier| earlier.driver.take()));
            let prepare = async { Ok(self.site.daemon.rpc().prepare_capture(vm_id(&self.id)).await?) };
            let (_, mut driver) = tokio::try_join!(prepare, self.driver())?;
            let stop = stop.get_or_insert(Stop { driver: None, since: Some(Instant::now()) });
            driver.stop().await?;
            if memory {
                driver.save().await?;
            }
            stop.driver = Some(driver);
            self.collect(shape, image, memory).await
        };
        self.within(CAPTURE_LIMIT, steps).await
    }

    /// The last step of a capture, and all of one if the guest is known to write nothing.
    pub async fn collect(&self, shape: Shape, image: &Prepare, memory: bool) -> Result<Capture> {
        let _capturing = self.site.storage.capturing().await;
        let captured = self.site.daemon.rpc().capture(CaptureRequest { id: self.id.clone(), memory }).await?;
        let wire::Captured { disk_layers, snapshot, added_bytes } = captured.into_inner();
        let memory = snapshot.map(|wire::Snapshot { memory_layers, device_state, fingerprint }| Memory {
            layers: memory_layers,
            device_state,
            fingerprint,
        });
        let kept = self.site.storage.keep(Manifest { shape, image: image.clone(), disk_layers, memory });
        Ok(Capture { kept, added_bytes })
    }

    /// Lets the guest go on, and returns how far its clock has fallen behind, if that is known. It can be tried again.
    pub async fn go_on(&self, stop: &mut Stop) -> Result<Option<Duration>> {
        let steps = async {
            match stop.driver.take() {
                Some(mut driver) => driver.go_on().await,
                None => self.driver().await?.go_on().await,
            }
        };
        let clock_stood_still = self.within(CAPTURE_LIMIT, steps).await?;
        Ok(if clock_stood_still { stop.since.map(|since| since.elapsed()) } else { Some(Duration::ZERO) })
    }

    /// Also ends when the machine is no longer wanted.
    pub async fn within<T>(&self, limit: Duration, steps: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.abort.run_until_cancelled(tokio::time::timeout(limit, steps)).await;
        outcome.ok_or(Error::Stopped)?.unwrap_or(Err(Error::TooSlow(limit)))
    }

    pub async fn destroy(&self) -> Console {
        self.link.cut();
        let console = self.site.daemon.destroy(&self.id).await;
        self.site.storage.tidy_soon();
        console
    }

    async fn driver(&self) -> Result<Driver> {
        Driver::connect(&self.site.daemon, &self.site.host, &self.id).await
    }

    fn request(&self, shape: Shape, disk_layers: &[String]) -> StartVmRequest {
        let Shape { cpu_count, memory_mib, disk_mib } = shape;
        let (id, disk_layers) = (self.id.clone(), disk_layers.to_vec());
        StartVmRequest { id, cpu_count, memory_mib, disk_mib, disk_layers, ..Default::default() }
    }

    async fn launch<T>(
        &self,
        request: StartVmRequest,
        limit: Duration,
        steps: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let attempt = async {
            // Never abandoned, or the destroy could reach the daemon first.
            self.site.daemon.rpc().start_vm(request).await?;
            tokio::select! {
                outcome = self.within(limit, steps) => outcome,
                _ = self.site.daemon.wait(&self.id) => Err(Error::Stopped),
            }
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
    // The guest chose this text, and it goes to logs and terminals.
    let printable = console.tail.replace(|c: char| c.is_control() && c != '\n', "");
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
