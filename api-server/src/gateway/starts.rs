//! Creates, resumes, rollbacks and recoveries: the operations that need room on a node and in the team's quota.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{
    ConnectSandbox, Connected, GetSize, NewSandbox, Operation, RecoverSandbox, RecoveredFrom, ResumeOptions, RollBack,
    Sandbox, Time, WarmTemplate, Warmed, untagged,
};
use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::schedule::PlacementRequest;
use aenv_cluster::wire::{SandboxId, SandboxSummary, TeamResource, timestamp};
use aenv_orchestrator::{PLACEHOLDER_START, Team};
use axum::http::StatusCode;

use super::client::{NodeClient, is_not_found, may_try_elsewhere};
use super::cluster::Cluster;
use super::quotas::{Admission, Quotas};
use super::reservation::Reservation;
use super::scheduler::{Scheduler, adopt_paused};
use super::view::owner_of;
use crate::control::validate::IMAGE_SCHEME;
use crate::control::{Answer, ApiError, Caller, views};

/// How often a resume is tried while other nodes claim the paused sandbox.
const RESUME_ATTEMPTS: usize = 3;
const CLAIM_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Starts {
    pub cluster: Arc<Cluster>,
    pub scheduler: Scheduler,
    pub quotas: Quotas,
    pub image_metadata_key: Arc<str>,
}

/// Whether the sandbox would use volumes or secrets, and so has to run on its team's home node.
fn needs_home_node(body: &NewSandbox) -> bool {
    let rules = body.network.iter().flat_map(|network| &network.rules).flat_map(|rules| rules.values()).flatten();
    let headers = rules.filter_map(|rule| rule.transform.as_ref()?.headers.as_ref());
    body.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty())
        || headers.flat_map(|headers| headers.values()).any(|value| value.contains(PLACEHOLDER_START))
}

/// An image has the same key with and without its scheme.
fn origin_of(team: &Team, name: &str) -> Key {
    Key::origin(team.as_str(), name.strip_prefix(IMAGE_SCHEME).unwrap_or(name))
}

/// What a start restores. If that is a recent snapshot, it may so far exist only on the node that took it.
struct Source<'a> {
    team: &'a Team,
    name: &'a str,
    holder: Option<NodeClient>,
}

impl<'a> Source<'a> {
    async fn find(cluster: &Cluster, team: &'a Team, name: &'a str) -> Answer<Self> {
        let holder = cluster.wait_for(|view| Ok(view.reachable_holder(Key::snapshot(name)))).await?;
        Ok(Self { team, name, holder })
    }

    /// Returns when `node` can find the source.
    async fn share_with(&self, node: &NodeClient) -> Answer<()> {
        let Some(holder) = self.holder.as_ref().filter(|holder| holder.index != node.index) else { return Ok(()) };
        let snapshot = TeamResource { team: self.team.to_string(), id: self.name.to_owned() };
        match holder.rpc().publish_snapshot(snapshot).await.into_reply() {
            // The start itself gives the better message for that.
            Err(error) if error.status == StatusCode::NOT_FOUND => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

impl Starts {
    /// `body` is that of `operation`, which is either version of a create.
    pub async fn create<O: Operation>(&self, caller: &Caller, operation: &O, body: &NewSandbox) -> Answer<O::Response> {
        let team = caller.team()?;
        let key = caller.idempotency_key.as_ref().map(|key| Key::request(team.as_str(), key));
        let _lock = match key {
            Some(key) => Some(Reservation::lock(&self.cluster, key).await?),
            None => None,
        };
        if let Some(key) = key.filter(|key| self.cluster.read().directory.holder(*key).is_some()) {
            // This is a repeat, which the node that has the sandbox answers.
            return self.cluster.node_for(key).await?.call(caller, operation).await;
        }

        let name = self.source_name(body);
        let (origin, home) = (origin_of(team, name), self.home_for(team, body).await?);
        let source = &Source::find(&self.cluster, team, name).await?;
        let _admission = self.admit_create(caller, body, source, home.clone()).await?;
        if let Some(home) = home {
            source.share_with(&home).await?;
            let _start = self.scheduler.place_on(origin, home.clone());
            return home.for_origin(origin).call(caller, operation).await;
        }
        let (warm, fingerprint) = source.holder.as_ref().map(|node| (node.index, node.fingerprint.clone())).unzip();
        let create = |node: NodeClient| async move {
            source.share_with(&node).await?;
            node.for_origin(origin).call(caller, operation).await
        };
        let placement = PlacementRequest { warm, fingerprint, ..PlacementRequest::new(origin) };
        self.scheduler.try_nodes(placement, None, create).await
    }

    /// Asks a node that could make this sandbox how large it would be.
    pub async fn size(&self, caller: &Caller, body: &NewSandbox) -> Answer<<GetSize as Operation>::Response> {
        let team = caller.team()?;
        let source = Source::find(&self.cluster, team, self.source_name(body)).await?;
        self.size_from(caller, body, &source, self.home_for(team, body).await?).await
    }

    async fn size_from(
        &self,
        caller: &Caller,
        body: &NewSandbox,
        source: &Source<'_>,
        home: Option<NodeClient>,
    ) -> Answer<<GetSize as Operation>::Response> {
        let node = match home.or(source.holder.clone()) {
            Some(node) => node,
            None => self.cluster.node_for(origin_of(source.team, source.name)).await?,
        };
        source.share_with(&node).await?;
        node.call(caller, &GetSize { body: body.clone() }).await
    }

    /// Warms one node, which the scheduler then prefers for creates from that template or image.
    pub async fn warm(&self, caller: &Caller, request: &WarmTemplate) -> Answer<Warmed> {
        let team = caller.team()?;
        let origin = origin_of(team, untagged(&request.id));
        let node = match request.id.starts_with(IMAGE_SCHEME) {
            true => self.cluster.node_for(origin).await?,
            false => self.cluster.node_for_name(team.as_str(), &request.id).await?,
        };
        node.for_origin(origin).call(caller, request).await
    }

    /// The image, template or snapshot that a create starts from.
    fn source_name<'a>(&self, body: &'a NewSandbox) -> &'a str {
        let image = body.image.as_ref().or_else(|| body.metadata.as_ref()?.get(&*self.image_metadata_key));
        untagged(image.or(body.template_id.as_ref()).map_or("", String::as_str))
    }

    /// Returns the team's home node if the sandbox has to run there.
    async fn home_for(&self, team: &Team, body: &NewSandbox) -> Answer<Option<NodeClient>> {
        match needs_home_node(body) {
            true => self.cluster.home_node(Key::home(team.as_str())).await.map(Some),
            false => Ok(None),
        }
    }

    async fn admit_create(
        &self,
        caller: &Caller,
        body: &NewSandbox,
        source: &Source<'_>,
        home: Option<NodeClient>,
    ) -> Answer<Admission> {
        let (team, mut load) = (caller.team()?, [1, 0, 0]);
        self.quotas.check_paused(team)?;
        if self.quotas.limits_size(team) {
            let size = self.size_from(caller, body, source, home).await?;
            load = [1, size.cpu_count.into(), size.memory_mb.into()];
        }
        self.quotas.admit(team, load, 1).await?.require_all()
    }

    /// Admits a call that resumes the sandbox if that is paused. Another team's sandbox is left for the node to refuse.
    async fn admit_resume(&self, caller: &Caller, sandbox: &SandboxSummary) -> Answer<Option<Admission>> {
        match sandbox.is_paused && caller.team()?.sees(&owner_of(sandbox)) {
            true => self.quotas.admit_resume(sandbox).await,
            false => Ok(None),
        }
    }

    pub async fn roll_back(&self, caller: &Caller, request: &RollBack) -> Answer<Sandbox> {
        let (node, sandbox) = self.cluster.locate(&request.id).await?;
        let source = Source::find(&self.cluster, caller.team()?, untagged(&request.body.snapshot_id)).await?;
        source.share_with(&node).await?;
        let _admission = match &sandbox {
            Some(sandbox) => self.admit_resume(caller, sandbox).await?,
            None => None,
        };
        self.cluster.call_sandbox(caller, &request.id, request).await
    }

    /// Makes a call that resumes the sandbox if that is paused.
    pub async fn resume<O: Operation>(&self, caller: &Caller, id: &str, operation: &O) -> Answer<O::Response> {
        for _ in 0..RESUME_ATTEMPTS {
            if let Some(response) = self.resume_unless_claimed(caller, id, operation).await? {
                return Ok(response);
            }
            tokio::time::sleep(CLAIM_WAIT).await;
        }
        self.cluster.call_sandbox(caller, id, operation).await
    }

    /// A paused sandbox stays on its node if that takes it. Returns `None` if another node has claimed the sandbox, and
    /// may either resume it or let it go again.
    async fn resume_unless_claimed<O: Operation>(
        &self,
        caller: &Caller,
        id: &str,
        operation: &O,
    ) -> Answer<Option<O::Response>> {
        let (mut node, mut sandbox) = self.cluster.locate(id).await?;
        if sandbox.is_none() {
            // The sandbox may be in the store. If it is not, the call below says so.
            let _ = node.rpc().adopt_sandbox(adopt_paused(id)).await;
            (node, sandbox) = self.cluster.locate(id).await?;
        }
        let Some(paused) = sandbox.filter(|sandbox| sandbox.is_paused) else {
            return self.cluster.call_sandbox(caller, id, operation).await.map(Some);
        };
        if paused.needs_home_node {
            node = self.cluster.home_node(Key::home(&paused.team)).await?;
        }
        let (_admission, origin) = (self.admit_resume(caller, &paused).await?, Key::of(&[id]));
        let start = self.scheduler.place_on(origin, node.clone());
        let outcome = node.call(caller, operation).await;
        drop(start);
        let outcome = match outcome {
            Err(refusal) if may_try_elsewhere(&refusal) && !paused.needs_home_node => {
                match node.rpc().publish_pause(SandboxId { id: id.to_owned() }).await.into_reply() {
                    Err(error) if error.status == StatusCode::NOT_FOUND => return Ok(None),
                    Err(_) => return Err(refusal),
                    Ok(()) => {}
                }
                let mut placement = PlacementRequest { tried: vec![node.index], ..PlacementRequest::new(origin) };
                placement.incompatible.extend(refusal.is_unfit.then_some(node.fingerprint));
                let resume = |other: NodeClient| async move { other.call(caller, operation).await };
                self.scheduler.try_nodes(placement, Some(refusal), resume).await
            }
            outcome => outcome,
        };
        if is_not_found(&outcome) { Ok(None) } else { outcome.map(Some) }
    }

    pub async fn recover(&self, caller: &Caller, RecoverSandbox { id, body }: RecoverSandbox) -> Answer<Connected> {
        let sandbox = TeamResource { team: caller.team()?.to_string(), id: id.clone() };
        let node = self.cluster.locate(&id).await?.0;
        let recovered = node.rpc().recover_sandbox(sandbox).await.into_reply()?;
        let connect =
            ConnectSandbox { id: id.clone(), body: ResumeOptions { timeout: body.timeout, ..Default::default() } };
        let mut connected = self.resume(caller, &id, &connect).await.map_err(|error| ApiError {
            message: format!("sandbox {id} is recovered, and paused until you connect to it: {}", error.message),
            ..error
        })?;
        connected.sandbox.recovered_from = Some(RecoveredFrom {
            snapshot_id: recovered.snapshot_id.as_deref().map(views::snapshot_id),
            taken_at: Time(timestamp(recovered.taken_at_unix_nanos)),
        });
        Ok(connected)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_volumes_and_secrets_need_the_home_node() {
        let with_header = |value| json!({"network": {"rules": {"a.test": [{"transform": {"headers": {"k": value}}}]}}});
        for (body, expected) in [
            (json!({"volumeMounts": []}), false),
            (json!({"volumeMounts": [{"name": "a", "path": "/a"}]}), true),
            (with_header("plain".to_owned()), false),
            (with_header(format!("Bearer {PLACEHOLDER_START}a}}")), true),
        ] {
            assert_eq!(needs_home_node(&serde_json::from_value(body.clone()).unwrap()), expected, "{body}");
        }
    }
}
