//! What the gateway knows of the cluster at one moment: the directory, and the connections to its nodes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_cluster::directory::{Directory, Node, NodeIndex};
use aenv_cluster::wire::{DeadNode, SandboxSummary};
use aenv_cluster::{Channel, Key};
use aenv_orchestrator::Team;
use tokio::time::Instant;

use super::client::{NodeClient, unavailable};
use crate::control::{Answer, ApiError};

pub struct ClusterView {
    pub directory: Directory,
    /// The connections to the nodes that can be reached.
    pub channels: HashMap<NodeIndex, Arc<Channel>>,
    /// The nodes whose leases had ended when the leases were last read.
    pub dead: Vec<DeadNode>,
    /// Why the node at each of these addresses cannot be watched.
    pub watch_failures: BTreeMap<String, String>,
    /// When a name may last have changed its meaning. A gateway that has just started may have missed such a change.
    pub names_changed: Instant,
    /// Every living node is in the directory. Until then, it means nothing that the directory lacks something.
    pub is_complete: bool,
}

/// A node's name, or its id if the gateway has never been connected to it.
pub fn name_of(node: &Node) -> &str {
    if node.status.name.is_empty() { &node.status.id } else { &node.status.name }
}

pub fn owner_of(sandbox: &SandboxSummary) -> Team {
    sandbox.team.clone().into()
}

impl ClusterView {
    pub fn new() -> Self {
        Self {
            directory: Directory::default(),
            channels: HashMap::new(),
            dead: Vec::new(),
            watch_failures: BTreeMap::new(),
            names_changed: Instant::now(),
            is_complete: false,
        }
    }

    pub fn client(&self, index: NodeIndex) -> Answer<NodeClient> {
        let node = self.directory.node(index);
        let channel = self.channels.get(&index).cloned().ok_or_else(|| {
            unavailable(format!(
                "node {} cannot be reached; it comes back, or counts as dead when its lease ends",
                name_of(node)
            ))
        })?;
        Ok(NodeClient {
            index,
            channel,
            id: node.status.id.clone(),
            name: name_of(node).to_owned(),
            fingerprint: node.status.fingerprint.clone(),
            names_changed: self.names_changed,
            sandbox: None,
            origin: None,
        })
    }

    /// The node that all gateways choose for this key.
    pub fn nearest(&self, key: Key) -> Answer<NodeClient> {
        let nearest = self.directory.nearest(key);
        self.client(nearest.ok_or_else(|| self.no_node("no node can be reached; `aenv node ls` shows them"))?)
    }

    /// The node that advertises this key, if there is one and it can be reached.
    pub fn reachable_holder(&self, key: Key) -> Option<NodeClient> {
        self.client(self.directory.holder(key)?).ok()
    }

    /// The node that answers for a sandbox. Several nodes may have a copy of a paused one.
    pub fn location(&self, sandbox_id: &str) -> Option<NodeIndex> {
        self.directory.find(sandbox_id).map(|(index, _)| index)
    }

    pub fn require_complete(&self) -> Answer<()> {
        match self.is_complete {
            true => Ok(()),
            false => Err(self.no_node("this gateway has not heard from the nodes yet; try again shortly")),
        }
    }

    /// The error for a request that finds no node, with the first known cause.
    fn no_node(&self, message: &str) -> ApiError {
        let cause = self.watch_failures.values().next().map(|cause| format!(" ({cause})"));
        unavailable(format!("{message}{}", cause.unwrap_or_default()))
    }
}
