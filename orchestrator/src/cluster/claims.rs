//! Paused sandboxes in the store, where any node can take one up.
//!
//! Each pause has a record of its own. Several nodes may hold it as a paused sandbox, but to resume or kill it a node must
//! be the first to create its claim, and find the record still there. The record then goes, unless a cluster keeps it
//! for a recovery, and the claim outlasts it.

use std::sync::Arc;
use std::time::Duration;

use aenv_store::Record;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::catalog::Table;
use crate::concurrency::KeyGuard;
use crate::model::{Error, RecordedState, Result, SANDBOXES, SandboxInfo, Team, claim_key, is_random_id, random_id};
use crate::node::Node;
use crate::sandbox::{Life, Sandbox};
use crate::snapshots::UPLOAD_DELAY;
use crate::storage::{ManifestRef, PublishState, PutOptions, SharedRecord};

const CHECK_LIMIT: Duration = Duration::from_secs(1);
const WITHDRAW_LIMIT: Duration = Duration::from_secs(3);

/// The right to resume a pause.
pub(crate) struct Claim {
    pub key: String,
    pub in_store: bool,
    _unchanging: KeyGuard,
}

/// The record of a claim, a takeover or an heir.
pub(crate) fn naming(node: &str) -> Record {
    Record { blobs: Vec::new(), body: json!(node) }
}

impl Node {
    /// To a team, another's sandbox is one that never was.
    pub async fn find_sandbox_of(self: &Arc<Self>, team: &Team, id: &str) -> Result<Arc<Sandbox>> {
        match self.find_sandbox(id).await {
            Ok(sandbox) if team.sees(&sandbox.info().team) => Ok(sandbox),
            Ok(_) | Err(Error::UnknownSandbox { .. }) => {
                let ended = match self.failures.cause(team, id) {
                    None => Box::pin(self.cause_of_loss(team, id)).await,
                    known => known,
                };
                Err(Error::UnknownSandbox { id: id.to_owned(), ended })
            }
            Err(error) => Err(error),
        }
    }

    /// A sandbox of this node, or one that any node on the store has paused.
    pub async fn find_sandbox(self: &Arc<Self>, id: &str) -> Result<Arc<Sandbox>> {
        let unknown = match self.sandbox(id) {
            Ok(sandbox) if sandbox.is_still_here().await => return Ok(sandbox),
            Err(failed @ Error::UnknownSandbox { ended: Some(_), .. }) if self.lease().is_none() => return Err(failed),
            Err(unknown) => unknown,
            _ => Error::UnknownSandbox { id: id.to_owned(), ended: None },
        };
        if !is_random_id(id) {
            return Err(unknown);
        }
        let (node, id) = (self.clone(), id.to_owned());
        // A task of its own, so that a caller who hangs up cannot leave it half done.
        tokio::spawn(async move { node.take_up(&id).await }).await.unwrap_or(Err(Error::Stopped))?.ok_or(unknown)
    }

    pub(crate) async fn take_up(self: &Arc<Self>, id: &str) -> Result<Option<Arc<Sandbox>>> {
        let folder = format!("{SANDBOXES}/{id}");
        let _one_at_a_time = self.records.hold(&folder).await;
        if let Ok(sandbox) = self.sandbox(id) {
            return Ok(Some(sandbox));
        }
        for listed in self.context.remote.store.list_records(&folder).await? {
            if self.claimant(&listed.key).await?.is_none()
                && let Some(SharedRecord::<SandboxInfo> { value: mut info, manifest_ref: Some(manifest_ref), .. }) =
                    self.records.get(&listed.key, Duration::ZERO).await?
                && let RecordedState::Paused { manifest, .. } = &mut info.state
            {
                (*manifest, info.incarnation) = (manifest_ref.key.clone(), random_id());
                info.position.parent = info.position.parent.filter(|checkpoint| self.lineage.pin(checkpoint).is_some());
                self.catalog.put(Table::Sandboxes, id, &info).await?;
                self.failures.remove(id).await;
                tracing::info!("sandbox {id} was taken up from the store");
                return Ok(Some(Sandbox::run(self, info, Life::Paused(manifest_ref), CancellationToken::new(), false)));
            }
        }
        Ok(None)
    }

    /// Comes before the catalog has the sandbox as paused, so a paused one without a record has gone elsewhere.
    pub(crate) async fn offer(&self, info: &SandboxInfo, manifest_ref: &ManifestRef) -> Result<()> {
        let Some(key) = info.pause_record() else { return Ok(()) };
        let delay =
            if self.records.publish_state(&key) == Some(PublishState::Sent) { Duration::ZERO } else { UPLOAD_DELAY };
        let put = PutOptions {
            manifest_ref: Some(manifest_ref.clone()),
            checkpoint: info.position.parent.clone(),
            delay,
            ..PutOptions::default()
        };
        self.records.put(&key, info, put).await
    }

    /// The record as it is now, unless another node has resumed or killed the sandbox. In doubt, it has not.
    pub(crate) async fn check_offer(&self, key: &str) -> Result<Option<SandboxInfo>> {
        let claimant = tokio::time::timeout(CHECK_LIMIT, self.claimant(key));
        let (claimant, record) = tokio::join!(claimant, self.records.get(key, Duration::ZERO));
        let is_taken = matches!(claimant, Ok(Ok(Some(node))) if node != self.context.remote.node);
        Ok(record?.map(|item| item.value).filter(|_| !is_taken))
    }

    /// `None` if another node has resumed or killed the sandbox. A pause that was never sent needs no store.
    pub(crate) async fn claim(&self, key: String) -> Result<Option<Claim>> {
        let (_unchanging, remote) = (self.records.hold(&key).await, &self.context.remote);
        let Some(stage) = self.records.publish_state(&key) else { return Ok(None) };
        if stage == PublishState::Unsent {
            return Ok(Some(Claim { key, in_store: false, _unchanging }));
        }
        let exchange = async {
            if let Some(lease) = self.lease() {
                lease.renew_to_claim(&key).await?;
            }
            let is_ours =
                self.claim_for(&key, &remote.node).await? || self.claimant(&key).await?.as_ref() == Some(&remote.node);
            Ok(is_ours && (!self.records.was_in_store(&key) || remote.store.record(&key).await?.is_some()))
        };
        let granted = exchange.await.map_err(|cause: Error| Error::Unclaimed(cause.into()))?;
        Ok(granted.then_some(Claim { key, in_store: true, _unchanging }))
    }

    /// Ends a pause, and tells whether that came before any other node took it. If the store does not answer, the
    /// deletion follows later.
    pub(crate) async fn withdraw(&self, key: String, known_taken: bool) -> bool {
        let is_ours = !known_taken
            && !matches!(tokio::time::timeout(WITHDRAW_LIMIT, self.claim(key.clone())).await, Ok(Ok(None)));
        if known_taken && self.lease().is_some() {
            // Whoever has recovered it waits until it is gone here, and must then find any record that was on its way.
            drop(self.records.hold(&key).await);
        }
        let withdrawn = if is_ours { self.records.retract(&key).await } else { self.records.forget(&key).await };
        withdrawn.unwrap_or_else(|error| tracing::warn!("{key} stays in the store: {error}"));
        self.records.settle(&key).await;
        is_ours
    }

    /// After a resume that failed, so that another node may try.
    pub(crate) async fn release(&self, claim: Claim) {
        if claim.in_store
            && let Err(error) = self.context.remote.store.delete_record(&claim_key(&claim.key)).await
        {
            tracing::warn!("only this node can resume {} now: {error}", claim.key);
        }
    }

    /// The records that a crash has left without a sandbox, as those that nobody else has seen are dropped.
    pub(crate) async fn stray_offers(&self) -> Result<Vec<String>> {
        let held = self.needed_pauses();
        let mut strays = Vec::new();
        for key in self.records.local_keys(SANDBOXES).into_iter().filter(|key| !held.contains(key)) {
            if self.records.publish_state(&key) == Some(PublishState::Unsent) {
                self.records.forget(&key).await?
            } else {
                strays.push(key)
            }
        }
        Ok(strays)
    }

    /// One that has been resumed goes. Any other stays in the store for whoever asks for it.
    pub(crate) async fn settle_stray(&self, key: &str) -> Result<()> {
        let _no_taking_up = self.records.hold(key.rsplit_once('/').map_or(key, |(folder, _)| folder)).await;
        match self.claimant(key).await? {
            _ if self.needed_pauses().contains(key) => Ok(()),
            Some(node) if node == self.context.remote.node => self.records.delete(key).await,
            _ => self.records.forget(key).await,
        }
    }

    pub(crate) fn has_offers(&self, id: &str) -> bool {
        self.records.has_any(&format!("{SANDBOXES}/{id}"))
    }

    pub(crate) fn require_volumes(&self, info: &SandboxInfo) -> Result<()> {
        let missing = info.volumes.iter().find(|mount| self.volumes().get(&mount.id).is_none());
        missing.map_or(Ok(()), |mount| Err(Error::VolumeElsewhere(mount.name.clone())))
    }

    /// Tells whether this made the claim.
    pub(crate) async fn claim_for(&self, key: &str, node: &str) -> Result<bool> {
        Ok(self.store().create_record(&claim_key(key), &naming(node)).await?)
    }

    pub(crate) async fn claimant(&self, key: &str) -> Result<Option<String>> {
        let claim = self.context.remote.store.record(&claim_key(key)).await?;
        Ok(claim.map(|claim| claim.body.as_str().unwrap_or_default().to_owned()))
    }
}
