//! The control plane of one node. Each file implements one resource's trait with the orchestrator, and none knows HTTP.

mod builds;
mod lineage;
mod logs;
mod monitoring;
mod nodes;
mod pauses;
mod sampler;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod transfers;
mod upload_links;
mod volume_content;
mod volumes;

use std::sync::Arc;

use aenv_api_types as api;
use aenv_orchestrator::{Node, Sandbox};

use self::sampler::Sampler;
use self::upload_links::UploadLinks;
use crate::control::validate::Rules;
use crate::control::{Answer, Caller, views};
use crate::server_info::ServerInfo;
use crate::telemetry::Meters;

/// Drains a node of a cluster by moving its sandboxes to the other nodes.
#[async_trait::async_trait]
pub trait Evacuate: Send + Sync {
    async fn drain(self: Arc<Self>) -> api::Drained;
}

pub struct Local {
    node: Arc<Node>,
    info: ServerInfo,
    rules: Rules,
    meters: Meters,
    /// A node outside a cluster has none.
    cluster: Option<Arc<dyn Evacuate>>,
    upload_links: UploadLinks,
    sampler: Sampler,
}

impl Local {
    pub fn new(
        node: Arc<Node>,
        info: ServerInfo,
        rules: Rules,
        meters: Meters,
        cluster: Option<Arc<dyn Evacuate>>,
    ) -> Self {
        Self { node, info, rules, meters, cluster, upload_links: UploadLinks::default(), sampler: Sampler::default() }
    }

    /// Finds a sandbox that the caller may see.
    async fn visible_sandbox(&self, caller: &Caller, id: &str) -> Answer<Arc<Sandbox>> {
        Ok(self.node.cluster.find_sandbox_of(caller.team()?, id).await?)
    }

    fn view(&self, sandbox: &Sandbox) -> api::Sandbox {
        views::sandbox(&sandbox.info(), &self.info.domain)
    }
}

/// Only a gateway has nodes to choose from.
fn refuse_node_choice(choice: &api::NodeChoice) -> Answer<()> {
    match choice.node.as_deref() {
        None | Some("") => Ok(()),
        Some(_) => Err(api::InvalidRequest::unsupported("the query parameter node").into()),
    }
}
