//! Creating a sandbox from a template, an image or a snapshot. Its actor begins once the sandbox is recorded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use aenv_service::tasks::spawn_background;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, instrument};

use super::actor::{Interrupt, Run, State, spawn_actor};
use super::handle::Sandbox;
use super::index::Label;
use super::requests::NewSandbox;
use super::service::SandboxService;
use crate::capacity::PooledVm;
use crate::model::{
    Error, OPERATION, RecordedState, Result, SandboxId, SandboxInfo, SnapshotError, Team, VmError, check_recoverable,
    stage,
};
use crate::snapshots::Named;
use crate::storage::Origin;
use crate::templates::{OfCreate, Sizes, template_id};
use crate::vm::{Agent, Start, Vm};

pub(crate) type Started = Result<Arc<Sandbox>>;

impl SandboxService {
    /// If the caller stops waiting, no sandbox is left that it never heard of, unless it gave a key to ask again by.
    pub async fn create(self: &Arc<Self>, new: NewSandbox) -> Started {
        let Some(wanted) = new.request_key.clone() else { return self.create_anew(new).await };
        let (service, key, flight) = (self.clone(), wanted.key.clone(), format!("{} {}", new.team, wanted.key));
        let find_or_create = async move {
            match service.shared.index.with(&Label::RequestKey(new.team.clone(), key)).pop() {
                Some(sandbox) => Ok(sandbox),
                None => service.create_anew(new).await,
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
        self.secrets.check_policy(&new.team, &new.policy)?;
        self.check_paused_quota(&new.team)?;
        self.shared.admission.check_size(&new.team, new.cpu_count, new.memory_mib)?;
        // Getting the template ready can take minutes.
        let _volumes = self.vms.context.volumes.hold(&new.volumes)?;
        let origin;
        (new.template, origin) = stage!("template", self.origin(&new))?;
        let service = self.clone();
        let started =
            unless_abandoned(async move |abandoned| vec![service.start(&origin, Start::Shared, new, &abandoned).await])
                .await;
        started.into_iter().next().unwrap_or(Err(VmError::Stopped.into()))
    }

    /// Makes what such a create would start from, and fetches all of it. Returns its size, and about how much of that was
    /// not cached.
    pub async fn warm(&self, new: &NewSandbox) -> Result<(u64, u64)> {
        self.shared.admission.check_size(&new.team, new.cpu_count, new.memory_mib)?;
        let (_, origin) = self.origin(new).await?;
        self.vms.context.remote.warm(origin.manifest_ref.intact_manifest()?.blobs().cloned().collect()).await
    }

    /// Its vCPUs and MiB.
    pub async fn size_of(&self, new: &NewSandbox) -> Result<(u32, u32)> {
        let default = match &new.image {
            Some(_) => self.templates.default_size(),
            None => match self.snapshots.resolve(&new.team, &new.template).await? {
                Named::Template(built) => built.manifest_ref.manifest().size,
                Named::Snapshot(_, origin) => origin.manifest_ref.manifest().size,
            },
        };
        Ok((new.cpu_count.unwrap_or(default.cpu_count), new.memory_mib.unwrap_or(default.memory_mib)))
    }

    pub(super) fn check_paused_quota(&self, team: &Team) -> Result<()> {
        let count = || self.shared.index.count(&Label::PausedOf(team.clone()));
        team.require_room("paused", self.shared.admission.quota(team).paused, count)
    }

    /// Returns the name that the sandbox will report as its template, and its origin.
    fn origin<'a>(&'a self, new: &'a NewSandbox) -> BoxFuture<'a, Result<(String, Origin)>> {
        Box::pin(async move {
            let sizes = Sizes { cpu_count: new.cpu_count, memory_mib: new.memory_mib, disk_mib: new.disk_mib };
            let origin = |manifest_ref, root| Origin { manifest_ref, root, checkpoint: None, env: BTreeMap::new() };
            let create = || {
                let variables = if new.rerun_entrypoint { new.env.clone() } else { BTreeMap::new() };
                OfCreate { policy: new.policy.clone(), variables }
            };
            if let Some(image) = &new.image {
                let (manifest_ref, name) = (
                    self.templates
                        .start_of_image(&new.team, image, new.entrypoint.then(create), sizes, &new.drives)
                        .await?,
                    image.reference.to_string(),
                );
                return Ok((name.clone(), origin(manifest_ref, name)));
            }
            match self.snapshots.resolve(&new.team, &new.template).await? {
                Named::Template(built) => {
                    let name = built.name().to_owned();
                    let id = if self.templates.is_built_in(&name) { name.clone() } else { template_id(&name) };
                    let create = new.rerun_entrypoint.then(create);
                    let start = self.templates.start_of_template(&new.team, *built, create, sizes, &new.drives);
                    Ok((id, origin(start.await?, name)))
                }
                Named::Snapshot(..) if new.rerun_entrypoint => Err(Error::Invalid {
                    what: "rerunEntrypoint",
                    rule: "left out for a snapshot, whose programs go on",
                }),
                Named::Snapshot(id, origin) => {
                    let size = origin.manifest_ref.manifest().size;
                    size.require(new.cpu_count, new.memory_mib)?;
                    if sizes.over(size) != size {
                        return Err(SnapshotError::OtherSize { what: "diskSizeMB", available: size.disk_mib }.into());
                    }
                    if !new.drives.is_empty() {
                        return Err(Error::Invalid {
                            what: "drives",
                            rule: "left out for a snapshot, which has its own",
                        });
                    }
                    Ok((id.to_string(), origin))
                }
            }
        })
    }

    pub(super) fn start<'a>(
        self: &'a Arc<Self>,
        origin: &'a Origin,
        start: Start,
        new: NewSandbox,
        abandoned: &'a CancellationToken,
    ) -> BoxFuture<'a, Started> {
        Box::pin(async move {
            check_recoverable(&new.metadata)?;
            let asked = Instant::now();
            let _volumes = self.vms.context.volumes.hold(&new.volumes)?;
            let _turn = abandoned
                .run_until_cancelled(self.vms.start_queue.wait(&origin.manifest_ref))
                .await
                .ok_or(VmError::Stopped)?;
            let permit = self.shared.admission.admit(&new.team, origin.manifest_ref.intact_manifest()?.size)?;
            let mut pooled = self.vms.pool.take(&origin.manifest_ref, start, asked);
            let (vm, info) = loop {
                let was_restored = pooled.as_ref().is_some_and(|pooled| pooled.restored.is_some());
                let next = pooled.take().unwrap_or_else(|| PooledVm { vm: self.vms.pool.new_vm(), restored: None });
                let id = SandboxId::of_first_vm(&next.vm.id);
                let outcome = self.start_on(next, origin, start, new.clone()).await;
                if outcome.is_err() {
                    self.vms.context.volumes.forget_client(id.to_string(), &new.volumes).await;
                }
                match outcome {
                    // It may have ended while it waited. The daemon replaces a prepared VM that has.
                    Err(error) if was_restored => {
                        tracing::warn!("a VM from a pool has failed: {}", error.for_log());
                    }
                    outcome => break outcome?,
                }
            };
            tracing::info!(
                sandbox_id = info.id.as_str(),
                "sandbox {} started from {} in {:.1?}",
                info.id,
                info.template,
                asked.elapsed()
            );
            let interrupt = Interrupt::new(vm.abort.clone());
            Ok(spawn_actor(&self.shared, &self.vms, info, State::Running(Run::new(vm, permit)), interrupt, true))
        })
    }

    async fn start_on(
        &self,
        pooled: PooledVm,
        origin: &Origin,
        start: Start,
        new: NewSandbox,
    ) -> Result<(Vm, SandboxInfo)> {
        let mut vm = pooled.vm;
        let (id, manifest) = (SandboxId::of_first_vm(&vm.id), origin.manifest_ref.manifest());
        vm.attach_egress(&new.team, &new.policy, &id, &new.volumes);
        let mut info = SandboxInfo {
            state: RecordedState::Running { vm: vm.id.clone() },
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
            info.restart_timeout(info.started_at, new.timeout);
            // The last step. Until it is done, the next server would destroy the VM as nobody's.
            stage!("catalog", self.shared.records.save(&info))
        };
        match pooled.restored {
            Some(restored) => vm.hand_over(restored, finish).await?,
            None => vm.start(&origin.manifest_ref, start, finish).await?,
        }
        Ok((vm, info))
    }
}

/// Runs `work` in a task of its own, so that its steps or their undoing always run to the end. If the caller stops
/// waiting, `work` is told, and the sandboxes that it made are killed.
pub(super) async fn unless_abandoned<Work>(work: impl FnOnce(CancellationToken) -> Work) -> Vec<Started>
where
    Work: Future<Output = Vec<Started>> + Send + 'static,
{
    let ((reply, outcome), abandoned) = (oneshot::channel(), CancellationToken::new());
    let work = work(abandoned.clone()).in_current_span();
    let _on_hang_up = abandoned.drop_guard();
    spawn_background("starting sandboxes", async move {
        if let Err(unclaimed) = reply.send(work.await) {
            join_all(unclaimed.iter().flatten().map(|sandbox| sandbox.kill())).await;
        }
    });
    outcome.await.expect("starting sandboxes has panicked")
}
