//! Taking over a sandbox whose node has died, or that has failed on this one.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::roll::takeover_key;
use crate::catalog::Table;
use crate::error::{Error, Result};
use crate::handover::{SANDBOXES, claim_key, naming};
use crate::machine::random_id;
use crate::node::Node;
use crate::sandbox::{Life, Sandbox, SandboxInfo, State};
use crate::shelf::Item;
use crate::storage::Kept;
use crate::team::Team;

const POLL: Duration = Duration::from_secs(1);

/// The state that it has gone back to.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recovered {
    /// `None` for its last pause.
    pub snapshot: Option<String>,
    pub taken_at: Timestamp,
}

impl Node {
    /// Makes it a paused sandbox of this node, under its id and with its tokens. Of all callers, one succeeds.
    pub async fn recover(self: &Arc<Self>, team: &Team, id: &str) -> Result<Recovered> {
        let (node, team, id) = (self.clone(), team.clone(), id.to_owned());
        // A task of its own, so that a caller who hangs up cannot leave it half done.
        tokio::spawn(async move { node.take_over(&team, &id).await }).await.unwrap_or(Err(Error::Stopped))
    }

    async fn take_over(self: &Arc<Self>, team: &Team, id: &str) -> Result<Recovered> {
        // Half way through, the sandbox is neither lost nor here.
        let _one_at_a_time = self.shelf.hold(&format!("recoveries/{id}")).await;
        self.forget_survey().await;
        let lost = self.survey().await?.and_then(|survey| survey.lost.get(id).cloned());
        let lost = lost.map(|(dead, info)| (dead.id.clone(), Some(dead.last_seen), info));
        let lost = lost.or_else(|| Some((self.id().to_owned(), None, self.failures.remains(id)?)));
        let Some((dead, last_seen, mut info)) = lost.filter(|(.., info)| team.sees(&info.team)) else {
            return self.find_sandbox_of(team, id).await.and(Err(Error::NotLost(id.to_owned())));
        };
        self.require_volumes(&info)?;
        let (offers, kept, recovered) = self.last_state(&dead, &info).await?;
        // The dead node's last write may yet arrive, and offer its pause to all.
        if let Some(offer) = info.offer() {
            self.claim_for(&offer, &dead).await?;
            if self.claimant(&offer).await?.as_ref() != Some(&dead) {
                return Err(Error::NotLost(info.id));
            }
        }
        if !self.store().create_record(&takeover_key(&dead, &info), &naming(self.id())).await? {
            return Err(Error::NotLost(info.id));
        }
        // There is no way back now.
        while let Some(last_seen) = last_seen {
            match self.has_let_go(&dead, last_seen, id).await {
                Ok(Letting::Go) => break,
                Ok(Letting::HandedOn) => {
                    let _ = self.find_sandbox(id).await;
                    return Err(Error::NotLost(info.id));
                }
                Ok(Letting::NotYet) | Err(_) => tokio::time::sleep(POLL).await,
            }
        }

        let memory = kept.manifest().memory.is_some();
        info.state = State::Paused { manifest: kept.key.clone(), memory, pause: random_id() };
        (info.ends_at, info.stay, info.place.parent) = (Timestamp::now(), random_id(), None);
        self.offer(&info, &kept).await?;
        self.catalog.put(Table::Sandboxes, id, &info).await?;
        self.failures.remove(id).await;
        Sandbox::run(self, info, Life::Paused(kept), CancellationToken::new(), false);
        for offer in offers {
            self.shelf.delete(&offer).await?;
        }
        tracing::info!(sandbox_id = id, "sandbox {id} was recovered from node {dead}");
        self.forget_survey().await;
        Ok(recovered)
    }

    /// The newest of its snapshots, and of the pauses that the dead node had claimed. With the keys of those pauses.
    async fn last_state(&self, dead: &str, info: &SandboxInfo) -> Result<(Vec<String>, Arc<Kept>, Recovered)> {
        let (mut offers, mut states) = (Vec::new(), Vec::new());
        for listed in self.store().list_records(&format!("{SANDBOXES}/{}", info.id)).await? {
            if self.claimant(&listed.key).await?.as_deref() == Some(dead)
                && let Some(Item::<SandboxInfo> { value, kept: Some(kept), .. }) =
                    self.shelf.get(&listed.key, Duration::ZERO).await?
            {
                states.push((kept, Recovered { snapshot: None, taken_at: value.ends_at }));
                offers.push(listed.key);
            }
        }
        let snapshots = if info.has_snapshot { self.snapshots(&info.team).await? } else { Vec::new() };
        let own = snapshots.into_iter().map(|snapshot| snapshot.step).filter(|step| step.sandbox == info.id);
        if let Some(step) = own.max_by_key(|step| step.created_at) {
            let (id, origin) = self.snapshot_origin(&info.team, &step.id).await?;
            states.push((origin.kept, Recovered { snapshot: Some(id), taken_at: step.created_at }));
        }
        let newest = states.into_iter().max_by_key(|(_, recovered)| recovered.taken_at);
        newest.map(|(kept, recovered)| (offers, kept, recovered)).ok_or_else(|| Error::Unrecoverable(info.id.clone()))
    }

    async fn has_let_go(&self, node: &str, last_seen: Timestamp, sandbox: &str) -> Result<Letting> {
        let age = self.ages().await?.into_iter().find(|(id, ..)| id == node).map_or(Duration::MAX, |(.., age)| age);
        let Some(roll) = self.roll_of(node).await? else { return Ok(Letting::Go) };
        if age.as_secs() <= roll.lease_seconds && roll.sandboxes.iter().any(|info| info.id == sandbox) {
            return Ok(Letting::NotYet);
        }
        // A claim comes before its pause is deleted, and so is listed after it.
        let (folder, away) =
            (format!("{SANDBOXES}/{sandbox}"), last_seen + Duration::from_secs(roll.lease_seconds / 2));
        for listed in
            [self.store().list_records(&folder).await?, self.store().list_records(&claim_key(&folder)).await?].concat()
        {
            if listed.modified > away && self.claimant(&listed.key).await?.as_deref() != Some(node) {
                return Ok(Letting::HandedOn);
            }
        }
        Ok(Letting::Go)
    }
}

enum Letting {
    NotYet,
    /// Its lease is still over, or it has come back and has ended the sandbox.
    Go,
    /// It has come back just in time to pause the sandbox into the store.
    HandedOn,
}
