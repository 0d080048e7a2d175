//! A node: its parts and its start.

mod collect;
mod fsck;
mod load;

use std::collections::{BTreeMap, HashSet};
use std::fs::{File, TryLockError};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use aenv_egress::{Outside, Services};
use aenv_proto::daemon::{Empty, Host, Vmm};
use aenv_volumes::Volumes;
use futures_util::future::join_all;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

pub use self::collect::{Collect, Collected, StoreStatus};
pub use self::fsck::{Area, Checked, Problem};
pub use self::load::{NodeLoad, SandboxLoad};
use crate::capacity::{Admission, Pool, StartQueue};
use crate::catalog::{Catalog, Table};
use crate::cluster::{Lease, Surveys};
use crate::concurrency::SingleFlight;
use crate::daemon::{Daemon, RETRY_INTERVAL};
use crate::model::{BACKLOG, Error, Event, RecordedState, Result, SandboxInfo, Team, VmSize};
use crate::sandbox::{Failure, Failures, Life, Provisions, Sandbox, SandboxIndex, Search};
use crate::secrets::Secrets;
use crate::storage::{
    CheckpointInfo, Lineage, LoadedManifests, RegistrySettings, RemoteStorage, SharedRecords, Storage,
};
use crate::templates::{BuildUser, Builder, Files, TemplateService, TemplateState};
use crate::vm::{DiskRate, Vm, VmContext};

/// How long a starting server waits for a daemon that was started beside it.
const DAEMON_LIMIT: Duration = Duration::from_secs(120);
/// Enough for the templates that an earlier run built to be ready with the first request.
const TEMPLATES_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone)]
pub struct Settings {
    /// Must exist. It gets the catalog.
    pub state_dir: PathBuf,
    /// The daemon's.
    pub run_dir: PathBuf,
    /// Each folder in it is an OCI image layout, and becomes the template of that name.
    pub images_dir: PathBuf,
    pub size: VmSize,
    pub max_sandboxes: usize,
    /// A bucket's URL or a folder. By default, one in the state folder.
    pub store: Option<String>,
    pub registries: RegistrySettings,
    /// For a step of a build that names none.
    pub step_limit: Duration,
    pub build_user: BuildUser,
    /// What guests may reach beside public addresses.
    pub services: Services,
    /// The most that one volume may hold.
    pub volume_bytes: u64,
    /// No sandbox starts while the host has less memory available.
    pub reserve_mib: u64,
    /// Of each disk of a sandbox.
    pub disk_rate: DiskRate,
    /// Bytes a second on the connections that a guest opens.
    pub network_rate: Option<NonZeroU64>,
    /// The most VMs that are made ahead of creates.
    pub pool_size: usize,
    /// When an idle sandbox gives its memory back. Without this it does so only while the host is short of it.
    pub idle_after: Option<Duration>,
    /// Makes it one of a cluster, whose other nodes take it for dead after so long without a sign in the store.
    pub lease: Option<Duration>,
}

impl Settings {
    pub fn new(state_dir: PathBuf, run_dir: PathBuf, images_dir: PathBuf, size: VmSize, max_sandboxes: usize) -> Self {
        let (store, registries, services) = Default::default();
        let step_limit = Duration::from_secs(1800);
        Self {
            state_dir,
            run_dir,
            images_dir,
            size,
            max_sandboxes,
            store,
            registries,
            step_limit,
            build_user: BuildUser::default(),
            services,
            volume_bytes: 100 << 30,
            reserve_mib: 0,
            disk_rate: DiskRate::default(),
            network_rate: None,
            pool_size: 0,
            idle_after: None,
            lease: None,
        }
    }
}

/// What the daemon chose to run guests with, and why.
#[derive(Debug, Clone, Copy)]
pub struct Platform<'a> {
    pub vmm: &'a str,
    pub vmm_version: &'a str,
    pub vmm_reason: &'a str,
    pub emulated: bool,
    pub disks: &'a str,
    pub disks_reason: &'a str,
}

pub struct Node {
    pub(crate) context: VmContext,
    pub(crate) catalog: Catalog,
    pub(crate) lineage: Arc<Lineage>,
    pub(crate) records: Arc<SharedRecords>,
    pub(crate) templates: Arc<TemplateService>,
    pub(crate) secrets: Arc<Secrets>,
    volumes: Arc<Volumes>,
    /// By their idempotency key.
    pub(crate) creates: SingleFlight<Arc<Sandbox>>,
    pub(crate) events: broadcast::Sender<Arc<Event>>,
    pub(crate) index: SandboxIndex,
    pub(crate) pool: Pool,
    pub(crate) reclaims: AtomicU64,
    pub(crate) failures: Failures,
    pub(crate) admission: Admission,
    pub(crate) disk_rate: DiskRate,
    pub(crate) turns: StartQueue,
    pub(crate) surveys: Surveys,
    _lock: File,
}

impl Node {
    /// Adopts the sandboxes of an earlier run, and starts building the templates that are missing.
    pub async fn open(settings: Settings) -> Result<Arc<Self>> {
        let lock = lock(&settings.state_dir)?;
        let catalog = Catalog::open(&settings.state_dir.join("catalog.db"))?;
        let daemon = Daemon::at(&settings.run_dir)?;
        let own_store = settings.state_dir.join("store").to_string_lossy().into_owned();
        let (location, lease) = (settings.store.as_ref().unwrap_or(&own_store), settings.lease.map(Lease::new));
        let remote = RemoteStorage::open(location, lease, settings.registries, daemon.clone(), catalog.clone()).await?;
        // First, as a daemon that adopts VMs may need chunks before it answers.
        tokio::spawn(remote.clone().supply());
        let host = describe(&daemon).await?;

        let sandboxes: Vec<(String, SandboxInfo)> = catalog.all(Table::Sandboxes).await?;
        let vm_of = |info: &SandboxInfo| {
            if let RecordedState::Running { vm } = &info.state { Some(vm.clone()) } else { None }
        };
        let owned: HashSet<String> = sandboxes.iter().filter_map(|(_, info)| vm_of(info)).collect();
        let machines = daemon.rpc().list_vms(Empty {}).await?.into_inner().ids;
        join_all(machines.iter().filter(|id| !owned.contains(*id)).map(|id| daemon.destroy(id))).await;
        let (storage, found) = Storage::open(daemon.clone(), catalog.clone(), remote.clone()).await?;
        let lineage = Arc::new(Lineage::open(catalog.clone(), &found).await?);
        let records =
            SharedRecords::open(catalog.clone(), storage.clone(), remote.clone(), lineage.clone(), &found).await?;
        let secrets = Arc::new(Secrets::open(catalog.clone()).await?);
        let clients =
            sandboxes.iter().filter(|(_, info)| !info.volumes.is_empty()).map(|(_, info)| info.volume_client());
        let volumes = Volumes::open(&settings.state_dir.join("volumes-v1"), settings.volume_bytes, clients)?;
        let provisions = Provisions { secrets: secrets.clone() };
        let path = settings.state_dir.join("egress-ca-v1.pem");
        let outside =
            Outside::open(settings.services, &path, provisions).map_err(|source| Error::Folder { path, source })?;
        let context = VmContext {
            daemon,
            host: host.into(),
            storage,
            remote,
            outside: outside.limited(settings.network_rate).into(),
        };
        let files = Files::open(settings.state_dir.join("uploads"))?;
        let builder = Builder::new(context.clone(), records.clone(), settings.size, files.folder().to_owned());
        let node = Arc::new(Self {
            templates: TemplateService::open(
                builder,
                records.clone(),
                catalog.clone(),
                files,
                settings.step_limit,
                settings.build_user,
            )
            .await?,
            records,
            lineage,
            failures: Failures::open(catalog.clone(), settings.lease.is_some()).await?,
            context,
            catalog,
            secrets,
            volumes,
            creates: SingleFlight::default(),
            events: broadcast::Sender::new(BACKLOG),
            index: SandboxIndex::default(),
            pool: Pool::new(settings.pool_size),
            reclaims: AtomicU64::new(0),
            admission: Admission::new(settings.max_sandboxes, settings.reserve_mib),
            disk_rate: settings.disk_rate,
            turns: StartQueue::new(),
            surveys: Surveys::default(),
            _lock: lock,
        });
        let taken = node.begin_lease(sandboxes.iter().map(|(_, info)| info.clone().into()).collect()).await?;
        for (id, info) in sandboxes {
            node.adopt(info, &found, taken.contains(&id)).await?;
        }
        tokio::spawn(node.clone().keep_lease());
        drop(found);
        node.reconcile_snapshots().await?;
        let strays = node.stray_offers().await?;
        node.records.resume_publishing();
        tokio::spawn(node.clone().keep_up(strays, settings.store.is_none()));
        tokio::spawn(node.clone().keep_pools());
        tokio::spawn(node.clone().reclaim(settings.idle_after));
        let tidying = node.clone();
        tokio::spawn(async move { tidying.context.storage.keep_tidy(|| tidying.lineage.prune()).await });
        let _ =
            tokio::time::timeout(TEMPLATES_LIMIT, tokio::spawn(node.templates.load_built_in(&settings.images_dir)?))
                .await;
        Ok(node)
    }

    /// One whose VM has gone meanwhile is ended by its task.
    async fn adopt(self: &Arc<Self>, info: SandboxInfo, found: &LoadedManifests, is_taken: bool) -> Result<()> {
        let killed = CancellationToken::new();
        let life = match &info.state {
            RecordedState::Running { vm } => {
                let vm = Vm::new(&self.context, vm.clone(), killed.clone()).adopted(info.protocol).with_egress(
                    &info.team,
                    &info.policy,
                    self.mounts(&info.volume_client(), &info.volumes),
                );
                if let Some(egress) = vm.egress.clone().filter(|_| !is_taken) {
                    self.reconnect(&info, egress, killed.clone());
                }
                // The earlier server may have died in the middle of a capture.
                Life::running(self, vm, true, Some(self.admission.seat_adopted(&info.team, info.size)))
            }
            RecordedState::Paused { manifest, .. } => match found.get(manifest) {
                Some(manifest_ref) => Life::Paused(manifest_ref.clone()),
                // It was killed when its record could not be deleted.
                None => return self.catalog.delete(Table::Sandboxes, &info.id).await,
            },
        };
        let sandbox = Sandbox::run(self, info, life, killed, false);
        if is_taken {
            sandbox.give_way();
        }
        Ok(())
    }

    pub fn platform(&self) -> Platform<'_> {
        let Host { vmm_version, vmm_reason, disks, disks_reason, .. } = &*self.context.host;
        let vmm = if self.context.host.vmm() == Vmm::Firecracker { "firecracker" } else { "qemu" };
        Platform {
            vmm,
            vmm_version,
            vmm_reason,
            emulated: self.context.host.vmm() == Vmm::QemuEmulated,
            disks,
            disks_reason,
        }
    }

    /// Fails while the daemon is away.
    pub async fn check_daemon(&self) -> Result<()> {
        Ok(self.context.daemon.rpc().describe(Empty {}).await.map(drop)?)
    }

    /// Returns when the catalog has done what was asked of it so far.
    pub async fn check_catalog(&self) -> Result<()> {
        self.catalog.run(|_| Ok(())).await
    }

    /// Those of the images folder.
    pub fn templates(&self) -> BTreeMap<String, TemplateState> {
        self.templates.built_in_states()
    }

    pub fn library(&self) -> &Arc<TemplateService> {
        &self.templates
    }

    pub fn volumes(&self) -> &Arc<Volumes> {
        &self.volumes
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// From now on.
    pub fn events(&self) -> broadcast::Receiver<Arc<Event>> {
        self.events.subscribe()
    }

    pub fn sandboxes(&self) -> Vec<Arc<SandboxInfo>> {
        self.sandboxes_of(&Team::OPERATOR)
    }

    /// Those that the team may see.
    pub fn sandboxes_of(&self, team: &Team) -> Vec<Arc<SandboxInfo>> {
        self.search(Search::by(team), |_| true)
    }

    /// Whichever team's it is. The error may quote its console, and so is not for strangers.
    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.index.get(id).ok_or_else(|| self.not_found(id))
    }

    /// Snapshots, and the forks and deleted snapshots that something descends from, in no order.
    pub fn checkpoints(&self, team: &Team) -> Vec<CheckpointInfo> {
        self.lineage.checkpoints().into_iter().filter(|info| team.sees(&info.checkpoint.team)).collect()
    }

    /// In no order.
    pub fn failed(&self, team: &Team) -> Vec<Arc<Failure>> {
        self.failures.list(team)
    }

    /// Whichever team's it is.
    pub fn failure(&self, id: &str) -> Option<Arc<Failure>> {
        self.failures.get(id)
    }

    pub(crate) fn not_found(&self, id: &str) -> Error {
        Error::UnknownSandbox { id: id.to_owned(), ended: self.failures.cause(&Team::OPERATOR, id) }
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
