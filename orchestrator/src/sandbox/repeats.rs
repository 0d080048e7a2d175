//! Forks and snapshots that are asked for again with an idempotency key, as after an answer that was lost.

use std::sync::Arc;

use super::Sandbox;
use super::create::{NewFork, Started};
use super::index::Label;
use crate::model::{Error, RequestKey, Result, SandboxInfo, Team};
use crate::node::Node;
use crate::storage::{CheckpointInfo, Origin};

impl Node {
    /// With a key, the fork goes on if the caller stops waiting, and a repeat gives those of its children that live.
    pub async fn fork(self: &Arc<Self>, parent: &Arc<Sandbox>, new: NewFork) -> Result<Vec<Started>> {
        let Some(wanted) = new.request_key.clone() else { return self.fork_anew(parent, new).await };
        let (node, parent) = (self.clone(), parent.clone());
        let find_or_fork = async move {
            let team = parent.info().team.clone();
            let _one_at_a_time = node.records.hold(&format!("forks/{team} {}", wanted.key)).await;
            let mut children = Vec::from_iter(node.children_for(&team, &wanted)?.into_iter().map(Ok));
            if children.is_empty() {
                children = node.fork_anew(&parent, new).await?;
            } else {
                children.resize_with(new.count.max(children.len()), || Err(Error::ChildGone));
            }
            // So that both answers have the same order.
            children.sort_by_key(|child| child.as_ref().map(|child| child.info().id.clone()).map_err(drop));
            Ok(children)
        };
        tokio::spawn(find_or_fork).await.unwrap_or(Err(Error::Stopped))
    }

    /// This node's children of the fork that had this key.
    pub fn children_for(&self, team: &Team, wanted: &RequestKey) -> Result<Vec<Arc<Sandbox>>> {
        let children = self.index.with(&Label::RequestKey(team.clone(), wanted.key.clone()));
        match children.iter().map(|child| child.info()).find(|info| info.request_key.as_ref() != Some(wanted)) {
            Some(other) => Err(Error::KeyReused(format!("sandbox {}", other.id))),
            None => Ok(children),
        }
    }

    /// The snapshot that this node took for a request with this key, unless it has been deleted.
    pub(crate) fn own_snapshot_for(
        &self,
        team: &Team,
        wanted: Option<&RequestKey>,
    ) -> Result<Option<(Origin, CheckpointInfo)>> {
        let Some(wanted) = wanted else { return Ok(None) };
        let found = taken_for(self.checkpoints(team), team, wanted)?;
        Ok(found.and_then(|info| Some((self.lineage.origin(team, &info.checkpoint.id).ok()?, info))))
    }

    /// The same from any node on the store, if the sandbox has been on another.
    pub(crate) async fn earlier_snapshot_for(
        &self,
        sandbox: &SandboxInfo,
        wanted: Option<&RequestKey>,
    ) -> Result<Option<CheckpointInfo>> {
        let Some(wanted) = wanted.filter(|_| !sandbox.incarnation.is_empty()) else { return Ok(None) };
        taken_for(self.snapshots(&sandbox.team).await?, &sandbox.team, wanted)
    }
}

fn taken_for(all: Vec<CheckpointInfo>, team: &Team, wanted: &RequestKey) -> Result<Option<CheckpointInfo>> {
    let has_key = |info: &CheckpointInfo| info.checkpoint.request_key.as_ref().is_some_and(|own| own.key == wanted.key);
    match all.into_iter().find(|info| info.durability.is_some() && info.checkpoint.team == *team && has_key(info)) {
        Some(other) if other.checkpoint.request_key.as_ref() != Some(wanted) => {
            Err(Error::KeyReused(format!("snapshot {}", other.checkpoint.id)))
        }
        found => Ok(found),
    }
}
