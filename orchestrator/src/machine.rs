//! Starting a machine so that a failure at any step leaves nothing behind, and says what the guest last printed.

use std::time::Duration;

use aenv_proto::daemon::{self as wire, Console, Host, StartVmRequest};
use rand::seq::IndexedRandom;

use crate::agent::Agent;
use crate::daemon::{Daemon, vm_id};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::snapshot::{Shape, Snapshot};
use crate::vmm::Driver;

/// A boot takes a second with KVM, and under a minute on a CPU that is emulated twice over.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// A restore takes well under a second, unless the host's own CPU is emulated and the snapshot is not cached.
const RESTORE_LIMIT: Duration = Duration::from_secs(180);
const CONSOLE_LINES: usize = 15;

pub struct Machine<'a> {
    pub id: String,
    pub link: Link,
    daemon: &'a Daemon,
    host: &'a Host,
}

impl<'a> Machine<'a> {
    /// Only picks an id. The id alone opens a sandbox's ports, so it has 103 bits.
    pub fn new(daemon: &'a Daemon, host: &'a Host) -> Self {
        let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789";
        let id: String = (0..20).filter_map(|_| alphabet.choose(&mut rand::rng())).copied().map(char::from).collect();
        Self { link: Link::new(daemon.clone(), id.clone()), id, daemon, host }
    }

    /// Boots a guest, gives it to `work`, and destroys it.
    pub async fn boot<T, Work: Future<Output = Result<T>>>(
        &self,
        shape: Shape,
        disk_layers: &[String],
        builder: bool,
        limit: Duration,
        work: impl FnOnce(Driver, Agent) -> Work,
    ) -> Result<T> {
        let request = StartVmRequest { builder, ..self.request(shape, disk_layers) };
        let steps = async {
            let mut driver = Driver::connect(self.daemon, self.host, &self.id).await?;
            driver.boot(self.host, shape, builder).await?;
            let agent = tokio::time::timeout(BOOT_LIMIT, Agent::after_boot(&self.link))
                .await
                .map_err(|_| Error::TooSlow(BOOT_LIMIT))??;
            work(driver, agent).await
        };
        let made = self.start(request, limit, steps).await?;
        self.destroy().await;
        Ok(made)
    }

    /// Restores a guest and gives it to `finish`. It stays running if that succeeds.
    pub async fn restore<T, Finish: Future<Output = Result<T>>>(
        &self,
        snapshot: &Snapshot,
        finish: impl FnOnce(Agent) -> Finish,
    ) -> Result<T> {
        let mut request = self.request(snapshot.shape, &snapshot.disk_layers);
        request.snapshot = Some(wire::Snapshot {
            memory_layers: snapshot.memory_layers.clone(),
            device_state: snapshot.device_state.clone(),
            fingerprint: snapshot.fingerprint.clone(),
        });
        let steps = async {
            Driver::connect(self.daemon, self.host, &self.id).await?.restore().await?;
            finish(Agent::connect(&self.link).await?).await
        };
        self.start(request, RESTORE_LIMIT, steps).await
    }

    /// The writes since the previous seal, as a layer's digest.
    pub async fn seal_disk(&self) -> Result<String> {
        Ok(self.daemon.rpc().seal_disk(vm_id(&self.id)).await?.into_inner().hex)
    }

    /// Stops a booted guest and stores all of it.
    pub async fn capture(&self, mut driver: Driver, shape: Shape, disk_layers: &[String]) -> Result<Snapshot> {
        driver.save().await?;
        let disk_layers = [disk_layers, &[self.seal_disk().await?]].concat();
        let saved = self.daemon.rpc().collect_snapshot(vm_id(&self.id)).await?;
        let wire::Snapshot { memory_layers, device_state, fingerprint } = saved.into_inner();
        Ok(Snapshot { shape, disk_layers, memory_layers, device_state, fingerprint })
    }

    fn request(&self, shape: Shape, disk_layers: &[String]) -> StartVmRequest {
        let Shape { cpu_count, memory_mib, disk_mib } = shape;
        let (id, disk_layers) = (self.id.clone(), disk_layers.to_vec());
        StartVmRequest { id, cpu_count, memory_mib, disk_mib, disk_layers, snapshot: None, builder: false }
    }

    async fn start<T>(
        &self,
        request: StartVmRequest,
        limit: Duration,
        steps: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let attempt = async {
            self.daemon.rpc().start_vm(request).await?;
            tokio::select! {
                outcome = steps => outcome,
                _ = self.daemon.wait(&self.id) => Err(Error::Stopped),
            }
        };
        match tokio::time::timeout(limit, attempt).await.unwrap_or(Err(Error::TooSlow(limit))) {
            Ok(made) => Ok(made),
            // Also when the start itself failed: the answer may be all that was lost.
            Err(error) => Err(explain(error, self.destroy().await)),
        }
    }

    pub async fn destroy(&self) -> Console {
        self.link.cut();
        self.daemon.destroy(&self.id).await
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
