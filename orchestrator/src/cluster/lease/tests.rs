//! A lease against a fake store, on a paused clock.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::spawn_owned;
use aenv_store::Record;
use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::prelude::*;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{Lease, LeaseHolder, LeaseRecord};
use crate::model::{Error, Result, SandboxId, SandboxInfo, pause_key};
use crate::storage::PublishGuard;

const LIFE: Duration = Duration::from_secs(40);

fn id() -> SandboxId {
    SandboxId::new("sandbox")
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    /// The request never arrives.
    Refused,
    /// The request takes effect, and its answer is lost.
    Unanswered,
    Hangs,
    Slow(Duration),
}

/// A node with one sandbox, and its store.
#[derive(Default)]
struct World {
    requests: usize,
    /// What happens to the request with that number.
    faults: HashMap<usize, Fault>,
    /// When the store got each lease record, and whether that listed a claim.
    writes: Vec<(Instant, bool)>,
    is_taken_over: bool,
    is_relinquished: bool,
}

#[derive(Default)]
struct FakeHolder(Mutex<World>);

impl FakeHolder {
    async fn request<T>(&self, effect: impl FnOnce(&mut World) -> T) -> Result<T> {
        let fault = {
            let mut world = self.0.lock();
            world.requests += 1;
            world.faults.get(&(world.requests - 1)).copied()
        };
        sleep(Duration::from_millis(10)).await;
        if let Some(Fault::Refused) = fault {
            return Err(self.silence());
        }
        let answer = effect(&mut self.0.lock());
        match fault {
            Some(Fault::Unanswered) => return Err(self.silence()),
            Some(Fault::Hangs) => std::future::pending().await,
            Some(Fault::Slow(delay)) => sleep(delay).await,
            _ => {}
        }
        Ok(answer)
    }
}

#[async_trait]
impl LeaseHolder for FakeHolder {
    fn sandboxes(&self) -> Vec<Arc<SandboxInfo>> {
        Vec::from_iter((!self.0.lock().is_relinquished).then(|| SandboxInfo::sample(&id()).into()))
    }

    fn has_pause(&self, _: &str) -> bool {
        true
    }

    fn describe(&self, sandboxes: &[Arc<SandboxInfo>], claimed: &HashSet<String>) -> LeaseRecord {
        let sandboxes = sandboxes.iter().map(|info| SandboxInfo::clone(info)).collect();
        LeaseRecord { sandboxes, volumes: claimed.iter().cloned().collect(), ..LeaseRecord::default() }
    }

    fn relinquish(&self, _: &SandboxId) {
        self.0.lock().is_relinquished = true;
    }

    async fn check_store(&self) -> Result<()> {
        self.request(|_| ()).await
    }

    async fn write_record(&self, record: &Record) -> Result<()> {
        let has_claims = record.body["volumes"].get(0).is_some();
        self.request(|world| world.writes.push((Instant::now(), has_claims))).await
    }

    async fn list_takeovers(&self, sandboxes: &[Arc<SandboxInfo>]) -> Result<Vec<SandboxId>> {
        self.request(|world| sandboxes.iter().filter(|_| world.is_taken_over).map(|info| info.id.clone()).collect())
            .await
    }

    fn silence(&self) -> Error {
        aenv_store::Error::Unavailable { location: String::new(), cause: String::new() }.into()
    }
}

fn start(faults: impl IntoIterator<Item = (usize, Fault)>) -> (Arc<Lease>, Arc<FakeHolder>, AbortOnDropHandle<()>) {
    let world = World { faults: faults.into_iter().collect(), ..World::default() };
    let (lease, holder) = (Arc::new(Lease::new(LIFE)), Arc::new(FakeHolder(world.into())));
    let (renewed, held) = (lease.clone(), holder.clone());
    (lease, holder, spawn_owned(async move { renewed.keep_renewing(&*held).await }))
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_fails_at_any_step_gives_no_lease_and_the_next_one_does() {
    for step in 0..3 {
        for fault in [Fault::Refused, Fault::Unanswered, Fault::Hangs] {
            let (lease, _holder, _renewing) = start([(step, fault)]);
            assert!(lease.renew().await.is_err() && !lease.is_valid(), "{fault:?} at step {step}");
            assert!(lease.may_name(&id()), "the write may have arrived");
            lease.renew().await.unwrap();
            assert!(lease.is_valid() && !lease.can_judge_others());
            sleep(LIFE).await;
            assert!(lease.can_judge_others());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn callers_share_a_renewal_and_an_idle_node_writes_rarely() {
    let (lease, holder, _renewing) = start([]);
    assert!(join_all((0..10).map(|_| lease.renew())).await.iter().all(Result::is_ok));
    assert_eq!(holder.0.lock().writes.len(), 1);
    sleep(LIFE).await;
    assert!(lease.is_valid() && holder.0.lock().writes.len() <= 9);
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_in_the_store_when_its_renewal_returns() {
    let (lease, holder, _renewing) = start([(1, Fault::Slow(Duration::from_secs(5)))]);
    // A renewal that does not know of the claim is under way by then.
    sleep(Duration::from_secs(2)).await;
    lease.renew_to_claim(&pause_key(&id(), "pause")).await.unwrap();
    assert!(holder.0.lock().writes.last().unwrap().1);
}

#[tokio::test(start_paused = true)]
async fn no_pause_of_a_sandbox_that_was_taken_over_is_published() {
    let (lease, holder, _renewing) = start([]);
    lease.before_publishing(&pause_key(&id(), "pause")).await.unwrap();
    holder.0.lock().is_taken_over = true;
    assert!(lease.before_publishing(&pause_key(&id(), "pause")).await.is_err());
    assert!(holder.0.lock().is_relinquished);
}

#[tokio::test(start_paused = true)]
async fn a_starting_node_learns_of_takeovers_and_starts_without_a_store_too() {
    for (faults, taken) in
        [(vec![], vec![id()]), (vec![(0, Fault::Hangs)], vec![]), (vec![(2, Fault::Refused)], vec![])]
    {
        let world = World { faults: faults.into_iter().collect(), is_taken_over: true, ..World::default() };
        let (lease, holder) = (Lease::new(LIFE), FakeHolder(world.into()));
        assert_eq!(lease.begin(&holder, &holder.sandboxes()).await.unwrap(), taken);
        assert_eq!(lease.is_valid(), !taken.is_empty());
    }
}

/// The other node acts as a recovery does: it writes its takeover, and runs the sandbox once the lease record is old.
#[tokio::test(start_paused = true)]
async fn whatever_the_store_does_two_nodes_never_run_one_sandbox() {
    let mut recoveries = 0;
    for seed in 0..100 {
        let mut rng = SmallRng::seed_from_u64(seed);
        // The store is unreliable, then away for a while, and then unreliable again.
        let away = rng.random_range(3..20);
        let back = away + rng.random_range(0..100);
        let faults = Vec::from_iter((3..back + 10).map(|request| {
            let slow = Fault::Slow(LIFE.mul_f64(rng.random_range(0.0..0.6)));
            let any = *[Fault::Refused, Fault::Unanswered, Fault::Hangs, slow, slow].choose(&mut rng).unwrap();
            (request, if (away..back).contains(&request) { Fault::Refused } else { any })
        }));
        let (lease, holder, _renewing) = start(faults);
        lease.renew().await.unwrap();
        let mut runs_elsewhere = false;
        for _ in 0..600 {
            sleep(Duration::from_millis(rng.random_range(0..1000))).await;
            let mut world = holder.0.lock();
            let looks_dead = world.writes.last().unwrap().0.elapsed() > LIFE;
            runs_elsewhere |= world.is_taken_over && looks_dead;
            world.is_taken_over |= looks_dead;
            let is_relinquished = world.is_relinquished;
            drop(world);
            assert!(!(runs_elsewhere && lease.is_valid() && !is_relinquished), "seed {seed}");
        }
        recoveries += u32::from(runs_elsewhere);
    }
    assert!(recoveries >= 10, "only {recoveries} seeds led to a recovery");
}
