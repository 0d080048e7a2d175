//! Moving a node's sandboxes to others. Each is paused into the store, and a gateway has it taken up.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::wire::Move;
use aenv_orchestrator::{
    Drained, Durability, Evicted, Label, PLACEHOLDER_START, Pause, Resume, Sandbox, SandboxInfo, Search, Team,
};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::Member;
use super::feed::Order;

const AT_ONCE: usize = 16;
/// For the requests under way. A pause cuts those that remain.
const GRACE: Duration = Duration::from_secs(10);
/// Between two searches for room for the sandboxes that found none.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const START_POLL: Duration = Duration::from_millis(50);
const GATEWAYS_ASKED: usize = 2;
const MOVE_LIMIT: Duration = Duration::from_secs(120);

/// Whether it needs volumes or secrets of this node.
pub fn is_bound(info: &SandboxInfo) -> bool {
    let mut headers = info.policy.rules.values().flatten().flatten();
    !info.volumes.is_empty() || headers.any(|(_, template)| template.contains(PLACEHOLDER_START))
}

/// What a drain has done with the sandboxes that ran.
#[derive(Default)]
pub struct Moves {
    /// They run on other nodes now.
    pub moved: Vec<String>,
    /// Why each of these has not moved. They are paused until there is room.
    pub waiting: BTreeMap<String, String>,
}

impl Member {
    pub async fn drain(self: Arc<Self>) -> (Moves, Drained) {
        // A task of its own, so that a caller who hangs up cannot leave one paused on the way.
        tokio::spawn(async move {
            self.node.close();
            self.feed.settle(true).await;
            let mut moves = self.move_all().await;
            let mut drained = self.node.drain(true).await;
            // Another node lists them, and resumes those that wait, when this one has stopped.
            let paused = Vec::from_iter(self.node.sandboxes().into_iter().filter(|info| info.is_paused()));
            let copies = Vec::from_iter(paused.iter().map(|info| Move { id: info.id.clone(), ..Move::default() }));
            stream::iter(copies).map(|copy| self.hand_on(copy)).buffer_unordered(AT_ONCE).count().await;
            for snapshot in self.node.checkpoints(&Team::OPERATOR) {
                if snapshot.durability.is_some_and(|stage| stage != Durability::Store)
                    && let Err(error) = self.node.publish_snapshot(&snapshot).await
                {
                    drained.failed.insert(snapshot.checkpoint.sandbox.clone(), error);
                }
            }
            // If this fails, the next renewal tells the other nodes that nothing would be lost with this one.
            let _ = self.node.renew_lease().await;
            drained.paused.extend(moves.waiting.keys().cloned());
            for info in paused.iter().filter(|info| info.evicted.is_some()) {
                moves.waiting.entry(info.id.clone()).or_insert_with(|| "it has waited since an earlier drain".into());
            }
            (moves, drained)
        })
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// Those that are still starting too.
    async fn move_all(&self) -> Moves {
        let (mut tried, mut moves) = (HashSet::new(), Moves::default());
        while self.node.is_draining() {
            let has_starts = self.node.has_starts();
            let running = self.node.sandboxes().into_iter().filter(|info| !info.is_paused());
            let ids = Vec::from_iter(running.map(|info| info.id.clone()).filter(|id| tried.insert(id.clone())));
            if ids.is_empty() && !has_starts {
                break;
            }
            let outcomes = stream::iter(ids).map(|id| self.move_running(id)).buffer_unordered(AT_ONCE);
            for (id, outcome) in outcomes.collect::<Vec<_>>().await.into_iter().flatten() {
                match outcome {
                    Ok(()) => moves.moved.push(id),
                    Err(cause) => {
                        tracing::warn!(sandbox_id = id, "sandbox {id} has not moved: {cause}");
                        moves.waiting.insert(id, cause);
                    }
                }
            }
            tokio::time::sleep(START_POLL).await;
        }
        moves
    }

    /// `None` if it was not paused by this.
    async fn move_running(&self, id: String) -> Option<(String, Result<(), String>)> {
        let sandbox = self.node.sandbox(&id).ok()?;
        self.visits.begin_move(&id).await;
        self.feed.order(Order::Touch(id.clone()));
        let gateways = self.feed.settle(false).await;
        self.visits.let_end(&id, gateways, GRACE).await;
        let mut pause = Pause::default();
        pause.is_eviction = true;
        let outcome = match sandbox.pause(pause).await.ok().and_then(|()| sandbox.info().evicted.clone()) {
            Some(evicted) => Some(self.resume_elsewhere(&sandbox, evicted).await),
            None => None,
        };
        // It finds that its copy is stale.
        sandbox.is_still_here().await;
        self.visits.end_move(&id);
        self.feed.order(Order::Touch(id.clone()));
        Some((id, outcome?))
    }

    async fn resume_elsewhere(&self, sandbox: &Sandbox, evicted: Evicted) -> Result<(), String> {
        let info = sandbox.info();
        if is_bound(&info) {
            return Err("it needs volumes or secrets that only this node has".to_owned());
        }
        sandbox.share().await.map_err(|error| error.to_string())?;
        let (run_for_seconds, fingerprint) = (Some(evicted.left.as_secs().max(1)), Some(evicted.fingerprint));
        self.hand_on(Move { id: info.id.clone(), run_for_seconds, fingerprint, only_if_evicted: true }).await
    }

    /// Runs for ever. The sandboxes that a drain has left paused go on, here or elsewhere, when there is room.
    pub(super) async fn keep_resuming(self: Arc<Self>) {
        for round in 0_usize.. {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let mut search = Search::by(&Team::OPERATOR);
            search.labels.push(Label::Evicted);
            let mut waiting = self.node.search(search, |info| !self.visits.is_moving(&info.id));
            // Where one finds no room, those like it are not tried. They take turns, in case the fault is its own.
            let first = round.checked_rem(waiting.len()).unwrap_or(0);
            waiting.rotate_left(first);
            let mut refused = HashSet::new();
            for info in waiting {
                let kind =
                    (info.evicted.clone().map(|evicted| evicted.fingerprint), info.team.clone(), is_bound(&info));
                if !refused.contains(&kind) && !self.resume_anywhere(&info.id).await {
                    refused.insert(kind);
                }
            }
        }
    }

    /// Tells whether it waits no longer.
    async fn resume_anywhere(&self, id: &str) -> bool {
        let Ok(sandbox) = self.node.find_sandbox(id).await else { return true };
        let Some(evicted) = sandbox.info().evicted.clone() else { return true };
        let fits = evicted.fingerprint == self.node.capacity().fingerprint && self.has_its_team(&sandbox.info());
        if fits && !self.node.is_draining() {
            let _start = self.starts.clone();
            if sandbox.resume(Resume::new(evicted.left.max(Duration::from_secs(1)))).await.is_ok() {
                return true;
            }
        }
        self.resume_elsewhere(&sandbox, evicted).await.is_ok()
    }

    /// Whether the volumes and secrets that it needs, if any, are here.
    fn has_its_team(&self, info: &SandboxInfo) -> bool {
        !is_bound(info)
            || self.node.secrets().owners().contains(&info.team)
            || !self.node.volumes().list(info.team.as_str()).is_empty()
    }

    /// The error is why no other node takes it.
    async fn hand_on(&self, wanted: Move) -> Result<(), String> {
        for _ in 0..GATEWAYS_ASKED {
            let (asker, outcome) = oneshot::channel();
            self.feed.order(Order::Move(wanted.clone(), asker));
            if let Ok(Ok(failure)) = tokio::time::timeout(MOVE_LIMIT, outcome).await {
                return failure.map_or(Ok(()), Err);
            }
        }
        Err("no gateway answers this node".to_owned())
    }
}
