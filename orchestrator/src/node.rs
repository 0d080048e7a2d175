//! A node: its templates, its table of sandboxes, and creating one.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Empty, Host, Vmm};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, oneshot};

use crate::agent::Agent;
use crate::catalog::{Catalog, Table};
use crate::daemon::{Daemon, RETRY_INTERVAL};
use crate::error::{Error, Result};
use crate::link::Link;
use crate::machine::Machine;
use crate::sandbox::{Sandbox, SandboxInfo, from_now};
use crate::snapshot::Shape;
use crate::template::{Builder, TemplateState, Templates};

/// How long a starting server waits for a daemon that was started beside it.
const DAEMON_LIMIT: Duration = Duration::from_secs(120);
/// More starts at once than this per CPU only make each of them slower.
const STARTS_PER_CPU: usize = 2;
const REMEMBERED_FAILURES: usize = 1024;

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Must exist. It gets the catalog.
    pub state_dir: PathBuf,
    /// The daemon's.
    pub run_dir: PathBuf,
    /// Each folder in it is an OCI image layout, and becomes the template of that name.
    pub images_dir: PathBuf,
    pub shape: Shape,
    pub max_sandboxes: usize,
}

impl Settings {
    pub fn new(state_dir: PathBuf, run_dir: PathBuf, images_dir: PathBuf, shape: Shape, max_sandboxes: usize) -> Self {
        Self { state_dir, run_dir, images_dir, shape, max_sandboxes }
    }
}

#[derive(Clone, Default)]
#[non_exhaustive]
pub struct NewSandbox {
    pub template: String,
    pub timeout: Duration,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub cpu_count: Option<u32>,
    pub memory_mib: Option<u32>,
}

/// What the daemon chose to run guests with, and why.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Platform<'a> {
    pub vmm: &'a str,
    pub vmm_version: &'a str,
    pub vmm_reason: &'a str,
    pub emulated: bool,
    pub disks: &'a str,
    pub disks_reason: &'a str,
}

pub struct Node {
    pub(crate) daemon: Daemon,
    pub(crate) catalog: Catalog,
    host: Host,
    templates: Templates,
    sandboxes: RwLock<HashMap<String, Arc<Sandbox>>>,
    /// Ids and causes, oldest first.
    failures: Mutex<VecDeque<(String, String)>>,
    max_sandboxes: usize,
    places: Arc<Semaphore>,
    starts: Semaphore,
    _lock: File,
}

impl Node {
    /// Adopts the sandboxes of an earlier run, and starts building the templates that are missing.
    pub async fn open(settings: Settings) -> Result<Arc<Self>> {
        let lock = lock(&settings.state_dir)?;
        let catalog = Catalog::open(&settings.state_dir.join("catalog.db"))?;
        let daemon = Daemon::at(&settings.run_dir)?;
        let host = describe(&daemon).await?;

        let records: HashMap<String, SandboxInfo> = catalog.all(Table::Sandboxes).await?;
        for id in daemon.rpc().list_vms(Empty {}).await?.into_inner().ids {
            if !records.contains_key(&id) {
                daemon.destroy(&id).await;
            }
        }
        let mut builder = Builder::open(daemon.clone(), host.clone(), catalog.clone()).await?;
        let node = Arc::new(Self {
            templates: Templates::load(&settings.images_dir, &mut builder, settings.shape)?,
            daemon,
            catalog,
            host,
            sandboxes: RwLock::default(),
            failures: Mutex::default(),
            max_sandboxes: settings.max_sandboxes,
            places: Semaphore::new(settings.max_sandboxes).into(),
            starts: Semaphore::new(STARTS_PER_CPU * std::thread::available_parallelism().map_or(1, usize::from)),
            _lock: lock,
        });
        // One whose machine has gone meanwhile is ended by its task.
        for (id, info) in records {
            Sandbox::run(&node, info, Link::new(node.daemon.clone(), id), node.places.clone().try_acquire_owned().ok());
        }
        let building = node.clone();
        tokio::spawn(async move { building.templates.build(builder, settings.shape).await });
        Ok(node)
    }

    pub fn platform(&self) -> Platform<'_> {
        let Host { vmm_version, vmm_reason, disks, disks_reason, .. } = &self.host;
        let vmm = if self.host.vmm() == Vmm::Firecracker { "firecracker" } else { "qemu" };
        Platform { vmm, vmm_version, vmm_reason, emulated: self.host.vmm() == Vmm::QemuEmulated, disks, disks_reason }
    }

    /// Fails while the daemon is away.
    pub async fn check_daemon(&self) -> Result<()> {
        Ok(self.daemon.rpc().describe(Empty {}).await.map(drop)?)
    }

    pub fn templates(&self) -> BTreeMap<String, TemplateState> {
        self.templates.states()
    }

    pub fn sandboxes(&self) -> Vec<Arc<SandboxInfo>> {
        self.sandboxes.read().values().map(|sandbox| sandbox.info()).collect()
    }

    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.sandboxes.read().get(id).cloned().ok_or_else(|| {
            let ended = self.failures.lock().iter().find(|(failed, _)| failed == id).map(|(_, cause)| cause.clone());
            Error::UnknownSandbox { id: id.to_owned(), ended }
        })
    }

    /// Restores the template's snapshot. If the caller stops waiting, no sandbox is left that it never heard of.
    pub async fn create(self: &Arc<Self>, new: NewSandbox) -> Result<Arc<Sandbox>> {
        let (mut reply, outcome) = oneshot::channel();
        let node = self.clone();
        // A task of its own, so that the steps or their undoing always run to the end.
        tokio::spawn(async move {
            let turn = tokio::select! {
                turn = node.starts.acquire() => turn,
                () = reply.closed() => return,
            };
            let created = node.restore(new).await;
            drop(turn);
            if let Err(Ok(unclaimed)) = reply.send(created) {
                let _ = unclaimed.kill().await;
            }
        });
        outcome.await.unwrap_or(Err(Error::Stopped))
    }

    async fn restore(self: &Arc<Self>, new: NewSandbox) -> Result<Arc<Sandbox>> {
        let NewSandbox { template, timeout, metadata, mut env, cpu_count, memory_mib } = new;
        let snapshot = self.templates.snapshot(&template)?;
        let shape = snapshot.shape;
        for (what, wanted, available) in
            [("cpuCount", cpu_count, shape.cpu_count), ("memoryMB", memory_mib, shape.memory_mib)]
        {
            if wanted.is_some_and(|wanted| wanted != available) {
                return Err(Error::OtherShape { what, available });
            }
        }
        let place = self.places.clone().try_acquire_owned().map_err(|_| Error::Full(self.max_sandboxes))?;

        let began = Instant::now();
        let machine = Machine::new(&self.daemon, &self.host);
        let id = machine.id.clone();
        for (name, value) in [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &id), ("E2B_TEMPLATE_ID", &template)] {
            env.insert(name.to_owned(), value.to_owned());
        }
        let finish = |mut agent: Agent| async move {
            let access_token = hex::encode(rand::random::<[u8; 32]>());
            agent.identify(&access_token, env).await?;
            let (started_at, ends_at) = (Timestamp::now(), from_now(timeout));
            let info = SandboxInfo { id, template, shape, access_token, metadata, started_at, ends_at };
            // The last step. Until it is done, the next server would destroy the machine as nobody's.
            self.catalog.put(Table::Sandboxes, &info.id, &info).await?;
            Ok(info)
        };
        let info = machine.restore(&snapshot, finish).await?;
        tracing::info!("sandbox {} started from {} in {:.1?}", info.id, info.template, began.elapsed());
        Ok(Sandbox::run(self, info, machine.link, Some(place)))
    }

    pub(crate) fn enter(&self, sandbox: Arc<Sandbox>) {
        self.sandboxes.write().insert(sandbox.info().id.clone(), sandbox);
    }

    pub(crate) fn leave(&self, id: &str, failure: Option<String>) {
        if let Some(cause) = failure {
            let mut failures = self.failures.lock();
            if failures.len() == REMEMBERED_FAILURES {
                failures.pop_front();
            }
            failures.push_back((id.to_owned(), cause));
        }
        self.sandboxes.write().remove(id);
    }
}

fn lock(state_dir: &Path) -> Result<File> {
    let failed = |source| Error::Folder { path: state_dir.to_owned(), source };
    let folder = File::open(state_dir).map_err(failed)?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(state_dir.to_owned())),
        Err(TryLockError::Error(source)) => Err(failed(source)),
    }
}

async fn describe(daemon: &Daemon) -> Result<Host> {
    let began = Instant::now();
    let mut told = false;
    loop {
        match daemon.rpc().describe(Empty {}).await.map_err(Error::from) {
            Err(error @ Error::DaemonAway(_)) if began.elapsed() < DAEMON_LIMIT => {
                if !std::mem::replace(&mut told, true) {
                    tracing::info!("waiting, as {error}");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            outcome => return Ok(outcome?.into_inner()),
        }
    }
}
