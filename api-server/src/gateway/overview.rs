//! The cluster as its operator sees it: the list of nodes, their sums, their checks and the gateway's metrics.

use std::sync::Arc;

use aenv_api_types::{
    self as api, Access, CheckNode, CheckOptions, CheckReport, ClusterNode, GetNode, GetNodeLoad, NodeChoice, NodeLoad,
    NodeState, OpenMetrics, Operation, Problem, ProblemArea, Time,
};
use aenv_cluster::directory::{Node, Reachability};
use aenv_cluster::wire::{DeadNode, timestamp};
use futures_util::future::join_all;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::cluster::Cluster;
use super::listings::call_all;
use super::view::name_of;
use crate::control::{Answer, ApiError, Caller};
use crate::telemetry::Meters;

const STATES: [NodeState; 7] = [
    NodeState::Ready,
    NodeState::Starting,
    NodeState::Draining,
    NodeState::Unleased,
    NodeState::Quiet,
    NodeState::Unreachable,
    NodeState::Dead,
];

pub struct Overview {
    pub cluster: Arc<Cluster>,
    pub meters: Meters,
}

fn state(node: &Node) -> NodeState {
    match node.reachability {
        Reachability::Quiet => NodeState::Quiet,
        Reachability::Connected if node.status.is_draining => NodeState::Draining,
        Reachability::Connected if node.status.lacks_lease => NodeState::Unleased,
        Reachability::Connected if node.status.is_ready => NodeState::Ready,
        Reachability::Connected => NodeState::Starting,
        Reachability::Unreachable | Reachability::Dead => NodeState::Unreachable,
    }
}

fn describe_dead(node: &DeadNode) -> ClusterNode {
    ClusterNode {
        name: node.name.clone(),
        id: node.id.clone(),
        address: None,
        state: NodeState::Dead,
        fingerprint: None,
        last_seen: Some(Time(timestamp(node.last_seen_unix_nanos))),
        running: 0,
        paused: 0,
        max_sandboxes: 0,
        spare_mb: 0,
    }
}

/// Adds up the figures. The settings and the other descriptions stay those of the first node.
fn add_node(sum: &mut api::Node, node: api::Node) {
    sum.draining &= node.draining;
    sum.pool.size += node.pool.size;
    sum.pool.sandboxes += node.pool.sandboxes;
    sum.pool.prepared_vms += node.pool.prepared_vms;
    sum.memory.available_mb += node.memory.available_mb;
    sum.memory.promised_mb += node.memory.promised_mb;
    sum.memory.held_sandboxes += node.memory.held_sandboxes;
    sum.memory.reclaims += node.memory.reclaims;
    sum.store.pending_records += node.store.pending_records;
    sum.store.requests += node.store.requests;
    sum.store.fetched_bytes += node.store.fetched_bytes;
    sum.store.uploaded_bytes += node.store.uploaded_bytes;
    sum.cache.limit_bytes += node.cache.limit_bytes;
    sum.cache.used_bytes += node.cache.used_bytes;
    sum.cache.hits += node.cache.hits;
    sum.cache.misses += node.cache.misses;
}

fn add_load(sum: &mut NodeLoad, load: NodeLoad) {
    sum.cpu_count += load.cpu_count;
    sum.memory_mb += load.memory_mb;
    sum.paused += load.paused;
    sum.running.extend(load.running);
}

fn unchecked(name: &str, cause: &str) -> Problem {
    let message = format!("it was not checked: {cause}");
    Problem { area: ProblemArea::Node, node: Some(name.to_owned()), message, affects: Vec::new() }
}

impl Overview {
    pub fn nodes(&self) -> Vec<ClusterNode> {
        let view = self.cluster.read();
        let living = view.directory.nodes().map(|(index, node)| ClusterNode {
            name: name_of(node).to_owned(),
            id: node.status.id.clone(),
            address: view.channels.get(&index).map(|channel| channel.address.clone()),
            state: state(node),
            fingerprint: Some(node.status.fingerprint.clone()),
            last_seen: None,
            running: node.usage.running[0],
            paused: node.usage.paused,
            max_sandboxes: node.status.max_sandboxes,
            spare_mb: node.status.available_mib,
        });
        // A dead node may have come back since the leases were read.
        let dead = view.dead.iter().filter(|dead| view.directory.nodes().all(|(_, node)| node.status.id != dead.id));
        let mut nodes = Vec::from_iter(living.chain(dead.map(describe_dead)));
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes
    }

    /// The gateway's own metrics. Prometheus scrapes each node for that node's.
    pub fn metrics(&self) -> OpenMetrics {
        let (nodes, gauges) = (self.nodes(), Family::<[(&str, String); 1], Gauge>::default());
        for state in STATES {
            let count = nodes.iter().filter(|node| node.state == state).count();
            gauges.get_or_create(&[("state", state.to_string())]).set(count as i64);
        }
        let mut registry = Registry::with_prefix("aenv");
        registry.register("gateway_nodes", "The nodes, as this gateway finds them", gauges);
        OpenMetrics::new(self.meters.with_requests(registry))
    }

    /// Makes a call at the node that the operator has chosen. `operation` itself names no node.
    pub async fn call_chosen<O: Operation>(
        &self,
        caller: &Caller,
        choice: NodeChoice,
        operation: &O,
    ) -> Answer<O::Response> {
        caller.require(Access::Operator)?;
        let missing = || ApiError::bad_request("this is a gateway; name one of its nodes with ?node=, or --node");
        self.cluster.named_node(&choice.node.ok_or_else(missing)?)?.call(caller, operation).await
    }

    pub async fn describe(&self, caller: &Caller, choice: NodeChoice) -> Answer<api::Node> {
        self.chosen_or_sum(caller, choice, &GetNode { query: NodeChoice::default() }, add_node).await
    }

    pub async fn load(&self, caller: &Caller, choice: NodeChoice) -> Answer<NodeLoad> {
        self.chosen_or_sum(caller, choice, &GetNodeLoad { query: NodeChoice::default() }, add_load).await
    }

    /// Without a choice, this sums the answers of all nodes that give one.
    async fn chosen_or_sum<O: Operation>(
        &self,
        caller: &Caller,
        choice: NodeChoice,
        operation: &O,
        add: fn(&mut O::Response, O::Response),
    ) -> Answer<O::Response> {
        if choice.node.is_some() {
            return self.call_chosen(caller, choice, operation).await;
        }
        let mut answers = call_all(&self.cluster.reachable_nodes().await?, caller, operation).await;
        answers.sort_by_key(Result::is_err);
        let mut sum = answers.remove(0)?;
        answers.into_iter().flatten().for_each(|answer| add(&mut sum, answer));
        Ok(sum)
    }

    /// Without a choice, each node checks itself and the store, but only the first reads the store's data. A node that
    /// cannot be checked is a problem too.
    pub async fn check(&self, caller: &Caller, CheckNode { query: choice, body }: CheckNode) -> Answer<CheckReport> {
        let [as_asked, quick] =
            [body, CheckOptions::default()].map(|body| CheckNode { query: NodeChoice::default(), body });
        if choice.node.is_some() {
            return self.call_chosen(caller, choice, &as_asked).await;
        }
        let nodes = self.cluster.reachable_nodes().await?;
        let requests = std::iter::once(&as_asked).chain(std::iter::repeat(&quick));
        let calls = Vec::from_iter(nodes.iter().zip(requests).map(|(node, request)| node.call(caller, request)));
        let (answers, mut sum) = (join_all(calls).await, CheckReport::default());
        for (position, (node, answer)) in nodes.iter().zip(answers).enumerate() {
            let report = match answer {
                Ok(report) => report,
                Err(error) if position == 0 => return Err(error),
                Err(error) => {
                    sum.problems.push(unchecked(&node.name, &error.message));
                    continue;
                }
            };
            if position == 0 {
                (sum.store_records, sum.store_blobs) = (report.store_records, report.store_blobs);
            }
            sum.local_blobs += report.local_blobs;
            for mut problem in report.problems {
                problem.node = (problem.area != ProblemArea::Store).then(|| node.name.clone());
                if !sum.problems.contains(&problem) {
                    sum.problems.push(problem);
                }
            }
        }
        let view = self.cluster.read();
        let unreachable = view.directory.nodes().filter(|(_, node)| !node.is_reachable());
        sum.problems.extend(unreachable.map(|(_, node)| unchecked(name_of(node), "it cannot be reached")));
        Ok(sum)
    }
}
