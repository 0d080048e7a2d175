//! A fork whose children start on several nodes. Its capture passes through the store, in a record that is no snapshot.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Checkpoint, Error, Result, SandboxInfo};
use crate::node::Node;
use crate::sandbox::{NewFork, Sandbox, Started};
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
    node: Arc<Node>,
    _origin: Origin,
}

impl Drop for SharedFork {
    fn drop(&mut self) {
        let (node, key) = (self.node.clone(), self.key.clone());
        tokio::spawn(async move {
            if let Err(error) = node.records.retract(&key).await {
                tracing::warn!("{key} stays in the store until the next start: {error}");
            }
        });
    }
}

fn folder_of(node: &str) -> String {
    format!("{FORKS}/{node}")
}

impl Node {
    /// Captures `parent` once, and returns when any node can start children from that.
    pub async fn share_fork(self: &Arc<Self>, parent: Arc<Sandbox>) -> Result<SharedFork> {
        let node = self.clone();
        let share = async move {
            let origin = parent.fork_point().await?;
            let checkpoint = Checkpoint::clone(origin.checkpoint.as_ref().expect("a fork is a step"));
            let put = PutOptions {
                manifest_ref: Some(origin.manifest_ref.clone()),
                checkpoint: Some(checkpoint.id.clone()),
                ..PutOptions::default()
            };
            let (key, env) = (format!("{}/{}", folder_of(node.id()), checkpoint.id), origin.env.clone());
            let shared = SharedFork { key, node: node.clone(), _origin: origin };
            node.records.put(&shared.key, &Capture { checkpoint, env }, put).await?;
            node.records.publish(&shared.key).await.map(|()| shared)
        };
        // A task of its own, so that the record is written before it is deleted even if the caller hangs up.
        tokio::spawn(share).await.unwrap_or(Err(Error::Stopped))
    }

    /// Children of `parent`, which may be any node's, in the state of the [`SharedFork`] with that key.
    pub async fn fork_from(self: &Arc<Self>, parent: &SandboxInfo, key: &str, fork: NewFork) -> Result<Vec<Started>> {
        self.require_volumes(parent)?;
        let Some(SharedRecord { value: Capture { checkpoint, env }, manifest_ref: Some(manifest_ref), .. }) =
            self.records.get(key, Duration::ZERO).await?
        else {
            return Err(self.not_found(&parent.id));
        };
        let origin =
            Origin { manifest_ref, checkpoint: self.lineage.pin(&checkpoint.id), root: checkpoint.position.root, env };
        if !key.starts_with(&folder_of(self.id())) {
            self.records.forget(key).await?;
        }
        Ok(self.start_children(parent, origin, fork).await)
    }

    /// For a server that has just started, and so has no fork under way.
    pub(crate) async fn drop_earlier_forks(&self) -> Result<()> {
        for key in self.records.local_keys(FORKS) {
            match key.starts_with(&folder_of(self.id())) {
                true => self.records.retract(&key).await?,
                false => self.records.forget(&key).await?,
            }
        }
        Ok(())
    }

    /// For a node that has died.
    pub(super) async fn drop_forks_of(&self, node: &str) -> Result<()> {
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
