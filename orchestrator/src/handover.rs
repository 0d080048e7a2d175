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
use crate::error::{Error, Result};
use crate::flights::Held;
use crate::machine::{is_random_id, random_id};
use crate::node::Node;
use crate::sandbox::{Life, Sandbox, SandboxInfo, State};
use crate::shelf::{Item, Put, Stage};
use crate::snapshots::UPLOAD_DELAY;
use crate::storage::Kept;
use crate::team::Team;

pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const CLAIMS: &str = "claims";
const CHECK_LIMIT: Duration = Duration::from_secs(1);
const WITHDRAW_LIMIT: Duration = Duration::from_secs(3);

pub(crate) fn claim_key(record: &str) -> String {
    record.replacen(SANDBOXES, CLAIMS, 1)
}

impl SandboxInfo {
    /// The key of its record, if it is paused.
    pub(crate) fn offer(&self) -> Option<String> {
        if let State::Paused { pause, .. } = &self.state {
            Some(format!("{SANDBOXES}/{}/{pause}", self.id))
        } else {
            None
        }
    }
}

/// The right to resume a pause.
pub(crate) struct Claim {
    pub key: String,
    pub in_store: bool,
    _unchanging: Held,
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
        let _one_at_a_time = self.shelf.hold(&folder).await;
        if let Ok(sandbox) = self.sandbox(id) {
            return Ok(Some(sandbox));
        }
        for listed in self.site.remote.store.list_records(&folder).await? {
            if self.claimant(&listed.key).await?.is_none()
                && let Some(Item::<SandboxInfo> { value: mut info, kept: Some(kept), .. }) =
                    self.shelf.get(&listed.key, Duration::ZERO).await?
                && let State::Paused { manifest, .. } = &mut info.state
            {
                (*manifest, info.stay) = (kept.key.clone(), random_id());
                info.place.parent = info.place.parent.filter(|step| self.lineage.pin(step).is_some());
                self.catalog.put(Table::Sandboxes, id, &info).await?;
                self.failures.remove(id).await;
                tracing::info!("sandbox {id} was taken up from the store");
                return Ok(Some(Sandbox::run(self, info, Life::Paused(kept), CancellationToken::new(), false)));
            }
        }
        Ok(None)
    }

    /// Comes before the catalog has the sandbox as paused, so a paused one without a record has gone elsewhere.
    pub(crate) async fn offer(&self, info: &SandboxInfo, kept: &Arc<Kept>) -> Result<()> {
        let Some(key) = info.offer() else { return Ok(()) };
        let delay = if self.shelf.stage(&key) == Some(Stage::Sent) { Duration::ZERO } else { UPLOAD_DELAY };
        let put = Put { kept: Some(kept.clone()), step: info.place.parent.clone(), delay, ..Put::default() };
        self.shelf.put(&key, info, put).await
    }

    /// The record as it is now, unless another node has resumed or killed the sandbox. In doubt, it has not.
    pub(crate) async fn check_offer(&self, key: &str) -> Result<Option<SandboxInfo>> {
        let claimant = tokio::time::timeout(CHECK_LIMIT, self.claimant(key));
        let (claimant, record) = tokio::join!(claimant, self.shelf.get(key, Duration::ZERO));
        let is_taken = matches!(claimant, Ok(Ok(Some(node))) if node != self.site.remote.node);
        Ok(record?.map(|item| item.value).filter(|_| !is_taken))
    }

    /// `None` if another node has resumed or killed the sandbox. A pause that was never sent needs no store.
    pub(crate) async fn claim(&self, key: String) -> Result<Option<Claim>> {
        let (_unchanging, remote) = (self.shelf.hold(&key).await, &self.site.remote);
        let Some(stage) = self.shelf.stage(&key) else { return Ok(None) };
        if stage == Stage::Unsent {
            return Ok(Some(Claim { key, in_store: false, _unchanging }));
        }
        let exchange = async {
            if let Some(lease) = self.lease() {
                lease.renew_to_claim(&key).await?;
            }
            let is_ours =
                self.claim_for(&key, &remote.node).await? || self.claimant(&key).await?.as_ref() == Some(&remote.node);
            Ok(is_ours && (!self.shelf.was_in_store(&key) || remote.store.record(&key).await?.is_some()))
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
            drop(self.shelf.hold(&key).await);
        }
        let withdrawn = if is_ours { self.shelf.retract(&key).await } else { self.shelf.forget(&key).await };
        withdrawn.unwrap_or_else(|error| tracing::warn!("{key} stays in the store: {error}"));
        self.shelf.settle(&key).await;
        is_ours
    }

    /// After a resume that failed, so that another node may try.
    pub(crate) async fn release(&self, claim: Claim) {
        if claim.in_store
            && let Err(error) = self.site.remote.store.delete_record(&claim_key(&claim.key)).await
        {
            tracing::warn!("only this node can resume {} now: {error}", claim.key);
        }
    }

    /// The records that a crash has left without a sandbox, as those that nobody else has seen are dropped.
    pub(crate) async fn stray_offers(&self) -> Result<Vec<String>> {
        let held = self.needed_pauses();
        let mut strays = Vec::new();
        for key in self.shelf.local_keys(SANDBOXES).into_iter().filter(|key| !held.contains(key)) {
            if self.shelf.stage(&key) == Some(Stage::Unsent) {
                self.shelf.forget(&key).await?
            } else {
                strays.push(key)
            }
        }
        Ok(strays)
    }

    /// One that has been resumed goes. Any other stays in the store for whoever asks for it.
    pub(crate) async fn settle_stray(&self, key: &str) -> Result<()> {
        let _no_taking_up = self.shelf.hold(key.rsplit_once('/').map_or(key, |(folder, _)| folder)).await;
        match self.claimant(key).await? {
            _ if self.needed_pauses().contains(key) => Ok(()),
            Some(node) if node == self.site.remote.node => self.shelf.delete(key).await,
            _ => self.shelf.forget(key).await,
        }
    }

    pub(crate) fn has_offers(&self, id: &str) -> bool {
        self.shelf.has_any(&format!("{SANDBOXES}/{id}"))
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
        let claim = self.site.remote.store.record(&claim_key(key)).await?;
        Ok(claim.map(|claim| claim.body.as_str().unwrap_or_default().to_owned()))
    }
}
