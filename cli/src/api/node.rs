//! The calls about a node as a whole, and about its store.

use aenv_api_types::{
    CheckNode, CheckOptions, CheckReport, ClusterNode, CollectGarbage, CollectOptions, Collected, DrainNode,
    DrainOptions, DrainUntil, Drained, GetAuthority, GetNode, GetNodeMetrics, ListNodes, Node, NodeChoice, ReopenNode,
};

use super::{ANSWER_LIMIT, Api, send, short_body};
use crate::error::{Error, Result};

impl Api {
    /// Returns a client whose calls about a node go to this one of a gateway's nodes.
    pub fn at_node(&self, node: Option<String>) -> Self {
        Self { node, ..self.clone() }
    }

    fn chosen_node(&self) -> NodeChoice {
        NodeChoice { node: self.node.clone() }
    }

    pub async fn node(&self) -> Result<Node> {
        self.call(GetNode { query: self.chosen_node() }).await
    }

    /// Returns the metrics in Prometheus's text format, or `None` if this key may not read them.
    pub async fn node_metrics(&self) -> Result<Option<String>> {
        match self.call(GetNodeMetrics {}).await {
            Err(Error::Refused { status: 403, .. }) => Ok(None),
            answer => Ok(Some(answer?.text())),
        }
    }

    pub async fn nodes(&self) -> Result<Vec<ClusterNode>> {
        self.call(ListNodes {}).await
    }

    /// Returns the CA that the node made for itself, as PEM, or `None` if the node was given a certificate.
    pub async fn authority(&self) -> Result<Option<String>> {
        match send(self.request(&GetAuthority {})?.timeout(ANSWER_LIMIT)).await {
            Err(Error::Refused { status: 404, .. }) => Ok(None),
            answer => Ok(Some(String::from_utf8_lossy(&short_body(answer?).await?).into_owned())),
        }
    }

    pub async fn drain(&self, until: DrainUntil) -> Result<Drained> {
        let body = DrainOptions { wait_for: Some(until) };
        self.call_without_limit(DrainNode { query: self.chosen_node(), body }).await
    }

    pub async fn reopen(&self) -> Result<()> {
        self.call(ReopenNode { query: self.chosen_node() }).await
    }

    pub async fn fsck(&self, read_store: bool) -> Result<CheckReport> {
        let body = CheckOptions { read_store: Some(read_store) };
        self.call_without_limit(CheckNode { query: self.chosen_node(), body }).await
    }

    pub async fn collect_garbage(&self, body: CollectOptions) -> Result<Collected> {
        self.call_without_limit(CollectGarbage { body }).await
    }
}
