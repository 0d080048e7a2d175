//! Snapshots and templates, which share one namespace for each team over all nodes.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{
    CreateSnapshot, DeleteTemplate, Durability, GetSnapshot, Operation, RequestBuild, ReservedBuild, Snapshot, WaitFor,
    untagged,
};
use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::{SnapshotId, TeamResource};
use aenv_orchestrator::SnapshotError;
use aenv_service::tasks::run_to_completion;
use futures_util::future::join_all;

use super::client::{NodeClient, is_not_found};
use super::cluster::{Cluster, base_name};
use super::quotas::Quotas;
use super::reservation::Reservation;
use super::view::owner_of;
use crate::control::{Answer, Caller};

/// A node that hangs must not hold up the deletion of a snapshot.
const FORGET_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Names {
    pub cluster: Arc<Cluster>,
    pub quotas: Quotas,
}

impl Names {
    /// Makes a call at the node that knows most about the template or the snapshot with this name or id.
    pub async fn call<O: Operation>(&self, caller: &Caller, name: &str, operation: &O) -> Answer<O::Response> {
        self.cluster.node_for_name(caller.team()?.as_str(), name).await?.call(caller, operation).await
    }

    pub async fn find_snapshot(&self, caller: &Caller, name: &str) -> Answer<Snapshot> {
        self.call(caller, name, &GetSnapshot { id: name.to_owned() }).await
    }

    /// Whoever gives a name or takes it away holds this lock.
    async fn lock(&self, team: &str, name: &str) -> Answer<Reservation> {
        Reservation::lock(&self.cluster, Key::of(&["name", team, base_name(name)])).await
    }

    pub async fn create_snapshot(&self, caller: &Caller, mut request: CreateSnapshot) -> Answer<Snapshot> {
        let (caller_team, sandbox) = (caller.team()?, self.cluster.locate(&request.id).await?.1);
        let Some(team) = sandbox.as_ref().map(owner_of).filter(|owner| caller_team.sees(owner)) else {
            // The node says why there is no such sandbox.
            return self.cluster.call_sandbox(caller, &request.id, &request).await;
        };
        let mut _lock = None;
        if let Some(name) = &request.body.name {
            _lock = Some(self.lock(team.as_str(), name).await?);
            let template = TeamResource { team: team.to_string(), id: base_name(name).to_owned() };
            let node = self.cluster.node_for_name(team.as_str(), &template.id).await?;
            if node.rpc().template_exists(template).await.into_reply()?.exists {
                return Err(SnapshotError::NameTaken(name.clone()).into());
            }
            // The name may have been another snapshot's, so all nodes must be able to find what it means now.
            request.body.wait_for = Some(WaitFor::Store);
        }
        let _reservation = self.quotas.admit_snapshot(&team, caller.idempotency_key.as_deref()).await?;
        self.cluster.call_sandbox(caller, &request.id, &request).await
    }

    pub async fn request_build(&self, caller: &Caller, request: &RequestBuild) -> Answer<ReservedBuild> {
        let team = caller.team()?;
        let name = request.body.name.as_deref().or(request.body.alias.as_deref()).unwrap_or_default();
        let _lock = self.lock(team.as_str(), name).await?;
        let node = self.cluster.node_for_name(team.as_str(), name).await?;
        let snapshot = TeamResource { team: team.to_string(), id: base_name(name).to_owned() };
        if node.rpc().snapshot_exists(snapshot).await.into_reply()?.exists {
            return Err(SnapshotError::NameTaken(name.to_owned()).into());
        }
        let _quota_lock = self.quotas.admit_template(team, base_name(name)).await?;
        node.call(caller, request).await
    }

    /// E2B's operation for deleting a template deletes snapshots too.
    pub async fn delete(&self, caller: &Caller, request: &DeleteTemplate) -> Answer<()> {
        let found = self.find_snapshot(caller, &request.id).await;
        if is_not_found(&found) {
            return self.call(caller, &request.id, request).await;
        }
        let snapshot = found?;
        let _lock = match snapshot.names.first() {
            Some(name) => Some(self.lock(snapshot.team.as_deref().unwrap_or_default(), name).await?),
            None => None,
        };
        let (id, caller) = (untagged(&snapshot.snapshot_id).to_owned(), caller.clone());
        let node = self.cluster.node_for_name(caller.team()?.as_str(), &id).await?;
        let mut others = self.cluster.reachable_nodes().await?;
        others.retain(|other| other.index != node.index && snapshot.durability == Some(Durability::Store));
        run_to_completion(async move {
            node.call(&caller, &DeleteTemplate { id: id.clone() }).await?;
            let forget = |other: NodeClient| {
                let snapshot = SnapshotId { id: id.clone() };
                async move { other.rpc().forget_snapshot(snapshot).await }
            };
            // A node that misses this looks in the store when a gateway reaches it again.
            let _ = tokio::time::timeout(FORGET_LIMIT, join_all(others.into_iter().map(forget))).await;
            Ok(())
        })
        .await
    }
}
