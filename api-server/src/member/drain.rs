//! Moving a node's sandboxes to others. Each is paused into the store, and a gateway has another node adopt it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::Drained;
use aenv_cluster::wire::MoveRequest;
use aenv_orchestrator::{
    Durability, Evicted, Label, PLACEHOLDER_START, Pause, Resume, Sandbox, SandboxInfo, Search, Team,
};
use aenv_service::tasks::run_to_completion;
use futures_util::{StreamExt, stream};

use super::Member;
use crate::local::Evacuate;

const MOVED_AT_ONCE: usize = 16;
/// How long a move waits for the requests in flight. The pause cuts those that remain.
const GRACE: Duration = Duration::from_secs(10);
/// The time between two searches for room for the sandboxes that found none.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const START_POLL: Duration = Duration::from_millis(50);
const GATEWAYS_ASKED: usize = 2;
const MOVE_LIMIT: Duration = Duration::from_secs(120);

/// Whether the sandbox needs volumes or secrets, which are only on its team's home node.
pub fn needs_home_node(info: &SandboxInfo) -> bool {
    let mut headers = info.policy.rules.values().flatten().flatten();
    !info.volumes.is_empty() || headers.any(|(_, template)| template.contains(PLACEHOLDER_START))
}

/// What a drain has done with the sandboxes that ran.
#[derive(Default)]
struct Moves {
    /// The sandboxes that run on other nodes now.
    moved: Vec<String>,
    /// Why each of these has not moved. They are paused until there is room.
    waiting: BTreeMap<String, String>,
}

#[async_trait::async_trait]
impl Evacuate for Member {
    async fn drain(self: Arc<Self>) -> Drained {
        // A caller who hangs up must not leave a sandbox paused half way through its move.
        run_to_completion(async move {
            self.node.admission.close();
            self.publisher.sync_with_keys().await;
            let mut moves = self.move_all().await;
            let mut drained = self.node.sandboxes.drain(true).await;
            // Another node lists them, and resumes those that wait, when this one has stopped.
            let paused = Vec::from_iter(self.node.sandboxes.all().into_iter().filter(|info| info.is_paused()));
            let copies = Vec::from_iter(
                paused.iter().map(|info| MoveRequest { id: info.id.to_string(), ..MoveRequest::default() }),
            );
            stream::iter(copies).map(|copy| self.hand_over(copy)).buffer_unordered(MOVED_AT_ONCE).count().await;
            for snapshot in self.node.snapshots.checkpoints(&Team::Operator) {
                if snapshot.durability.is_some_and(|durability| durability != Durability::Store)
                    && let Err(error) = self.node.snapshots.publish(&snapshot).await
                {
                    drained.failed.insert(snapshot.checkpoint.sandbox.clone(), error);
                }
            }
            // If this fails, the next renewal tells the other nodes that nothing would be lost with this one.
            let _ = self.node.cluster.renew_lease().await;
            let all_paused =
                drained.paused.iter().map(ToString::to_string).chain(moves.waiting.keys().cloned()).collect();
            for info in paused.iter().filter(|info| info.evicted.is_some()) {
                moves
                    .waiting
                    .entry(info.id.to_string())
                    .or_insert_with(|| "it has waited since an earlier drain".into());
            }
            let failed = drained.failed.into_iter().map(|(id, error)| (id.to_string(), error.to_string())).collect();
            Drained { moved: moves.moved, paused: all_paused, waiting: moves.waiting, failed }
        })
        .await
    }
}

impl Member {
    /// Moves every running sandbox, including those that are still starting.
    async fn move_all(&self) -> Moves {
        let (mut tried, mut moves) = (HashSet::new(), Moves::default());
        while self.node.admission.is_draining() {
            let has_starts = self.node.sandboxes.has_starts();
            let running = self.node.sandboxes.all().into_iter().filter(|info| !info.is_paused());
            let ids = Vec::from_iter(running.map(|info| info.id.to_string()).filter(|id| tried.insert(id.clone())));
            if ids.is_empty() && !has_starts {
                break;
            }
            let outcomes = stream::iter(ids).map(|id| self.move_running(id)).buffer_unordered(MOVED_AT_ONCE);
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

    /// Returns `None` if the sandbox has ended, or was paused by someone else.
    async fn move_running(&self, id: String) -> Option<(String, Result<(), String>)> {
        let sandbox = self.node.sandboxes.get(&id).ok()?;
        self.in_flight.begin_move(&id).await;
        self.publisher.republish(&id);
        let gateways = self.publisher.sync().await;
        self.in_flight.quiesce(&id, gateways, GRACE).await;
        let pause = Pause { is_eviction: true, ..Pause::default() };
        let outcome = match sandbox.pause(pause).await.ok().and_then(|()| sandbox.info().evicted.clone()) {
            Some(evicted) => Some(self.resume_elsewhere(&sandbox, evicted).await),
            None => None,
        };
        // This drops the local copy if another node has taken the sandbox.
        sandbox.is_still_here().await;
        self.in_flight.end_move(&id);
        self.publisher.republish(&id);
        Some((id, outcome?))
    }

    async fn resume_elsewhere(&self, sandbox: &Sandbox, evicted: Evicted) -> Result<(), String> {
        let info = sandbox.info();
        if needs_home_node(&info) {
            return Err("it needs volumes or secrets that only this node has".to_owned());
        }
        sandbox.share().await.map_err(|error| error.to_string())?;
        let (run_for_seconds, fingerprint) = (Some(evicted.left.as_secs().max(1)), Some(evicted.fingerprint));
        self.hand_over(MoveRequest { id: info.id.to_string(), run_for_seconds, fingerprint, only_if_evicted: true })
            .await
    }

    /// Resumes the sandboxes that a drain has left paused, here or elsewhere, when there is room. This never returns.
    pub(super) async fn keep_resuming(self: Arc<Self>) {
        for round in 0_usize.. {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let mut search = Search::by(&Team::Operator);
            search.labels.push(Label::Evicted);
            let mut waiting = self.node.sandboxes.search(search, |info| !self.in_flight.is_moving(&info.id));
            // After one sandbox has found no room, similar ones are not tried. They take turns at being first, in case the
            // fault lies with one of them.
            let first = round.checked_rem(waiting.len()).unwrap_or(0);
            waiting.rotate_left(first);
            let mut refused = HashSet::new();
            for info in waiting {
                let kind = (
                    info.evicted.clone().map(|evicted| evicted.fingerprint),
                    info.team.clone(),
                    needs_home_node(&info),
                );
                if !refused.contains(&kind) && !self.resume_anywhere(&info.id).await {
                    refused.insert(kind);
                }
            }
        }
    }

    /// Returns whether the sandbox has stopped waiting.
    async fn resume_anywhere(&self, id: &str) -> bool {
        let Ok(sandbox) = self.node.cluster.find_sandbox(id).await else { return true };
        let Some(evicted) = sandbox.info().evicted.clone() else { return true };
        let fits = self.node.monitor.can_restore(&evicted.fingerprint) && self.has_volumes_and_secrets(&sandbox.info());
        if fits && !self.node.admission.is_draining() {
            let _start = self.begin_starts(1);
            if sandbox.resume(Resume::new(evicted.left.max(Duration::from_secs(1)))).await.is_ok() {
                return true;
            }
        }
        self.resume_elsewhere(&sandbox, evicted).await.is_ok()
    }

    /// Whether the volumes and secrets that the sandbox needs, if any, are here.
    fn has_volumes_and_secrets(&self, info: &SandboxInfo) -> bool {
        !needs_home_node(info)
            || self.node.secrets.owners().contains(&info.team)
            || !self.node.volumes.server.list(info.team.as_str()).is_empty()
    }

    /// Asks a gateway to have another node take the sandbox. The error says why none has.
    async fn hand_over(&self, request: MoveRequest) -> Result<(), String> {
        for _ in 0..GATEWAYS_ASKED {
            let outcome = self.publisher.request_move(request.clone());
            if let Ok(Ok(failure)) = tokio::time::timeout(MOVE_LIMIT, outcome).await {
                return failure.map_or(Ok(()), Err);
            }
        }
        Err("no gateway answers this node".to_owned())
    }
}
