//! Moving a node's sandboxes to others. Each is paused into the store, and a gateway has it taken up.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::wire::Move;
use aenv_orchestrator::{Drained, Durability, PLACEHOLDER_START, Pause, SandboxInfo, Team};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::Member;
use super::feed::Order;

const AT_ONCE: usize = 16;
/// For the requests under way. A pause cuts those that remain.
const GRACE: Duration = Duration::from_secs(10);
/// For requests that a gateway sent just before it heard of the move. Its answer takes another connection.
const STRAGGLERS: Duration = Duration::from_millis(250);
const START_POLL: Duration = Duration::from_millis(50);
const GATEWAYS_ASKED: usize = 2;
const MOVE_LIMIT: Duration = Duration::from_secs(120);

/// Whether it needs volumes or secrets of this node.
pub fn is_bound(info: &SandboxInfo) -> bool {
    let mut headers = info.policy.rules.values().flatten().flatten();
    !info.volumes.is_empty() || headers.any(|(_, template)| template.contains(PLACEHOLDER_START))
}

impl Member {
    /// With the ids of those that run elsewhere now. One that no other node takes stays paused.
    pub async fn drain(self: Arc<Self>) -> (Vec<String>, Drained) {
        // A task of its own, so that a caller who hangs up cannot leave one paused on the way.
        tokio::spawn(async move {
            self.node.close();
            self.feed.settle(true).await;
            let outcomes = self.move_all().await;
            let mut drained = self.node.drain(true).await;
            let hand_on = |id| self.hand_on(Move { id, run_for_seconds: None });
            stream::iter(self.unbound(true)).map(hand_on).buffer_unordered(AT_ONCE).count().await;
            for snapshot in self.node.steps(&Team::OPERATOR) {
                if snapshot.durability.is_some_and(|stage| stage != Durability::Store)
                    && let Err(error) = self.node.publish_snapshot(&snapshot).await
                {
                    drained.failed.insert(snapshot.step.sandbox.clone(), error);
                }
            }
            let (moved, paused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(|(_, has_moved)| *has_moved);
            drained.paused.extend(paused.into_iter().map(|(id, _)| id));
            (moved.into_iter().map(|(id, _)| id).collect(), drained)
        })
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    fn unbound(&self, is_paused: bool) -> Vec<String> {
        let all = self.node.sandboxes().into_iter().filter(|info| info.is_paused() == is_paused && !is_bound(info));
        all.map(|info| info.id.clone()).collect()
    }

    /// Those that are still starting too. With each, whether it has moved.
    async fn move_all(&self) -> Vec<(String, bool)> {
        let (mut tried, mut outcomes) = (HashSet::new(), Vec::new());
        while self.node.is_draining() {
            let (has_starts, mut ids) = (self.node.has_starts(), self.unbound(false));
            ids.retain(|id| tried.insert(id.clone()));
            if ids.is_empty() && !has_starts {
                break;
            }
            let moves = stream::iter(ids).map(|id| self.move_running(id)).buffer_unordered(AT_ONCE);
            outcomes.extend(moves.collect::<Vec<_>>().await.into_iter().flatten());
            tokio::time::sleep(START_POLL).await;
        }
        outcomes
    }

    /// `None` if it was not paused by this.
    async fn move_running(&self, id: String) -> Option<(String, bool)> {
        let sandbox = self.node.sandbox(&id).ok()?;
        self.visits.begin_move(&id).await;
        self.feed.order(Order::Touch(id.clone()));
        self.feed.settle(false).await;
        tokio::time::sleep(STRAGGLERS).await;
        self.visits.let_end(&id, GRACE).await;
        let steps = async {
            let left = Timestamp::now().duration_until(sandbox.info().ends_at).as_secs().max(1) as u64;
            sandbox.pause(Pause::default()).await.ok()?;
            let wanted = Move { id: id.clone(), run_for_seconds: Some(left) };
            Some(sandbox.share().await.is_ok() && self.hand_on(wanted).await)
        };
        let has_moved = steps.await;
        // It finds that its copy is stale.
        sandbox.is_still_here().await;
        self.visits.end_move(&id);
        self.feed.order(Order::Touch(id.clone()));
        Some((id, has_moved?))
    }

    async fn hand_on(&self, wanted: Move) -> bool {
        for _ in 0..GATEWAYS_ASKED {
            let (asker, outcome) = oneshot::channel();
            self.feed.order(Order::Move(wanted.clone(), asker));
            if let Ok(Ok(failure)) = tokio::time::timeout(MOVE_LIMIT, outcome).await {
                let id = &wanted.id;
                return failure.inspect(|cause| tracing::warn!("no other node takes sandbox {id}: {cause}")).is_none();
            }
        }
        false
    }
}
