//! A fork whose children start on several nodes. Its capture passes through the store, in a record that is no snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::{run_to_completion, spawn_background};
use serde::{Deserialize, Serialize};

use super::ClusterService;
use crate::model::{Checkpoint, NodeId, Result, SandboxInfo};
use crate::sandbox::{NewFork, Sandbox, Started, Vms};
use crate::storage::{Origin, PutOptions, SharedRecord};

const FORKS: &str = "forks";

#[derive(Serialize, Deserialize)]
struct Capture {
    #[serde(rename = "step")]
    checkpoint: Checkpoint,
    env: BTreeMap<String, String>,
}

/// A fork's capture, which stays in the store until this is dropped.
pub struct SharedFork {
    pub key: String,
    cluster: Arc<ClusterService>,
    _origin: Origin,
}

impl Drop for SharedFork {
    fn drop(&mut self) {
        let (cluster, key) = (self.cluster.clone(), self.key.clone());
        spawn_background("deleting a fork's capture", async move {
            if let Err(error) = cluster.records.retract(&key).await {
                tracing::warn!("{key} stays in the store until the next start: {error}");
            }
        });
    }
}

fn folder_of(node: &NodeId) -> String {
    format!("{FORKS}/{node}")
}

impl ClusterService {
    /// Captures `parent` once, and returns when any node can start children from that.
    pub async fn share_fork(self: &Arc<Self>, parent: Arc<Sandbox>) -> Result<SharedFork> {
        let cluster = self.clone();
        let share = async move {
            let origin = cluster.sandboxes.prepare_fork(&parent).await?;
            let checkpoint = Checkpoint::clone(origin.checkpoint.as_ref().expect("a fork has a checkpoint"));
            let put = PutOptions {
                manifest_ref: Some(origin.manifest_ref.clone()),
                checkpoint: Some(checkpoint.id.clone()),
                ..PutOptions::default()
            };
            let (key, env) = (format!("{}/{}", folder_of(cluster.node_id()), checkpoint.id), origin.env.clone());
            let shared = SharedFork { key, cluster: cluster.clone(), _origin: origin };
            cluster.records.put(&shared.key, &Capture { checkpoint, env }, put).await?;
            cluster.records.publish(&shared.key).await.map(|()| shared)
        };
        // It runs to completion, so that the record is written before it is deleted even if the caller hangs up.
        run_to_completion(share).await
    }

    /// Children of `parent`, which may be any node's, in the state of the [`SharedFork`] with that key.
    pub async fn fork_from(self: &Arc<Self>, parent: &SandboxInfo, key: &str, fork: NewFork) -> Result<Vec<Started>> {
        self.sandboxes.vms.require_volumes(parent)?;
        let Some(SharedRecord { value: Capture { checkpoint, env }, manifest_ref: Some(manifest_ref), .. }) =
            self.records.get(key, Duration::ZERO).await?
        else {
            return Err(self.sandboxes.shared.records.not_found(&parent.id));
        };
        let origin =
            Origin { manifest_ref, checkpoint: self.lineage.pin(&checkpoint.id), root: checkpoint.position.root, env };
        if !key.starts_with(&folder_of(self.node_id())) {
            self.records.forget(key).await?;
        }
        Ok(self.sandboxes.start_children(parent, origin, fork).await)
    }

    /// Deletes this node's fork records. A server that has just started has no fork under way.
    pub(crate) async fn drop_earlier_forks(&self) -> Result<()> {
        for key in self.records.local_keys(FORKS) {
            match key.starts_with(&folder_of(self.node_id())) {
                true => self.records.retract(&key).await?,
                false => self.records.forget(&key).await?,
            }
        }
        Ok(())
    }

    /// Deletes the fork records of a node that has died.
    pub(super) async fn drop_forks_of(&self, node: &NodeId) -> Result<()> {
        for listed in self.store().list_records(&folder_of(node)).await? {
            self.store().delete_record(&listed.key).await?;
        }
        Ok(())
    }

    /// Lets go of the captures that it has fetched for callers who hung up.
    pub(crate) async fn forget_finished_forks(&self) -> Result<()> {
        self.records.forget_deleted(FORKS).await.map(drop)
    }
}
