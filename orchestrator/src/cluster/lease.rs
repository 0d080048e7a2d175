//! A node's right to run sandboxes that another could recover.
//!
//! It writes its lease record, and then looks for takeovers. Another node writes its takeover, and then looks at the lease record's age. So
//! one of them sees the other.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_store::Record;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::lease_record::{LeaseRecord, roll_key, takeover_key, takeovers};
use crate::model::{Error, Result, SANDBOXES, SandboxInfo};
use crate::node::Node;
use crate::sandbox::Label;
use crate::storage::PublishState;
use crate::vm::EgressPort;

/// Between two looks at whether the lease record has changed.
const TICK: Duration = Duration::from_secs(1);
const GUARD_TICK: Duration = Duration::from_millis(200);
const RENEWALS_PER_LIFE: u32 = 8;
const CHECKS_AT_ONCE: usize = 16;
/// What a starting server waits for its first.
const FIRST_LIMIT: Duration = Duration::from_secs(5);

type Waiter = oneshot::Sender<std::result::Result<(), Arc<Error>>>;

pub struct Lease {
    /// After this others take the node for dead. It stops trusting the lease a quarter earlier.
    pub life: Duration,
    state: Mutex<State>,
    wanted: Notify,
}

#[derive(Default)]
struct State {
    /// When the last renewal that succeeded began, and what it wrote.
    renewed: Option<(Instant, serde_json::Value)>,
    failed_at: Option<Instant>,
    waiters: Vec<Waiter>,
    /// The pauses in the store that this node has begun to claim.
    claimed: HashSet<String>,
    /// The sandboxes that others had taken over at the last renewal.
    taken: Vec<String>,
    /// The sandboxes in the last lease record that was written, and in any that may have been since.
    named: HashSet<String>,
    name: String,
}

impl Lease {
    pub fn new(life: Duration) -> Self {
        Self { life, state: Mutex::default(), wanted: Notify::new() }
    }

    pub fn is_valid(&self) -> bool {
        self.state.lock().renewed.as_ref().is_some_and(|(began, _)| began.elapsed() < self.life * 3 / 4)
    }

    /// Just after an outage of the store, the others have had no chance to renew theirs.
    pub fn can_judge_others(&self) -> bool {
        self.is_valid() && self.state.lock().failed_at.is_none_or(|failed| failed.elapsed() > self.life / 2)
    }

    pub fn set_name(&self, name: &str) {
        self.state.lock().name = name.to_owned();
    }

    /// Whether the lease record in the store may have that sandbox.
    pub fn may_name(&self, id: &str) -> bool {
        self.state.lock().named.contains(id)
    }

    /// Returns when the store has the lease record as it is now.
    pub async fn renew(&self) -> Result<()> {
        let (waiter, outcome) = oneshot::channel();
        self.state.lock().waiters.push(waiter);
        self.wanted.notify_one();
        outcome.await.map_err(|_| Error::Stopped)?.map_err(|error| match &*error {
            Error::Store(error) => error.clone().into(),
            _ => Error::Shared(error),
        })
    }

    /// The same, for a record that is about to be sent. It fails if that is a pause of a sandbox that another node has now.
    pub async fn renew_to_send(&self, key: &str) -> Result<()> {
        self.renew().await?;
        let is_taken = self.state.lock().taken.iter().any(|id| key.starts_with(&format!("{SANDBOXES}/{id}/")));
        if is_taken { Err(Error::Stopped) } else { Ok(()) }
    }

    /// The same, with the sandbox of that pause among those that would be lost.
    pub async fn renew_to_claim(&self, offer: &str) -> Result<()> {
        self.state.lock().claimed.insert(offer.to_owned());
        self.renew().await
    }
}

impl Node {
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

    pub(crate) fn lease(&self) -> Option<&Lease> {
        self.context.remote.lease.as_ref()
    }

    /// Whether it must stand still, as another node may be about to recover it.
    pub(crate) fn is_fenced(&self, info: &SandboxInfo) -> bool {
        self.lease().is_some_and(|lease| !lease.is_valid())
            && (info.has_fallback() || info.wants_recovery() && self.has_offers(&info.id))
    }

    /// Until the result is dropped.
    pub(crate) fn abort_if_fenced(
        self: &Arc<Self>,
        info: SandboxInfo,
        start: CancellationToken,
    ) -> AbortOnDropHandle<()> {
        let node = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            node.until_fenced(&info).await;
            start.cancel();
        }))
    }

    /// For a long wait beside a running guest, as only its owner can stop it.
    pub(crate) async fn unless_fenced<T>(&self, info: &SandboxInfo, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = wait => Ok(outcome),
            () = self.until_fenced(info), if self.lease().is_some() => Err(Error::Unleased),
        }
    }

    async fn until_fenced(&self, info: &SandboxInfo) {
        while !self.is_fenced(info) {
            tokio::time::sleep(GUARD_TICK).await;
        }
    }

    /// Gives an adopted guest its network back, once it is sure that no other node has the sandbox.
    pub(crate) fn reconnect(self: &Arc<Self>, info: &SandboxInfo, egress: EgressPort, killed: CancellationToken) {
        if !self.is_fenced(info) {
            return egress.reopen();
        }
        let (node, info) = (self.clone(), info.clone());
        tokio::spawn(killed.clone().run_until_cancelled_owned(async move {
            while node.is_fenced(&info) || killed.is_cancelled() {
                tokio::time::sleep(GUARD_TICK).await;
            }
            egress.reopen();
        }));
    }

    /// Comes before any guest goes on, and gives the ids of those that other nodes have.
    pub(crate) async fn begin_lease(&self, infos: Vec<Arc<SandboxInfo>>) -> Result<Vec<String>> {
        let Some(lease) = self.lease() else { return Ok(Vec::new()) };
        lease.state.lock().named.extend(infos.iter().map(|info| info.id.clone()));
        match tokio::time::timeout(FIRST_LIMIT, self.write_roll(lease, &infos, true)).await {
            Ok(Err(Error::Store(error))) if !error.is_transient() => Err(error.into()),
            Ok(Ok(Some(renewal))) => Ok(renewal.take_effect(lease)),
            _ => Ok(Vec::new()),
        }
    }

    /// Runs for ever.
    pub(crate) async fn keep_lease(self: Arc<Self>) {
        let Some(lease) = self.lease() else { return };
        tokio::join!(
            self.keep_renewing(lease),
            self.keep_fencing(lease),
            self.keep_inheriting(lease),
            self.keep_catching_up(lease)
        );
    }

    async fn keep_renewing(&self, lease: &Lease) {
        let mut is_failing = false;
        loop {
            let _ = tokio::time::timeout(TICK, lease.wanted.notified()).await;
            let (waiters, infos) = {
                let (mut state, infos) = (lease.state.lock(), self.sandboxes());
                state.named.extend(infos.iter().map(|info| info.id.clone()));
                (std::mem::take(&mut state.waiters), infos)
            };
            let renewal = tokio::time::timeout(lease.life / 2, self.write_roll(lease, &infos, !waiters.is_empty()));
            let outcome = renewal.await.unwrap_or_else(|_| {
                let (location, cause) = (self.store().location().to_owned(), "it does not answer".to_owned());
                Err(aenv_store::Error::Unavailable { location, cause }.into())
            });
            let outcome = outcome.map_err(Arc::new).map(|renewal| {
                let Some(renewal) = renewal else { return };
                lease.state.lock().named = infos.iter().map(|info| info.id.clone()).collect();
                renewal.taken.iter().flat_map(|id| self.sandbox(id)).for_each(|sandbox| sandbox.give_way());
                renewal.take_effect(lease);
            });
            if let Err(error) = &outcome {
                lease.state.lock().failed_at = Some(Instant::now());
                if !is_failing {
                    tracing::warn!("cannot renew this node's lease: {error}");
                }
            }
            is_failing = outcome.is_err();
            waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
        }
    }

    /// While it was away, others may have resumed or killed what it has paused, or deleted its snapshots.
    async fn keep_catching_up(&self, lease: &Lease) {
        let mut was_valid = false;
        loop {
            if !std::mem::replace(&mut was_valid, lease.is_valid()) && was_valid {
                let check = |sandbox: Arc<crate::Sandbox>| async move { _ = sandbox.is_still_here().await };
                stream::iter(self.index.with(&Label::Paused(true))).for_each_concurrent(CHECKS_AT_ONCE, check).await;
                let _ = self.follow_deletions().await;
            }
            tokio::time::sleep(GUARD_TICK).await;
        }
    }

    /// The reclaimer lets them go on again.
    async fn keep_fencing(&self, lease: &Lease) {
        loop {
            tokio::time::sleep(GUARD_TICK).await;
            if lease.is_valid() {
                continue;
            }
            let mut running = self.index.with(&Label::Paused(false));
            running.retain(|sandbox| !sandbox.is_held() && self.is_fenced(&sandbox.info()));
            let hold = async |sandbox: Arc<crate::Sandbox>| {
                let id = sandbox.info().id.clone();
                tracing::warn!(sandbox_id = id, "sandbox {id} is stopped until this node has its lease again");
                tokio::time::timeout(TICK, sandbox.hold()).await
            };
            futures_util::future::join_all(running.into_iter().map(hold)).await;
        }
    }

    /// `None` if there was no need.
    async fn write_roll(&self, lease: &Lease, infos: &[Arc<SandboxInfo>], is_due: bool) -> Result<Option<Renewal>> {
        let volumes = self.volumes().all();
        let owners = self.secrets().owners().into_iter().map(|team| team.to_string());
        let homes = owners.chain(volumes.iter().map(|volume| volume.owner.clone())).collect();
        let volumes = volumes.into_iter().map(|volume| volume.id).collect();
        let mut roll = LeaseRecord { lease_seconds: lease.life.as_secs(), homes, volumes, ..LeaseRecord::default() };
        let recoverable = infos.iter().filter(|info| info.has_fallback());
        roll.fallbacks = recoverable.map(|info| (info.id.clone(), self.fallback_snapshots(info))).collect();
        let (body, is_first) = {
            let mut state = lease.state.lock();
            (roll.name, roll.is_draining) = (state.name.clone(), self.is_draining());
            state.claimed.retain(|offer| self.records.publish_state(offer).is_some());
            for info in infos {
                match info.pause_record().filter(|offer| !state.claimed.contains(offer)) {
                    Some(offer) if self.records.publish_state(&offer) == Some(PublishState::Sent) => {
                        roll.fallbacks.remove(&info.id);
                        roll.stored.insert(info.id.clone(), info.team.clone());
                    }
                    _ => roll.sandboxes.push(SandboxInfo::clone(info)),
                }
            }
            let body = serde_json::to_value(roll)?;
            let is_current =
                |(began, last): &(Instant, _)| began.elapsed() < lease.life / RENEWALS_PER_LIFE && *last == body;
            if !is_due && state.renewed.as_ref().is_some_and(is_current) {
                return Ok(None);
            }
            (body, state.renewed.is_none())
        };
        if is_first {
            self.store().check_conditional_writes().await?;
        }
        let (began, record) = (Instant::now(), Record { blobs: Vec::new(), body });
        self.store().put_record(&roll_key(self.id()), &record).await?;
        let keys: HashSet<String> =
            self.store().list_records(&takeovers(self.id())).await?.into_iter().map(|listed| listed.key).collect();
        let taken = infos.iter().filter(|info| keys.contains(&takeover_key(self.id(), info)));
        Ok(Some(Renewal { began, body: record.body, taken: taken.map(|info| info.id.clone()).collect() }))
    }
}

struct Renewal {
    began: Instant,
    body: serde_json::Value,
    taken: Vec<String>,
}

impl Renewal {
    fn take_effect(self, lease: &Lease) -> Vec<String> {
        let mut state = lease.state.lock();
        (state.renewed, state.taken) = (Some((self.began, self.body)), self.taken.clone());
        self.taken
    }
}
