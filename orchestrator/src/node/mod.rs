//! A node. It builds its services, has them adopt what an earlier server left, and starts their background tasks.

mod collect;
mod fsck;
mod monitor;
mod settings;
mod volumes;

use std::collections::HashSet;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use aenv_egress::Outside;
use aenv_proto::daemon::{Empty, Host};
use aenv_service::tasks::{run_to_completion, spawn_essential};
use aenv_volumes::Volumes;
use futures_util::future::{BoxFuture, join_all};
use tokio::sync::broadcast;

pub use self::collect::{Collect, Collected, Maintenance};
pub use self::fsck::{Area, Checked, Problem};
pub use self::monitor::{Capacity, MemoryStatus, Monitor, NodeLoad, Platform, SandboxLoad, StoreStatus};
pub use self::settings::Settings;
pub use self::volumes::VolumeService;
use crate::capacity::{Admission, MemoryGauge, StartQueue, WarmPool};
use crate::catalog::{Catalog, Table};
use crate::cluster::{Claims, ClusterService, Lease, Surveys};
use crate::concurrency::{KeyedLocks, SingleFlight};
use crate::daemon::{Daemon, RETRY_INTERVAL};
use crate::model::{BACKLOG, DaemonError, Error, RecordedState, Result, SandboxInfo, VmId};
use crate::sandbox::{Dependencies, Failures, NodeRecords, NodeVms, SandboxIndex, SandboxService, SystemClock};
use crate::secrets::{SecretHeaders, Secrets};
use crate::snapshots::SnapshotService;
use crate::storage::{Lineage, LoadedManifests, PublishGuard, RemoteStorage, SharedRecords, Storage};
use crate::templates::{Builder, Files, TemplateService};
use crate::vm::{VmContext, VolumeMounter};

/// How long a starting server waits for a daemon that was started beside it.
const DAEMON_LIMIT: Duration = Duration::from_secs(120);

/// Enough for the templates that an earlier run built to be ready with the first request.
const TEMPLATES_LIMIT: Duration = Duration::from_secs(3);

pub struct Node {
    pub sandboxes: Arc<SandboxService>,
    pub snapshots: Arc<SnapshotService>,
    pub templates: Arc<TemplateService>,
    pub secrets: Arc<Secrets>,
    pub volumes: VolumeService,
    pub admission: Arc<Admission>,
    pub cluster: Arc<ClusterService>,
    pub maintenance: Arc<Maintenance>,
    pub monitor: Monitor,
    _state_lock: File,
}

impl Node {
    /// Adopts the sandboxes of an earlier server, and starts building the templates that are missing.
    pub fn open(settings: Settings) -> BoxFuture<'static, Result<Arc<Self>>> {
        Box::pin(async move {
            let state_lock = lock(&settings.state_dir)?;
            let catalog = Catalog::open(&settings.state_dir.join("catalog.db"))?;
            let daemon = Daemon::at(&settings.run_dir)?;
            let own_store = settings.state_dir.join("store").to_string_lossy().into_owned();
            let location = settings.store.as_ref().unwrap_or(&own_store);
            let remote =
                RemoteStorage::open(location, settings.registries.clone(), daemon.clone(), catalog.clone()).await?;
            // This comes first, as a daemon that adopts VMs may need chunks before it answers.
            spawn_essential("supplying the daemon with chunks", remote.clone().supply());
            let host = describe(&daemon).await?;

            let recorded: Vec<(String, SandboxInfo)> = catalog.all(Table::Sandboxes).await?;
            let recorded = Vec::from_iter(recorded.into_iter().map(|(_, info)| Arc::new(info)));
            destroy_unrecorded_vms(&daemon, &recorded).await?;
            let (storage, manifests) = Storage::open(daemon.clone(), catalog.clone(), remote.clone()).await?;
            let secrets = Arc::new(Secrets::open(catalog.clone()).await?);
            let clients = recorded.iter().filter(|info| !info.volumes.is_empty()).map(|info| info.volume_client());
            let volumes = Volumes::open(&settings.state_dir.join("volumes-v1"), settings.volume_bytes, clients)?;
            let path = settings.state_dir.join("egress-ca-v1.pem");
            let outside = Outside::open(settings.services.clone(), &path, SecretHeaders(secrets.clone()));
            let outside =
                outside.map_err(|source| Error::Folder { path, source })?.limited(settings.network_rate).into();
            let (host, volumes, disk_rate) = (host.into(), VolumeMounter(volumes), settings.disk_rate);
            let captures = Arc::default();
            let context = VmContext { daemon, host, storage, remote, outside, volumes, captures, disk_rate };
            let node = Self::wire(&settings, catalog, context, secrets, &manifests, state_lock).await?;

            let taken = node.cluster.begin_lease(recorded.clone()).await?;
            for info in recorded {
                let is_taken = taken.contains(&info.id);
                node.sandboxes.adopt(Arc::unwrap_or_clone(info), &manifests, is_taken).await?;
            }
            node.cluster.keep_lease();
            // Every manifest that is still needed has an owner by now.
            drop(manifests);
            node.start_upkeep(&settings).await?;
            Ok(node.into())
        })
    }

    /// Builds the services from the bottom up, and gives each what it uses.
    async fn wire(
        settings: &Settings,
        catalog: Catalog,
        context: VmContext,
        secrets: Arc<Secrets>,
        manifests: &LoadedManifests,
        state_lock: File,
    ) -> Result<Self> {
        let (storage, remote, volumes) = (context.storage.clone(), context.remote.clone(), context.volumes.0.clone());
        let lease = settings.lease.map(|life| Arc::new(Lease::new(life)));
        let lineage = Arc::new(Lineage::open(catalog.clone(), manifests).await?);
        let guard = lease.clone().map(|lease| lease as Arc<dyn PublishGuard>);
        let records =
            SharedRecords::open(catalog.clone(), storage.clone(), remote.clone(), lineage.clone(), guard, manifests)
                .await?;

        let admission = Arc::new(Admission::new(
            settings.max_sandboxes,
            MemoryGauge::new(settings.reserve_mib, aenv_host::memory_mib),
        ));
        let start_queue = Arc::new(StartQueue::new(remote.clone()));
        let pool = Arc::new(WarmPool::new(
            settings.pool_size,
            settings.pool_retention,
            context.clone(),
            admission.clone(),
            start_queue.clone(),
        ));

        let files = Files::open(settings.state_dir.join("uploads"))?;
        let builder = Builder::new(context.clone(), records.clone(), settings.size, files.folder().to_owned());
        let (step_limit, build_user) = (settings.step_limit, settings.build_user);
        let templates = TemplateService::open(
            builder,
            catalog.clone(),
            admission.clone(),
            lineage.clone(),
            files,
            step_limit,
            build_user,
        )
        .await?;
        let snapshots = Arc::new(SnapshotService {
            lineage: lineage.clone(),
            records: records.clone(),
            remote: remote.clone(),
            templates: templates.clone(),
            admission: admission.clone(),
        });

        let failures = Arc::new(Failures::open(catalog.clone(), lease.is_some()).await?);
        let (claims, index) =
            (Arc::new(Claims { records: records.clone(), remote, lease }), Arc::<SandboxIndex>::default());
        let node_records = NodeRecords {
            catalog: catalog.clone(),
            storage,
            lineage: lineage.clone(),
            snapshots: snapshots.clone(),
            failures: failures.clone(),
        };
        let sandboxes = Arc::new(SandboxService {
            shared: Arc::new(Dependencies {
                records: Arc::new(node_records),
                ownership: claims.clone(),
                clock: Arc::new(SystemClock),
                admission: admission.clone(),
                index: index.clone(),
                events: broadcast::Sender::new(BACKLOG),
            }),
            vms: Arc::new(NodeVms { context: context.clone(), start_queue, pool: pool.clone() }),
            failures,
            templates: templates.clone(),
            snapshots: snapshots.clone(),
            secrets: secrets.clone(),
            creates: SingleFlight::default(),
            forks: KeyedLocks::default(),
            reclaims: AtomicU64::new(0),
        });
        let cluster = Arc::new(ClusterService {
            claims,
            surveys: Surveys::default(),
            sandboxes: sandboxes.clone(),
            snapshots: snapshots.clone(),
            admission: admission.clone(),
            secrets: secrets.clone(),
            volumes: volumes.clone(),
            records: records.clone(),
            lineage: lineage.clone(),
        });
        Ok(Self {
            volumes: VolumeService { server: volumes, admission: admission.clone(), index: index.clone() },
            maintenance: Arc::new(Maintenance {
                context: context.clone(),
                catalog: catalog.clone(),
                records: records.clone(),
                lineage,
                templates: templates.clone(),
                cluster: cluster.clone(),
            }),
            monitor: Monitor {
                context,
                catalog,
                records,
                admission: admission.clone(),
                pool,
                index,
                sandboxes: sandboxes.clone(),
            },
            sandboxes,
            snapshots,
            templates,
            secrets,
            admission,
            cluster,
            _state_lock: state_lock,
        })
    }

    /// Finishes what the earlier server left undone, and starts the loops that run for as long as this server does.
    async fn start_upkeep(&self, settings: &Settings) -> Result<()> {
        self.snapshots.reconcile().await?;
        let orphans = self.cluster.orphaned_pauses().await?;
        self.maintenance.records.resume_publishing();
        spawn_essential(
            "keeping up with the store",
            self.maintenance.clone().keep_up(orphans, settings.store.is_none()),
        );
        spawn_essential("filling the warm pool", self.sandboxes.vms.pool.clone().keep_filled());
        spawn_essential("reclaiming memory", self.sandboxes.clone().keep_reclaiming(settings.idle_after));
        let (storage, lineage) = (self.maintenance.context.storage.clone(), self.maintenance.lineage.clone());
        spawn_essential("deleting and merging blobs", async move { storage.keep_tidy(|| lineage.prune()).await });
        let building = run_to_completion(self.templates.load_built_in(&settings.images_dir)?);
        let _ = tokio::time::timeout(TEMPLATES_LIMIT, building).await;
        Ok(())
    }
}

/// Destroys the VMs of pools, of builds, and of starts that an earlier server did not get to record.
async fn destroy_unrecorded_vms(daemon: &Daemon, recorded: &[Arc<SandboxInfo>]) -> Result<()> {
    let states = recorded.iter().map(|info| &info.state);
    let owned: HashSet<&VmId> =
        states.filter_map(|state| if let RecordedState::Running { vm } = state { Some(vm) } else { None }).collect();
    let vms = daemon.rpc().list_vms(Empty {}).await?.into_inner().ids;
    let vms = Vec::from_iter(vms.into_iter().map(VmId::new));
    join_all(vms.iter().filter(|id| !owned.contains(id)).map(|id| daemon.destroy(id))).await;
    Ok(())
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
            Err(error @ Error::Daemon(DaemonError::Unreachable(_))) if began.elapsed() < DAEMON_LIMIT => {
                if !std::mem::replace(&mut told, true) {
                    tracing::info!("waiting, as {error}");
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            outcome => return Ok(outcome?.into_inner()),
        }
    }
}
