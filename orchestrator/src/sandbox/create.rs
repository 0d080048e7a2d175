//! Making sandboxes: from a template, an image or a snapshot, or as forks of another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_egress::Policy;
use aenv_proto::guest::VolumeMount;
use futures_util::FutureExt;
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, instrument};

use super::Sandbox;
use super::actor::Life;
use super::index::Label;
use crate::capacity::PooledVm;
use crate::catalog::Table;
use crate::model::{
    Error, Ingress, Lifecycle, OPERATION, RecordedState, RequestKey, Result, SandboxInfo, Team, check_recoverable,
    stage,
};
use crate::node::Node;
use crate::snapshots::Named;
use crate::storage::{ImageName, Origin};
use crate::templates::{NewDrive, Sizes, template_id};
use crate::vm::{Agent, Start, Vm};

/// How long the first children of a fork may have to wait for the last. If the server dies meanwhile, it is also how
/// long they live on unclaimed.
const FORK_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Default)]
pub struct NewSandbox {
    pub team: Team,
    /// Or a snapshot's id or name.
    pub template: String,
    pub timeout: Duration,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub cpu_count: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// Instead of the template.
    pub image: Option<ImageName>,
    pub drives: Vec<NewDrive>,
    pub lifecycle: Lifecycle,
    pub policy: Policy,
    pub ingress: Ingress,
    pub volumes: Vec<VolumeMount>,
    pub request_key: Option<RequestKey>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NewFork {
    pub count: usize,
    pub timeout: Duration,
    /// Added to the parent's, as are the variables.
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub request_key: Option<RequestKey>,
}

impl NewFork {
    pub fn new(count: usize, timeout: Duration) -> Self {
        Self { count, timeout, ..Self::default() }
    }
}

pub(crate) type Started = Result<Arc<Sandbox>>;

impl Node {
    /// If the caller stops waiting, no sandbox is left that it never heard of, unless it gave a key to ask again by.
    pub async fn create(self: &Arc<Self>, new: NewSandbox) -> Started {
        let Some(wanted) = new.request_key.clone() else { return self.create_anew(new).await };
        let (node, key, flight) = (self.clone(), wanted.key.clone(), format!("{} {}", new.team, wanted.key));
        let find_or_create = async move {
            match node.index.with(&Label::RequestKey(new.team.clone(), key)).pop() {
                Some(sandbox) => Ok(sandbox),
                None => node.create_anew(new).await,
            }
        };
        let sandbox = self.creates.join(flight, find_or_create.boxed()).await?;
        let info = sandbox.info();
        if info.request_key == Some(wanted) {
            Ok(sandbox)
        } else {
            Err(Error::KeyReused(format!("sandbox {}", info.id)))
        }
    }

    #[instrument(target = OPERATION, name = "create", skip_all)]
    async fn create_anew(self: &Arc<Self>, mut new: NewSandbox) -> Started {
        self.check_policy(&new.team, &new.policy)?;
        self.check_paused(&new.team)?;
        self.admission.check_size(&new.team, new.cpu_count, new.memory_mib)?;
        // Getting the template ready can take minutes.
        let _volumes = self.hold_volumes(&new.volumes)?;
        let origin;
        (new.template, origin) = stage!("template", self.origin(&new))?;
        let node = self.clone();
        let started =
            unless_abandoned(async move |abandoned| vec![node.start(&origin, Start::SHARED, new, &abandoned).await])
                .await;
        started.into_iter().next().unwrap_or(Err(Error::Stopped))
    }

    /// Captures `parent` once. Each child starts or fails by itself, and all their timeouts count from the return.
    #[instrument(target = OPERATION, name = "fork", skip_all, fields(sandbox_id = parent.info().id))]
    pub(crate) async fn fork_anew(self: &Arc<Self>, parent: &Sandbox, fork: NewFork) -> Result<Vec<Started>> {
        self.check_paused(&parent.info().team)?;
        let origin = parent.fork_point().await?;
        Ok(self.start_children(&parent.info(), origin, fork).await)
    }

    pub(crate) async fn start_children(
        self: &Arc<Self>,
        parent: &SandboxInfo,
        origin: Origin,
        fork: NewFork,
    ) -> Vec<Started> {
        let NewFork { count, timeout, metadata: added, env, request_key } = fork;
        let SandboxInfo { team, template, metadata, lifecycle, policy, ingress, volumes, .. } = parent.clone();
        let new = NewSandbox {
            team,
            template,
            timeout: FORK_LIMIT,
            metadata: metadata.into_iter().chain(added).collect(),
            env,
            request_key,
            lifecycle,
            policy,
            ingress,
            volumes,
            ..NewSandbox::default()
        };
        let node = self.clone();
        let children = unless_abandoned(async move |abandoned| {
            let children = join_all(
                (0..count).map(|_| node.start(&origin, Start::AsOneOf(count as u64), new.clone(), &abandoned)),
            )
            .await;
            let release = async |child: Started| {
                let child = child?;
                match child.set_timeout(timeout).await {
                    // Somebody found it in a listing.
                    Ok(()) | Err(Error::Paused(_)) => Ok(child),
                    Err(error) => child.kill().await.and(Err(error)),
                }
            };
            join_all(children.into_iter().map(release)).await
        });
        children.await
    }

    /// Makes what such a create would start from, and fetches all of it. Returns its size, and about how much of that was
    /// not cached.
    pub async fn warm(&self, new: &NewSandbox) -> Result<(u64, u64)> {
        self.admission.check_size(&new.team, new.cpu_count, new.memory_mib)?;
        let (_, origin) = self.origin(new).await?;
        self.context.remote.warm(origin.manifest_ref.intact_manifest()?.blobs().cloned().collect()).await
    }

    /// Its vCPUs and MiB.
    pub async fn size_of(&self, new: &NewSandbox) -> Result<(u32, u32)> {
        let default = match &new.image {
            Some(_) => self.templates.default_size(),
            None => match self.resolve(&new.team, &new.template).await? {
                Named::Template(built) => built.manifest_ref.manifest().size,
                Named::Snapshot(_, origin) => origin.manifest_ref.manifest().size,
            },
        };
        Ok((new.cpu_count.unwrap_or(default.cpu_count), new.memory_mib.unwrap_or(default.memory_mib)))
    }

    fn check_paused(&self, team: &Team) -> Result<()> {
        let count = || self.index.count(&Label::PausedOf(team.clone()));
        team.require_room("paused", self.admission.quota(team).paused, count)
    }

    /// With what the sandbox will name as its template.
    async fn origin(&self, new: &NewSandbox) -> Result<(String, Origin)> {
        let sizes = Sizes { cpu_count: new.cpu_count, memory_mib: new.memory_mib, disk_mib: new.disk_mib };
        let origin = |manifest_ref, root| Origin { manifest_ref, root, checkpoint: None, env: BTreeMap::new() };
        if let Some(image) = &new.image {
            let (manifest_ref, name) = (
                self.templates.start_of_image(&new.team, image, sizes, &new.drives).await?,
                image.reference.to_string(),
            );
            return Ok((name.clone(), origin(manifest_ref, name)));
        }
        match self.resolve(&new.team, &new.template).await? {
            Named::Template(built) => {
                let name = built.name().to_owned();
                let id = if self.templates.is_built_in(&name) { name.clone() } else { template_id(&name) };
                Ok((id, origin(self.templates.start_of_template(&new.team, *built, sizes, &new.drives).await?, name)))
            }
            Named::Snapshot(id, origin) => {
                let size = origin.manifest_ref.manifest().size;
                size.require(new.cpu_count, new.memory_mib)?;
                if sizes.over(size) != size {
                    return Err(Error::OtherSize { what: "diskSizeMB", available: size.disk_mib });
                }
                if !new.drives.is_empty() {
                    return Err(Error::Invalid { what: "drives", rule: "left out for a snapshot, which has its own" });
                }
                Ok((id, origin))
            }
        }
    }

    async fn start(
        self: &Arc<Self>,
        origin: &Origin,
        start: Start,
        new: NewSandbox,
        abandoned: &CancellationToken,
    ) -> Started {
        check_recoverable(&new.metadata)?;
        let asked = Instant::now();
        let _volumes = self.hold_volumes(&new.volumes)?;
        let _turn =
            abandoned.run_until_cancelled(self.turn_to_start(&origin.manifest_ref)).await.ok_or(Error::Stopped)?;
        let seat = self.admission.seat(&new.team, origin.manifest_ref.intact_manifest()?.size)?;
        let mut spare = self.pool.take(&origin.manifest_ref, start == Start::SHARED, asked);
        let (vm, info) = loop {
            let was_restored = spare.as_ref().is_some_and(|spare| spare.restored.is_some());
            let next = spare.take().unwrap_or_else(|| PooledVm { vm: self.new_vm(), restored: None });
            let id = next.vm.id.clone();
            let outcome = self.start_on(next, origin, start, new.clone()).await;
            if outcome.is_err() {
                self.forget_volume_client(id, &new.volumes).await;
            }
            match outcome {
                // It may have ended while it waited. The daemon replaces a shell that has.
                Err(error) if was_restored => {
                    tracing::warn!("a machine from a pool has failed: {}", error.for_log());
                }
                outcome => break outcome?,
            }
        };
        tracing::info!(
            sandbox_id = info.id,
            "sandbox {} started from {} in {:.1?}",
            info.id,
            info.template,
            asked.elapsed()
        );
        let killed = vm.abort.clone();
        Ok(Sandbox::run(self, info, Life::running(self, vm, false, Some(seat)), killed, true))
    }

    async fn start_on(
        &self,
        spare: PooledVm,
        origin: &Origin,
        start: Start,
        new: NewSandbox,
    ) -> Result<(Vm, SandboxInfo)> {
        let mounts = self.mounts(&spare.vm.id, &new.volumes);
        let vm = spare.vm.with_egress(&new.team, &new.policy, mounts);
        let (id, manifest) = (vm.id.clone(), origin.manifest_ref.manifest());
        let mut info = SandboxInfo {
            state: RecordedState::Running { vm: id.clone() },
            id,
            team: new.team,
            template: new.template,
            size: manifest.size,
            protocol: manifest.protocol(),
            access_token: hex::encode(rand::random::<[u8; 32]>()),
            traffic_token: hex::encode(rand::random::<[u8; 32]>()),
            metadata: new.metadata,
            started_at: Timestamp::now(),
            ends_at: Timestamp::now(),
            lifecycle: new.lifecycle,
            position: origin.position(),
            policy: new.policy,
            ingress: new.ingress,
            volumes: new.volumes,
            request_key: new.request_key,
            timeout: new.timeout,
            time_left: None,
            sessions: None,
            env: origin.env.clone().into_iter().chain(new.env).collect(),
            image: manifest.image.clone(),
            drives: manifest.empty_drives(),
            has_snapshot: false,
            last_pause: None,
            recovered_from: None,
            evicted: None,
            incarnation: String::new(),
            history: String::new(),
        };
        let finish = async |mut agent: Agent, _| {
            stage!("identity", agent.identify_as(&info))?;
            info.protocol = agent.protocol();
            info.started_at = Timestamp::now();
            info.restart_timeout(new.timeout);
            // The last step. Until it is done, the next server would destroy the VM as nobody's.
            stage!("catalog", self.catalog.put(Table::Sandboxes, &info.id, &info))
        };
        match spare.restored {
            Some(restored) => vm.hand_over(restored, finish).await?,
            None => vm.start(&origin.manifest_ref, start, finish).await?,
        }
        Ok((vm, info))
    }
}

/// Runs `work` in a task of its own, so that its steps or their undoing always run to the end. If the caller stops
/// waiting, `work` is told, and the sandboxes that it made are killed.
async fn unless_abandoned<Work>(work: impl FnOnce(CancellationToken) -> Work) -> Vec<Started>
where
    Work: Future<Output = Vec<Started>> + Send + 'static,
{
    let ((reply, outcome), abandoned) = (oneshot::channel(), CancellationToken::new());
    let work = work(abandoned.clone()).in_current_span();
    let _on_hang_up = abandoned.drop_guard();
    tokio::spawn(async move {
        if let Err(unclaimed) = reply.send(work.await) {
            join_all(unclaimed.iter().flatten().map(|sandbox| sandbox.kill())).await;
        }
    });
    outcome.await.unwrap_or_default()
}
