//! Which node may resume a paused sandbox.
//!
//! Each pause has a record of its own in the store. Several nodes may hold it as a paused sandbox, but to resume or kill
//! it a node must be the first to create its claim, and then find the record still there. The record then goes, unless a
//! cluster keeps it for a recovery, and the claim outlasts it.

use std::sync::Arc;
use std::time::Duration;

use aenv_store::Record;
use async_trait::async_trait;
use serde_json::json;

use super::lease::Lease;
use crate::model::{
    ClusterError, Error, EventKind, LastPause, NodeId, Result, SANDBOXES, SandboxInfo, claim_key, random_id,
};
use crate::sandbox::{Claim, Ownership};
use crate::storage::{ManifestRef, PublishState, PutOptions, RemoteStorage, SharedRecords, UPLOAD_DELAY};

const CHECK_LIMIT: Duration = Duration::from_secs(1);
/// How long the end of a sandbox waits for the store, at each of its two steps.
const END_LIMIT: Duration = Duration::from_secs(3);

pub struct Claims {
    pub records: Arc<SharedRecords>,
    pub remote: Arc<RemoteStorage>,
    /// Only a node in a cluster has a lease.
    pub lease: Option<Arc<Lease>>,
}

/// The record of a claim, a takeover or an inheritance, which holds only the id of the node that made it.
pub(super) fn naming(node: &NodeId) -> Record {
    Record { blobs: Vec::new(), body: json!(node) }
}

impl Claims {
    /// Claims a pause in the name of any node. Returns whether there was no claim yet.
    pub(super) async fn claim_for(&self, pause: &str, node: &NodeId) -> Result<bool> {
        Ok(self.remote.store.create_record(&claim_key(pause), &naming(node)).await?)
    }

    /// The id of the node that has claimed the pause.
    pub(super) async fn claimant(&self, pause: &str) -> Result<Option<NodeId>> {
        let claim = self.remote.store.record(&claim_key(pause)).await?;
        Ok(claim.map(|claim| NodeId::new(claim.body.as_str().unwrap_or_default())))
    }
}

#[async_trait]
impl Ownership for Claims {
    fn is_in_cluster(&self) -> bool {
        self.lease.is_some()
    }

    fn is_fenced(&self, sandbox: &SandboxInfo) -> bool {
        let has_pauses = || self.records.has_any(&format!("{SANDBOXES}/{}", sandbox.id));
        self.lease.as_ref().is_some_and(|lease| !lease.is_valid())
            && (sandbox.has_fallback() || sandbox.wants_recovery() && has_pauses())
    }

    /// The id names the node that made the pause, which tells the collector when the pause's claim may go.
    fn new_pause_id(&self) -> String {
        format!("{}-{}", random_id(), self.remote.node)
    }

    async fn share_pause(&self, sandbox: &SandboxInfo, manifest: &ManifestRef) -> Result<()> {
        let Some(key) = sandbox.pause_record() else { return Ok(()) };
        let is_update = self.records.publish_state(&key) == Some(PublishState::Sent);
        let options = PutOptions {
            manifest_ref: Some(manifest.clone()),
            checkpoint: sandbox.position.parent.clone(),
            delay: if is_update { Duration::ZERO } else { UPLOAD_DELAY },
            ..PutOptions::default()
        };
        self.records.put(&key, sandbox, options).await
    }

    async fn publish_pause(&self, pause: &str) -> Result<()> {
        self.records.publish(pause).await
    }

    async fn settle_pause(&self, pause: &str) {
        self.records.settle(pause).await;
    }

    async fn forget_pause(&self, pause: &str) -> Result<()> {
        self.records.forget(pause).await
    }

    async fn retract_pause(&self, pause: &str) -> Result<()> {
        self.records.retract(pause).await
    }

    async fn delete_last_pause(&self, pause: &LastPause) {
        if let Err(error) = self.records.delete(&pause.key).await {
            tracing::warn!("{} stays in the store for now: {error}", pause.key);
        }
    }

    fn may_be_known_elsewhere(&self, pause: &str) -> bool {
        self.records.publish_state(pause) != Some(PublishState::Unsent)
    }

    /// If the store does not say in time who has the claim, this node goes on as if nobody had it.
    async fn reread_pause(&self, pause: &str) -> Result<Option<SandboxInfo>> {
        let claimant = tokio::time::timeout(CHECK_LIMIT, self.claimant(pause));
        let (claimant, record) = tokio::join!(claimant, self.records.get(pause, Duration::ZERO));
        let is_taken = matches!(claimant, Ok(Ok(Some(node))) if node != self.remote.node);
        Ok(record?.map(|record| record.value).filter(|_| !is_taken))
    }

    /// A pause that was never sent needs no answer from the store.
    async fn claim(&self, pause: String) -> Result<Option<Claim>> {
        let (_lock, own_id) = (self.records.lock(&pause).await, &self.remote.node);
        match self.records.publish_state(&pause) {
            None => return Ok(None),
            Some(PublishState::Unsent) => return Ok(Some(Claim { pause, is_in_store: false, _lock })),
            Some(PublishState::Sending | PublishState::Sent) => {}
        }
        let exchange = async {
            if let Some(lease) = &self.lease {
                lease.renew_to_claim(&pause).await?;
            }
            let is_ours =
                self.claim_for(&pause, own_id).await? || self.claimant(&pause).await?.as_ref() == Some(own_id);
            Ok(is_ours && (!self.records.was_in_store(&pause) || self.remote.store.record(&pause).await?.is_some()))
        };
        let is_granted = exchange.await.map_err(|cause: Error| ClusterError::Unclaimed(cause.into()))?;
        Ok(is_granted.then_some(Claim { pause, is_in_store: true, _lock }))
    }

    async fn release_claim(&self, claim: Claim) {
        if claim.is_in_store
            && let Err(error) = self.remote.store.delete_record(&claim_key(&claim.pause)).await
        {
            tracing::warn!("only this node can resume {} now: {error}", claim.pause);
        }
    }

    /// If the store does not answer, the deletion follows later.
    async fn withdraw(&self, pause: String, is_known_taken: bool) -> bool {
        let is_ours = !is_known_taken
            && !matches!(tokio::time::timeout(END_LIMIT, self.claim(pause.clone())).await, Ok(Ok(None)));
        if is_known_taken && self.lease.is_some() {
            // The node that has recovered the sandbox waits until it is gone here, and must then find any record that
            // was on its way.
            drop(self.records.lock(&pause).await);
        }
        let withdrawn = if is_ours { self.records.retract(&pause).await } else { self.records.forget(&pause).await };
        withdrawn.unwrap_or_else(|error| tracing::warn!("{pause} stays in the store: {error}"));
        self.records.settle(&pause).await;
        is_ours
    }

    async fn note_rollback(&self, sandbox: &SandboxInfo) -> Result<()> {
        let Some(lease) = self.lease.as_ref().filter(|_| sandbox.wants_recovery()) else { return Ok(()) };
        let done = "the sandbox is rolled back".to_owned();
        lease.renew().await.map_err(|cause| Error::NotInStore { done, cause: cause.into() })
    }

    async fn note_end(&self, sandbox: &SandboxInfo, ending: EventKind) {
        match (ending, &sandbox.last_pause) {
            // A failed sandbox may still be recovered.
            (EventKind::Failed, _) | (EventKind::Moved, None) => return,
            // The node that has the sandbox now deletes that pause in its own time.
            (EventKind::Moved, Some(pause)) => return drop(self.records.forget(&pause.key).await),
            (_, Some(pause)) => self.delete_last_pause(pause).await,
            (_, None) => {}
        }
        if let Some(lease) = self.lease.as_ref().filter(|lease| lease.is_valid() && lease.may_name(&sandbox.id)) {
            let _ = tokio::time::timeout(END_LIMIT, lease.renew()).await;
        }
    }
}
