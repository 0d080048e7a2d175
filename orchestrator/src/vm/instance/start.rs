//! The ways to start a VM. One that fails at any step leaves nothing behind, and says what the guest last printed.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_egress::Router;
use aenv_proto::daemon::{self as wire, Snapshot, StartVmRequest, Started, Vmm};
use aenv_proto::guest::ImageSettings;

use super::{Vm, explain};
use crate::daemon::vm_id;
use crate::model::{Drive, Error, Manifest, Memory, Result, VmError, VmSize, random_id, stage};
use crate::storage::ManifestRef;
use crate::vm::agent::Agent;
use crate::vm::egress::EgressPort;

/// A boot takes a second with KVM, and under a minute on a CPU that is emulated twice over.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restore takes well under a second, unless the host's own CPU is emulated and the snapshot is not cached.
const RESTORE_LIMIT: Duration = Duration::from_secs(180);
/// A start that maps a memory file of its own faults in about this much, so siblings may together copy as much instead.
const PATCH_BUDGET: u64 = 32 << 20;
/// Copying more takes longer than those faults.
const MAX_PATCH: u64 = 16 << 20;

/// How a VM starts from a manifest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// The guest boots from the disk alone.
    Boot,
    /// The guest is restored with its memory, if the manifest has that, as one of so many that start from the same
    /// state. The fewer they are, the more memory each may copy instead of faulting it in.
    AsOneOf(u64),
    /// The guest is restored from a state that is used again and again, such as a template. It copies no memory, and
    /// may come from the warm pool.
    Shared,
    /// The guest is restored with its memory, while the daemon notes what it reads.
    Traced,
}

impl Start {
    pub const ALONE: Self = Self::AsOneOf(1);
}

/// A guest whose packets wait for its egress port to open.
pub struct Restored {
    router: Router,
    had_volumes: bool,
}

fn memory_of(manifest: &Manifest) -> Result<Memory> {
    manifest.memory.clone().ok_or(Error::Invalid { what: "a state to restore", rule: "one with memory" })
}

impl Vm {
    /// Boots a guest from the disks of `manifest`, and gives it to `work`. It stays running if that succeeds.
    pub async fn boot<T, Work: Future<Output = Result<T>>>(
        &self,
        manifest: &Manifest,
        standby: bool,
        work: impl FnOnce(Agent) -> Work,
    ) -> Result<T> {
        let request = StartVmRequest { standby, ..self.request(manifest) };
        let steps = async |_| {
            if let Some(egress) = &self.egress {
                egress.open(EgressPort::prepare(&self.connector).await?);
            }
            let mut driver = self.take_driver().await?;
            driver.boot(&self.context.host, manifest, standby).await?;
            driver.limit_disks(manifest, self.disk_rate).await?;
            self.put_back(driver);
            let booted = async {
                tokio::select! {
                    agent = Agent::after_boot(&self.connector) => agent,
                    error = Agent::outdated(&self.connector) => Err(error),
                }
            };
            work(stage!("boot", self.within(BOOT_LIMIT, Box::pin(booted)))?).await
        };
        self.launch(request, BOOT_LIMIT + RESTORE_LIMIT, steps).await
    }

    /// Restores or boots a guest. `finish` then gets its agent, and is told whether it was restored. The guest stays
    /// running if that succeeds.
    pub async fn start<Finish: Future<Output = Result<()>>>(
        &self,
        manifest_ref: &ManifestRef,
        start: Start,
        finish: impl FnOnce(Agent, bool) -> Finish,
    ) -> Result<()> {
        let manifest = manifest_ref.intact_manifest()?;
        let (max_patch_bytes, memory) = match start {
            Start::Boot => (0, None),
            Start::AsOneOf(siblings) => (MAX_PATCH.min(PATCH_BUDGET / siblings), manifest.memory.clone()),
            Start::Shared | Start::Traced => (0, manifest.memory.clone()),
        };
        let Some(memory) = memory else {
            let work = async |mut agent: Agent| {
                agent.set_image(&manifest.image).await?;
                if let Some(egress) = &self.egress {
                    egress.equip(&mut agent, false).await?;
                }
                finish(agent, false).await
            };
            return self.boot(&manifest, false, work).await;
        };
        let (template, trace) = (manifest_ref.is_template(), matches!(start, Start::Traced));
        let request = StartVmRequest { template, max_patch_bytes, trace, ..self.restore_request(&manifest, memory) };
        let steps = async |started| {
            let restore = self.restore(&manifest, started);
            if self.egress.is_none() {
                return finish(restore.await?, true).await;
            }
            let (mut agent, restored) = self.restore_offline(restore, template).await?;
            self.open_egress(&mut agent, restored).await?;
            finish(agent, true).await
        };
        self.launch(request, RESTORE_LIMIT, steps).await
    }

    /// Has the daemon make what a restore of that size, with no further drives, needs.
    pub async fn prepare(&self, size: VmSize) -> Result<()> {
        let request = self.request(&Manifest::new(size, ImageSettings::default()));
        if let Err(status) = self.context.daemon.rpc().prepare_vm(request).await {
            return Err(explain(status.into(), self.destroy().await));
        }
        Ok(())
    }

    /// Restores a guest that is nobody's yet and has no way out, and stops it again.
    ///
    /// Firecracker lets a stopped guest's clock run on, so the timers of its programs would fire early. A guest that has
    /// any programs is therefore destroyed again, and the result is `None`.
    pub async fn restore_ahead(&self, manifest_ref: &ManifestRef) -> Result<Option<Restored>> {
        let (manifest, template) = (manifest_ref.intact_manifest()?, manifest_ref.is_template());
        let request = StartVmRequest { template, ..self.restore_request(&manifest, memory_of(&manifest)?) };
        let steps = async |started| {
            let (mut agent, restored) = self.restore_offline(self.restore(&manifest, started), template).await?;
            // A template's interpreter only waits for its first cell.
            let is_idle = agent.count_programs().await? == Some(u32::from(template && manifest.image.interpreter));
            if !is_idle && self.context.host.vmm() == Vmm::Firecracker {
                return Ok(None);
            }
            // These are rehearsals, which fault in what the real identity and the first command need.
            agent.identify(&random_id(), BTreeMap::new()).await?;
            if is_idle && template {
                agent.rehearse().await?;
            }
            self.stop().await.map(|()| Some(restored))
        };
        let restored = self.launch(request, RESTORE_LIMIT, steps).await?;
        if restored.is_none() {
            self.destroy().await;
        }
        Ok(restored)
    }

    /// The rest of a start, after [`Self::restore_ahead`].
    pub async fn hand_over<Finish: Future<Output = Result<()>>>(
        &self,
        restored: Restored,
        finish: impl FnOnce(Agent, bool) -> Finish,
    ) -> Result<()> {
        let steps = async {
            self.resume_vcpus().await?;
            let mut agent = stage!("guest", Agent::after_restore(&self.connector))?;
            self.open_egress(&mut agent, restored).await?;
            finish(agent, true).await
        };
        match self.while_alive(RESTORE_LIMIT, steps).await {
            Ok(()) => Ok(()),
            Err(error) => Err(explain(error, self.destroy().await)),
        }
    }

    /// Loads a capture of `former` beside it in its slot, and leaves the guest stopped.
    pub async fn load_beside(&self, former: &Self, manifest_ref: &ManifestRef) -> Result<()> {
        let (manifest, predecessor) = (manifest_ref.intact_manifest()?, Some(former.id.to_string()));
        let request = StartVmRequest { predecessor, ..self.restore_request(&manifest, memory_of(&manifest)?) };
        let steps = async |Started { tap, .. }| {
            let mut driver = self.take_driver().await?;
            driver.restore_stopped(&tap).await?;
            driver.limit_disks(&manifest, self.disk_rate).await.map(|()| self.put_back(driver))
        };
        self.launch(request, RESTORE_LIMIT, steps).await
    }

    async fn restore(&self, manifest: &Manifest, Started { needs_patch, tap }: Started) -> Result<Agent> {
        self.connector.set_protocol(manifest.protocol());
        let patch = async { Ok(self.context.daemon.rpc().patch_memory(vm_id(&self.id)).await.map(drop)?) };
        let mut driver = stage!("vmm", self.take_driver())?;
        stage!("restore", driver.restore(&tap, needs_patch.then_some(patch)))?;
        driver.limit_disks(manifest, self.disk_rate).await?;
        self.put_back(driver);
        stage!("guest", Agent::after_restore(&self.connector))
    }

    /// Runs the restore, and ends the connections that the guest had when it was captured.
    async fn restore_offline(
        &self,
        restore: impl Future<Output = Result<Agent>>,
        template: bool,
    ) -> Result<(Agent, Restored)> {
        let (mut agent, router) = tokio::try_join!(restore, EgressPort::prepare(&self.connector))?;
        // This comes before the egress port opens, so that it ends no new connection. A template has no connections.
        let had_volumes = !template && stage!("connections", agent.hang_up())?;
        Ok((agent, Restored { router, had_volumes }))
    }

    async fn open_egress(&self, agent: &mut Agent, Restored { router, had_volumes }: Restored) -> Result<()> {
        let Some(egress) = &self.egress else { return Ok(()) };
        egress.open(router);
        stage!("network", egress.equip(agent, had_volumes))
    }

    fn restore_request(&self, manifest: &Manifest, memory: Memory) -> StartVmRequest {
        let Memory { layers: memory_layers, device_state, fingerprint } = memory;
        StartVmRequest {
            snapshot: Some(Snapshot { memory_layers, device_state, fingerprint }),
            ..self.request(manifest)
        }
    }

    fn request(&self, manifest: &Manifest) -> StartVmRequest {
        let VmSize { cpu_count, memory_mib, disk_mib } = manifest.size;
        let (id, disk_layers) = (self.id.to_string(), manifest.disk_layers.clone());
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
            let started = stage!("machine", self.context.daemon.rpc().start_vm(request))?.into_inner();
            self.while_alive(limit, steps(started)).await
        };
        match tokio::time::timeout(limit, attempt).await.unwrap_or(Err(VmError::TooSlow(limit).into())) {
            Ok(made) => Ok(made),
            // The VM is destroyed even if the start call failed, because only its answer may have been lost.
            Err(error) => Err(explain(error, self.destroy().await)),
        }
    }
}
