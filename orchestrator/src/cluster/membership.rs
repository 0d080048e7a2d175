//! What a node does as a member of a cluster: it renews its lease, and stops the guests that it may no longer run.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::spawn_essential;
use aenv_store::Record;
use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::ClusterService;
use super::lease::{Lease, LeaseHolder};
use super::lease_record::{LeaseRecord, lease_key, takeover_key, takeovers};
use crate::model::{Error, Result, SandboxId, SandboxInfo};
use crate::sandbox::{Label, Ownership, Sandbox};
use crate::storage::PublishState;

/// Between two looks at whether the lease is valid.
const POLL: Duration = Duration::from_millis(200);
/// How long one round of fencing waits for a sandbox's actor.
const HOLD_LIMIT: Duration = Duration::from_secs(1);
const CHECKS_AT_ONCE: usize = 16;

impl ClusterService {
    pub fn has_lease(&self) -> bool {
        self.lease().is_some_and(Lease::is_valid)
    }

    /// Returns when other nodes can read in the store what this one has now.
    pub async fn renew_lease(&self) -> Result<()> {
        match self.lease() {
            Some(lease) => lease.renew().await,
            None => Ok(()),
        }
    }

    /// Comes before any adopted guest goes on, and returns the ids of those that other nodes have taken over.
    pub(crate) async fn begin_lease(&self, adopted: Vec<Arc<SandboxInfo>>) -> Result<Vec<SandboxId>> {
        match self.lease() {
            Some(lease) => lease.begin(self, &adopted).await,
            None => Ok(Vec::new()),
        }
    }

    /// If this task ended, guests could run on that other nodes are recovering. So the server exits with it.
    pub(crate) fn keep_lease(self: &Arc<Self>) {
        let (cluster, Some(lease)) = (self.clone(), self.claims.lease.clone()) else { return };
        spawn_essential("the lease", async move {
            tokio::join!(
                lease.keep_renewing(&*cluster),
                cluster.keep_fencing(&lease),
                cluster.keep_inheriting(&lease),
                cluster.keep_catching_up(&lease)
            );
        });
    }

    /// Holds each guest that another node could recover while the lease is not valid. The reclaimer releases those
    /// guests once it is valid again.
    async fn keep_fencing(&self, lease: &Lease) {
        loop {
            tokio::time::sleep(POLL).await;
            if lease.is_valid() {
                continue;
            }
            let mut running = self.sandboxes.shared.index.with(&Label::Paused(false));
            running.retain(|sandbox| !sandbox.is_held() && self.claims.is_fenced(&sandbox.info()));
            let hold = async |sandbox: Arc<Sandbox>| {
                let id = sandbox.info().id.clone();
                tracing::warn!(sandbox_id = id.as_str(), "sandbox {id} is stopped until this node has its lease again");
                tokio::time::timeout(HOLD_LIMIT, sandbox.hold()).await
            };
            join_all(running.into_iter().map(hold)).await;
        }
    }

    /// While this node had no lease, others may have resumed or killed its paused sandboxes, or deleted its snapshots.
    async fn keep_catching_up(&self, lease: &Lease) {
        let mut was_valid = false;
        loop {
            if !std::mem::replace(&mut was_valid, lease.is_valid()) && was_valid {
                let check = |sandbox: Arc<Sandbox>| async move { _ = sandbox.is_still_here().await };
                let paused = self.sandboxes.shared.index.with(&Label::Paused(true));
                stream::iter(paused).for_each_concurrent(CHECKS_AT_ONCE, check).await;
                let _ = self.snapshots.follow_deletions().await;
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

#[async_trait]
impl LeaseHolder for ClusterService {
    fn sandboxes(&self) -> Vec<Arc<SandboxInfo>> {
        self.sandboxes.all()
    }

    fn has_pause(&self, pause: &str) -> bool {
        self.records.publish_state(pause).is_some()
    }

    fn describe(&self, sandboxes: &[Arc<SandboxInfo>], claimed: &HashSet<String>) -> LeaseRecord {
        let volumes = self.volumes.all();
        let owners = self.secrets.owners().into_iter().map(|team| team.to_string());
        let mut record = LeaseRecord {
            is_draining: self.admission.is_draining(),
            homes: owners.chain(volumes.iter().map(|volume| volume.owner.clone())).collect(),
            volumes: volumes.into_iter().map(|volume| volume.id).collect(),
            ..LeaseRecord::default()
        };
        for info in sandboxes {
            let unclaimed = info.pause_record().filter(|pause| !claimed.contains(pause));
            if unclaimed.is_some_and(|pause| self.records.publish_state(&pause) == Some(PublishState::Sent)) {
                record.stored.insert(info.id.clone(), info.team.clone());
                continue;
            }
            if info.has_fallback() {
                record.fallbacks.insert(info.id.clone(), self.fallback_snapshots(info));
            }
            record.sandboxes.push(SandboxInfo::clone(info));
        }
        record
    }

    fn relinquish(&self, id: &SandboxId) {
        if let Ok(sandbox) = self.sandboxes.get(id) {
            sandbox.relinquish();
        }
    }

    async fn check_store(&self) -> Result<()> {
        Ok(self.store().check_conditional_writes().await?)
    }

    async fn write_record(&self, record: &Record) -> Result<()> {
        Ok(self.store().put_record(&lease_key(self.node_id()), record).await?)
    }

    async fn list_takeovers(&self, sandboxes: &[Arc<SandboxInfo>]) -> Result<Vec<SandboxId>> {
        let listing = self.store().list_records(&takeovers(self.node_id())).await?;
        let keys: HashSet<String> = listing.into_iter().map(|listed| listed.key).collect();
        let taken = sandboxes.iter().filter(|info| keys.contains(&takeover_key(self.node_id(), info)));
        Ok(taken.map(|info| info.id.clone()).collect())
    }

    fn silence(&self) -> Error {
        let (location, cause) = (self.store().location().to_owned(), "it does not answer".to_owned());
        aenv_store::Error::Unavailable { location, cause }.into()
    }
}
