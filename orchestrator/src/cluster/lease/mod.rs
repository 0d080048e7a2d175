//! A node's lease, which is its right to run sandboxes that another node could recover.
//!
//! To renew the lease, the node writes its [`LeaseRecord`] and then looks for takeovers of its sandboxes. Another node
//! writes its takeover and then looks at the age of that record. So at least one of the two sees the other.

#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_store::Record;
use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::lease_record::LeaseRecord;
use crate::model::{Error, Result, SandboxId, SandboxInfo, VmError, pause_key};
use crate::storage::PublishGuard;

/// Between two looks at whether the lease record has changed.
const TICK: Duration = Duration::from_secs(1);
const RENEWALS_PER_LIFE: u32 = 8;
/// How long a starting server waits for its first renewal.
const FIRST_LIMIT: Duration = Duration::from_secs(5);

/// The node and the store, as a lease needs them. The lease's tests put a fake behind this.
#[async_trait]
pub trait LeaseHolder: Send + Sync {
    fn sandboxes(&self) -> Vec<Arc<SandboxInfo>>;
    /// Whether the node still has a copy of the pause with that key.
    fn has_pause(&self, pause: &str) -> bool;
    /// What other nodes must know if this one dies. A pause that is `claimed` would be lost, even if it is in the store.
    fn describe(&self, sandboxes: &[Arc<SandboxInfo>], claimed: &HashSet<String>) -> LeaseRecord;
    /// Ends a sandbox that another node has taken over.
    fn relinquish(&self, id: &SandboxId);

    /// Fails if the store cannot decide races between nodes.
    async fn check_store(&self) -> Result<()>;
    async fn write_record(&self, record: &Record) -> Result<()>;
    /// The ids of those among `sandboxes` that other nodes have taken over.
    async fn list_takeovers(&self, sandboxes: &[Arc<SandboxInfo>]) -> Result<Vec<SandboxId>>;
    /// The error for a store that takes too long.
    fn silence(&self) -> Error;
}

pub struct Lease {
    /// After this long, others take the node for dead. The node itself stops trusting the lease a quarter earlier.
    pub life: Duration,
    state: Mutex<LeaseState>,
    wanted: Notify,
}

type Waiter = oneshot::Sender<std::result::Result<(), Arc<Error>>>;

#[derive(Default)]
struct LeaseState {
    /// The last renewal that succeeded.
    renewed: Option<Renewal>,
    failed_at: Option<Instant>,
    waiters: Vec<Waiter>,
    /// The pauses in the store that this node has begun to claim.
    claimed: HashSet<String>,
    /// The sandboxes in the last record that was written, and in any that may have been written since.
    named: HashSet<SandboxId>,
    node_name: String,
}

struct Renewal {
    began: Instant,
    /// The record that it wrote.
    body: serde_json::Value,
    /// The sandboxes that other nodes had taken over by then.
    taken: Vec<SandboxId>,
}

impl Lease {
    pub fn new(life: Duration) -> Self {
        Self { life, state: Mutex::default(), wanted: Notify::new() }
    }

    pub fn is_valid(&self) -> bool {
        self.state.lock().renewed.as_ref().is_some_and(|renewal| renewal.began.elapsed() < self.life * 3 / 4)
    }

    /// Just after an outage of the store, other nodes have had no chance to renew their leases, and only look dead.
    pub fn can_judge_others(&self) -> bool {
        self.is_valid() && self.state.lock().failed_at.is_none_or(|failed| failed.elapsed() > self.life / 2)
    }

    pub fn set_name(&self, name: &str) {
        self.state.lock().node_name = name.to_owned();
    }

    /// Whether the record in the store may name that sandbox.
    pub fn may_name(&self, id: &SandboxId) -> bool {
        self.state.lock().named.contains(id)
    }

    /// Returns when the store has a record that describes the node as it is now.
    pub async fn renew(&self) -> Result<()> {
        let (waiter, outcome) = oneshot::channel();
        self.state.lock().waiters.push(waiter);
        self.wanted.notify_one();
        outcome.await.map_err(|_| VmError::Stopped)?.map_err(|error| match &*error {
            Error::Store(error) => error.clone().into(),
            _ => Error::Shared(error),
        })
    }

    /// Renews the lease with the sandbox of that pause listed among those that would be lost with the node.
    pub async fn renew_to_claim(&self, pause: &str) -> Result<()> {
        self.state.lock().claimed.insert(pause.to_owned());
        self.renew().await
    }

    /// The first renewal, which comes before any of the `adopted` sandboxes goes on. Returns the ids of those that other
    /// nodes have taken over. If the store is down, the node starts without a valid lease.
    pub async fn begin(&self, holder: &dyn LeaseHolder, adopted: &[Arc<SandboxInfo>]) -> Result<Vec<SandboxId>> {
        self.state.lock().named.extend(adopted.iter().map(|info| info.id.clone()));
        match tokio::time::timeout(FIRST_LIMIT, self.write(holder, adopted, true)).await {
            Ok(Err(Error::Store(error))) if !error.is_transient() => Err(error.into()),
            Ok(Ok(Some(renewal))) => Ok(self.state.lock().renewed.insert(renewal).taken.clone()),
            _ => Ok(Vec::new()),
        }
    }

    /// Renews the lease, and never returns. Callers that ask for a renewal at the same time share one.
    pub async fn keep_renewing(&self, holder: &dyn LeaseHolder) {
        let mut is_failing = false;
        loop {
            let _ = tokio::time::timeout(TICK, self.wanted.notified()).await;
            let (waiters, sandboxes) = {
                let (mut state, sandboxes) = (self.state.lock(), holder.sandboxes());
                state.named.extend(sandboxes.iter().map(|info| info.id.clone()));
                (std::mem::take(&mut state.waiters), sandboxes)
            };
            let writing = tokio::time::timeout(self.life / 2, self.write(holder, &sandboxes, !waiters.is_empty()));
            let outcome = writing.await.unwrap_or_else(|_| Err(holder.silence())).map_err(Arc::new).map(|renewal| {
                let Some(renewal) = renewal else { return };
                // These end first, as the renewal lets fenced guests run again.
                renewal.taken.iter().for_each(|id| holder.relinquish(id));
                let mut state = self.state.lock();
                (state.named, state.renewed) = (sandboxes.iter().map(|info| info.id.clone()).collect(), Some(renewal));
            });
            if let Err(error) = &outcome {
                self.state.lock().failed_at = Some(Instant::now());
                if !is_failing {
                    tracing::warn!("cannot renew this node's lease: {error}");
                }
            }
            is_failing = outcome.is_err();
            waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
        }
    }

    /// Unless the renewal `is_wanted`, this gives `None` while the store has the same record and that is recent.
    async fn write(
        &self,
        holder: &dyn LeaseHolder,
        sandboxes: &[Arc<SandboxInfo>],
        is_wanted: bool,
    ) -> Result<Option<Renewal>> {
        let (name, claimed, is_first) = {
            let mut state = self.state.lock();
            state.claimed.retain(|pause| holder.has_pause(pause));
            (state.node_name.clone(), state.claimed.clone(), state.renewed.is_none())
        };
        let record = LeaseRecord { lease_seconds: self.life.as_secs(), name, ..holder.describe(sandboxes, &claimed) };
        let body = serde_json::to_value(record)?;
        let is_current = |last: &Renewal| last.began.elapsed() < self.life / RENEWALS_PER_LIFE && last.body == body;
        if !is_wanted && self.state.lock().renewed.as_ref().is_some_and(is_current) {
            return Ok(None);
        }
        if is_first {
            holder.check_store().await?;
        }
        let (began, record) = (Instant::now(), Record { blobs: Vec::new(), body });
        holder.write_record(&record).await?;
        let taken = holder.list_takeovers(sandboxes).await?;
        Ok(Some(Renewal { began, body: record.body, taken }))
    }
}

#[async_trait]
impl PublishGuard for Lease {
    /// Whoever finds this node dead must know of the sandbox that the record is a state of. And a pause of a sandbox
    /// that another node has taken over must not reach the store at all.
    async fn before_publishing(&self, key: &str) -> Result<()> {
        self.renew().await?;
        let state = self.state.lock();
        let mut taken = state.renewed.iter().flat_map(|renewal| &renewal.taken);
        if taken.any(|id| key.starts_with(&pause_key(id, ""))) { Err(VmError::Stopped.into()) } else { Ok(()) }
    }
}
