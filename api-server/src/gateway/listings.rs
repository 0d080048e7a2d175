//! Listings of sandboxes, snapshots and templates, from those of many nodes.

use std::collections::HashSet;
use std::sync::Arc;

use aenv_api_types::{
    FailedSandbox, GetNewestMetrics, GetSandbox, ListFailedSandboxes, ListSandboxes, ListSandboxesV1, ListedSandbox,
    NewestMetrics, Operation, Order, Page, SandboxDetail,
};
use aenv_cluster::directory::{Node, NodeIndex, Usage};
use aenv_cluster::wire::SandboxSummary;
use aenv_orchestrator::Team;
use futures_util::future::{join_all, try_join_all};

use super::client::NodeClient;
use super::cluster::Cluster;
use super::names::Names;
use super::pages::{NodePage, merge};
use super::view::{ClusterView, name_of, owner_of};
use crate::control::paging::PageRequest;
use crate::control::{Answer, Caller};

#[derive(Clone)]
pub struct Listings {
    pub cluster: Arc<Cluster>,
    pub names: Names,
}

/// Makes the same call at all these nodes at once.
pub async fn call_all<O: Operation>(nodes: &[NodeClient], caller: &Caller, operation: &O) -> Vec<Answer<O::Response>> {
    join_all(nodes.iter().map(|node| node.call(caller, operation))).await
}

async fn pages_of<T, O>(nodes: &[NodeClient], caller: &Caller, operation: &O) -> Answer<Vec<NodePage<T>>>
where
    O: Operation<Response: Into<NodePage<T>>>,
{
    call_all(nodes, caller, operation).await.into_iter().map(|response| response.map(Into::into)).collect()
}

impl Listings {
    /// The nodes that have sandboxes of the team. It fails rather than leave out one that cannot be reached.
    pub async fn nodes_with_sandboxes(&self, team: &Team) -> Answer<Vec<NodeClient>> {
        let usage = |node: &Node| if team.is_operator() { node.usage } else { node.usage_of(team.as_str()) };
        let lookup = |view: &ClusterView| {
            let is_visible = |sandbox: &SandboxSummary| team.sees(&owner_of(sandbox));
            // Other nodes have copies of the paused sandboxes of a node that was drained.
            let is_needed = |(index, node): &(NodeIndex, &Node)| match node.is_reachable() {
                true => usage(node) != Usage::default(),
                false => view.directory.is_needed_for(*index, is_visible),
            };
            view.directory.nodes().filter(is_needed).map(|(index, _)| view.client(index)).collect::<Answer<Vec<_>>>()
        };
        let nodes = self.cluster.wait_for(lookup).await?;
        // Even then, one node must check the request.
        Ok(if nodes.is_empty() { vec![self.cluster.any_node().await?] } else { nodes })
    }

    pub async fn sandbox(&self, caller: &Caller, request: &GetSandbox) -> Answer<SandboxDetail> {
        let mut detail = self.cluster.call_sandbox(caller, &request.id, request).await?;
        self.name_node(caller.team()?, &mut detail.listed);
        Ok(detail)
    }

    pub async fn sandboxes(&self, caller: &Caller, mut request: ListSandboxes) -> Answer<Page<ListedSandbox>> {
        let limit = PageRequest::new(request.query.limit, &request.query.next_token)?.limit;
        self.resolve_snapshot_name(caller, &mut request.query.template).await;
        self.merge_sandboxes(caller, &request, request.query.order, limit).await
    }

    pub async fn sandboxes_v1(&self, caller: &Caller, mut request: ListSandboxesV1) -> Answer<Vec<ListedSandbox>> {
        self.resolve_snapshot_name(caller, &mut request.query.template).await;
        Ok(self.merge_sandboxes(caller, &request, request.query.order, usize::MAX).await?.items)
    }

    /// Replaces a snapshot's name with its id, because only the node that took the snapshot knows it by its name.
    async fn resolve_snapshot_name(&self, caller: &Caller, template: &mut Option<String>) {
        if let Some(name) = template
            && let Ok(snapshot) = self.names.find_snapshot(caller, name).await
        {
            *name = snapshot.snapshot_id;
        }
    }

    async fn merge_sandboxes<O: Operation<Response: Into<NodePage<ListedSandbox>>>>(
        &self,
        caller: &Caller,
        operation: &O,
        order: Option<Order>,
        limit: usize,
    ) -> Answer<Page<ListedSandbox>> {
        let (team, mut handovers) = (caller.team()?, self.cluster.handovers.subscribe());
        let mut moving: HashSet<String> = {
            let view = self.cluster.read();
            let draining = view.directory.nodes().filter(|(_, node)| node.status.is_draining);
            let moving = draining.flat_map(|(_, node)| node.sandboxes()).filter(|sandbox| sandbox.is_moving);
            moving.map(|sandbox| sandbox.id.clone()).collect()
        };
        let nodes = self.nodes_with_sandboxes(team).await?;
        let mut pages: Vec<NodePage<ListedSandbox>> = pages_of(&nodes, caller, operation).await?;
        for (node, page) in nodes.iter().zip(&mut pages) {
            // Several nodes may have a copy of a paused sandbox.
            page.retain(|id| self.cluster.read().location(id).is_none_or(|index| index == node.index));
        }

        // A sandbox that has changed nodes meanwhile may be on no page, or be shown as paused, so it is asked for again.
        moving.extend(std::iter::from_fn(|| handovers.try_recv().ok()));
        pages.iter_mut().for_each(|page| page.retain(|id| !moving.contains(id)));
        let again = Vec::from_iter(moving.iter().map(|id| self.list_one(caller, id, operation)));
        pages.extend(try_join_all(again).await?.into_iter().flatten().map(Into::into));
        let mut page = merge(pages, order == Some(Order::Asc), limit);
        page.items.iter_mut().for_each(|sandbox| self.name_node(team, sandbox));
        Ok(page)
    }

    /// Lists one sandbox, at the node where it ends up. A node narrows a listing to the sandbox that the request is for.
    async fn list_one<O: Operation>(&self, caller: &Caller, id: &str, operation: &O) -> Answer<Option<O::Response>> {
        let team = caller.team()?;
        let is_visible =
            || self.cluster.read().directory.find(id).is_some_and(|(_, found)| team.sees(&owner_of(found)));
        while is_visible()
            && let (node, Some(_)) = self.cluster.locate(id).await?
        {
            let response = node.call(caller, operation).await?;
            if self.cluster.read().location(id) == Some(node.index) {
                return Ok(Some(response));
            }
        }
        Ok(None)
    }

    /// Tells the operator where a sandbox is.
    fn name_node(&self, team: &Team, sandbox: &mut ListedSandbox) {
        let view = self.cluster.read();
        let location = view.location(&sandbox.identity.sandbox_id).filter(|_| team.is_operator());
        sandbox.node = location.map(|index| name_of(view.directory.node(index)).to_owned());
    }

    pub async fn failed(&self, caller: &Caller, request: &ListFailedSandboxes) -> Answer<Page<FailedSandbox>> {
        let limit = PageRequest::new(request.query.limit, &request.query.next_token)?.limit;
        let mut pages: Vec<NodePage<FailedSandbox>> =
            pages_of(&self.cluster.reachable_nodes().await?, caller, request).await?;
        // A sandbox that has been recovered since is left out.
        pages.iter_mut().for_each(|page| page.retain(|id| self.cluster.read().location(id).is_none()));
        Ok(merge(pages, false, limit))
    }

    /// Lists snapshots or templates, newest first. Each node lists those in the store, and its own that are not there yet.
    pub async fn stored<T, O>(&self, caller: &Caller, operation: &O, limit: usize) -> Answer<Page<T>>
    where
        O: Operation<Response: Into<NodePage<T>>>,
    {
        let nodes = self.cluster.reachable_nodes().await?;
        Ok(merge(pages_of(&nodes, caller, operation).await?, false, limit))
    }

    pub async fn newest_metrics(&self, caller: &Caller, request: &GetNewestMetrics) -> Answer<NewestMetrics> {
        let (nodes, mut all) = (self.nodes_with_sandboxes(caller.team()?).await?, NewestMetrics::default());
        for metrics in call_all(&nodes, caller, request).await {
            all.sandboxes.extend(metrics?.sandboxes);
        }
        Ok(all)
    }
}
