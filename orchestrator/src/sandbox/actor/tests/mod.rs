//! The actor on fakes and on a paused clock, so that hours of a sandbox's life take no time.

mod fakes;

use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_service::tasks::spawn_owned;
use futures_util::future::join_all;
use rand::prelude::*;
use strum::VariantArray;
use tokio::sync::broadcast;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::fakes::{Claimant, FakeNode, Fault, manifest};
use super::{Command, Interrupt, Run, State, spawn_actor};
use crate::capacity::{Admission, MemoryGauge};
use crate::model::{
    ClusterError, Error, EventKind, OnTimeout, RecordedState, Result, SandboxError, SandboxInfo, VmError, VmId,
};
use crate::sandbox::dependencies::{Clock, Dependencies};
use crate::sandbox::handle::Sandbox;
use crate::sandbox::requests::{NewSnapshot, Pause, Resume};
use crate::storage::{Durability, Origin};

const ID: &str = "sandbox";
const HOUR: Duration = Duration::from_secs(3600);
const MINUTE: Duration = Duration::from_secs(60);
const ENDINGS: [EventKind; 4] = [EventKind::Killed, EventKind::TimedOut, EventKind::Failed, EventKind::Moved];

#[derive(Debug, Clone, Copy, PartialEq, VariantArray)]
enum Operation {
    SetTimeout,
    SetPolicy,
    SetRetention,
    Pause,
    PauseWithoutMemory,
    Evict,
    Resume,
    Connect,
    OpenSession,
    Snapshot,
    Fork,
    Rollback,
    Hold,
    Release,
    Reclaim,
}

/// One sandbox, which begins running with an hour left.
#[derive(Clone)]
struct Fixture {
    node: FakeNode,
    shared: Arc<Dependencies>,
    sandbox: Arc<Sandbox>,
}

impl Fixture {
    fn new(seed: u64, on_timeout: OnTimeout) -> Self {
        let node = FakeNode::new(seed);
        let shared = Arc::new(Dependencies {
            records: Arc::new(node.clone()),
            ownership: Arc::new(node.clone()),
            clock: Arc::new(node.clone()),
            admission: Admission::new(1, MemoryGauge::new(0, || (1, 1))).into(),
            index: Arc::default(),
            events: broadcast::Sender::new(1),
        });
        let (mut info, interrupt) = (SandboxInfo::sample(ID), Interrupt::new(CancellationToken::new()));
        info.restart_timeout(node.now(), HOUR);
        info.lifecycle.on_timeout = on_timeout;
        let vm = node.vm_named(VmId::new(ID), interrupt.token().clone());
        vm.launch(true);
        node.world.lock().record = Some(info.clone());
        let state = State::Running(Run::new(vm, shared.admission.admit(&info.team, info.size).unwrap()));
        Self { sandbox: spawn_actor(&shared, &Arc::new(node.clone()), info, state, interrupt, true), node, shared }
    }

    async fn after(operations: &[Operation]) -> Self {
        let fixture = Self::new(0, OnTimeout::Kill);
        for operation in operations {
            fixture.perform(*operation).await.unwrap();
        }
        fixture
    }

    async fn perform(&self, operation: Operation) -> Result<()> {
        let (sandbox, resume) = (&self.sandbox, Resume::new(HOUR));
        match operation {
            Operation::SetTimeout => sandbox.set_timeout(2 * HOUR).await,
            Operation::SetPolicy => sandbox.ask(|reply| Command::SetPolicy(Policy::offline(), reply)).await,
            Operation::SetRetention => sandbox.set_paused_retention(Some(24 * HOUR)).await,
            Operation::Pause => sandbox.pause(Pause::default()).await,
            Operation::PauseWithoutMemory => sandbox.pause(Pause { memory: false, ..Pause::default() }).await,
            Operation::Evict => sandbox.pause(Pause { is_eviction: true, ..Pause::default() }).await,
            Operation::Resume => sandbox.resume(resume).await,
            Operation::Connect => sandbox.ensure_running(resume).await.map(drop),
            Operation::OpenSession => sandbox.open_session(Resume::new(MINUTE)).await.map(drop),
            Operation::Snapshot => {
                sandbox.ask(|reply| Command::Snapshot(NewSnapshot::default(), Box::new(()), reply)).await.map(drop)
            }
            Operation::Fork => sandbox.ask(Command::PrepareFork).await.map(drop),
            Operation::Rollback => {
                let manifest_ref = manifest(sandbox.info().outline(), true);
                let origin = Origin { manifest_ref, root: String::new(), checkpoint: None, env: Default::default() };
                sandbox.ask(|reply| Command::Rollback(origin, None, reply)).await
            }
            Operation::Hold => sandbox.hold().await,
            Operation::Release => sandbox.ask(Command::Release).await,
            Operation::Reclaim => sandbox.ask(|reply| Command::Reclaim { then_hold: false, reply }).await.map(drop),
        }
    }

    /// Makes the step fail that is so many after those so far.
    fn fail_step(&self, number: usize, fault: Fault) {
        let mut world = self.node.world.lock();
        let next = world.steps.len();
        world.faults.insert(next + number, fault);
    }

    fn endings(&self) -> Vec<EventKind> {
        self.sandbox.history().into_iter().map(|(_, kind, _)| kind).filter(|kind| ENDINGS.contains(kind)).collect()
    }

    fn recorded_state(&self) -> serde_json::Value {
        serde_json::to_value(&self.node.world.lock().record.as_ref().unwrap().state).unwrap()
    }

    /// Lets background work end. Then the record, the index, the permits and the VMs must agree with what callers see.
    async fn assert_consistent(&self, case: &str) {
        sleep(Duration::from_secs(5)).await;
        let (world, info) = (self.node.world.lock(), self.sandbox.info());
        let (permits, vms) = (self.shared.admission.permits_in_use(), Vec::from_iter(world.vms.keys()));
        if self.shared.index.get(ID).is_none() {
            assert_eq!((self.endings().len(), permits, vms.len()), (1, 0, 0), "{case}");
            return assert!(world.record.is_none(), "{case}");
        }
        assert_eq!(self.endings(), [], "{case}");
        let state = |info: &SandboxInfo| serde_json::to_value(&info.state).unwrap();
        assert_eq!(state(&info), state(world.record.as_ref().unwrap()), "{case}");
        assert_eq!(self.sandbox.durability().is_some(), info.is_paused(), "{case}");
        match &info.state {
            RecordedState::Running { vm } => {
                assert_eq!((permits, vms), (1, vec![vm]), "{case}");
                assert_eq!(world.vms[vm].is_running, !self.sandbox.is_held(), "{case}");
            }
            RecordedState::Paused { .. } => {
                assert_eq!((permits, vms.len()), (0, 0), "{case}");
                assert_ne!(world.pauses[&info.pause_record().unwrap()].claimant, Some(Claimant::ThisNode), "{case}");
            }
        }
        let needed = info.pause_record().into_iter().chain(info.last_pause.iter().map(|pause| pause.key.clone()));
        assert_eq!(world.pauses.len(), needed.count(), "{case}");
    }
}

/// Each operation from each state, with the number of steps that it takes when nothing fails.
async fn cases() -> Vec<(&'static [Operation], Operation, usize)> {
    let mut cases = Vec::new();
    for before in
        [&[][..], &[Operation::Hold], &[Operation::Pause], &[Operation::Evict], &[Operation::Pause, Operation::Resume]]
    {
        for &operation in Operation::VARIANTS {
            let fixture = Fixture::after(before).await;
            let earlier = fixture.node.world.lock().steps.len();
            let _ = fixture.perform(operation).await;
            fixture.assert_consistent(&format!("{operation:?} after {before:?}")).await;
            cases.push((before, operation, fixture.node.world.lock().steps.len() - earlier));
        }
    }
    assert!(cases.iter().map(|(.., steps)| steps).sum::<usize>() > 150);
    cases
}

#[tokio::test(start_paused = true)]
async fn an_operation_that_fails_at_any_step_leaves_the_sandbox_as_it_was() {
    for (before, operation, steps) in cases().await {
        for step in 0..steps {
            let (fixture, case) =
                (Fixture::after(before).await, format!("step {step} of {operation:?} after {before:?}"));
            let state = fixture.recorded_state();
            fixture.fail_step(step, Fault::Error);
            let outcome = fixture.perform(operation).await;
            fixture.assert_consistent(&case).await;
            assert!(outcome.is_ok() || fixture.recorded_state() == state, "{case}");
            fixture.perform(Operation::Connect).await.expect(&case);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_at_any_step_fails_the_sandbox_and_frees_all_that_it_had() {
    for (before, operation, steps) in cases().await {
        for step in 0..steps {
            let (fixture, case) =
                (Fixture::after(before).await, format!("step {step} of {operation:?} after {before:?}"));
            fixture.fail_step(step, Fault::Panic);
            let _ = fixture.perform(operation).await;
            fixture.assert_consistent(&case).await;
            assert_eq!(fixture.endings(), [EventKind::Failed], "{case}");
            let error = fixture.perform(Operation::Connect).await.unwrap_err();
            assert!(error.to_string().contains("was made to panic"), "{case}: {error}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_kill_overtakes_any_operation_and_returns_when_all_is_free() {
    for (before, operation, steps) in cases().await {
        for millis in (0..20 * steps as u64).step_by(7) {
            let (fixture, case) =
                (Fixture::after(before).await, format!("{millis} ms into {operation:?} after {before:?}"));
            let kills = async {
                sleep(Duration::from_millis(millis)).await;
                let outcomes = join_all([fixture.sandbox.kill(), fixture.sandbox.kill()]).await;
                assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1, "{case}");
                let world = fixture.node.world.lock();
                assert!(world.vms.is_empty() && world.pauses.is_empty() && world.record.is_none(), "{case}");
                assert_eq!(fixture.shared.admission.permits_in_use(), 0, "{case}");
            };
            let _ = tokio::join!(fixture.perform(operation), kills);
            assert_eq!(fixture.endings(), [EventKind::Killed], "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn shuffled_commands_with_failures_keep_the_sandbox_consistent() {
    for seed in 0..300 {
        let (fixture, mut rng) = (Fixture::new(seed, OnTimeout::Pause { memory: true }), SmallRng::seed_from_u64(seed));
        for round in 0..8 {
            let mut operations = Operation::VARIANTS.to_vec();
            operations.shuffle(&mut rng);
            (0..rng.random_range(0..4)).for_each(|_| fixture.fail_step(rng.random_range(0..20), Fault::Error));
            let mut callers = Vec::new();
            for operation in operations.into_iter().take(rng.random_range(1..10)) {
                let (fixture, delay) = (fixture.clone(), Duration::from_millis(rng.random_range(0..200)));
                callers.push(spawn_owned(async move {
                    sleep(delay).await;
                    fixture.perform(operation).await
                }));
            }
            sleep(Duration::from_millis(rng.random_range(0..200))).await;
            // Some callers hang up, and now and then the sandbox ends under the others.
            callers.retain(|_| rng.random_ratio(4, 5));
            match rng.random_range(0..40) {
                0 => fixture.sandbox.relinquish(),
                1 => fixture.node.world.lock().vms.values().for_each(|vm| vm.exit.cancel()),
                _ => {}
            }
            join_all(callers).await.into_iter().for_each(|answered| drop(answered.unwrap()));
            sleep(*[Duration::ZERO, 2 * MINUTE, 3 * HOUR].choose(&mut rng).unwrap()).await;
            fixture.node.world.lock().faults.clear();
            fixture.assert_consistent(&format!("round {round} of seed {seed}")).await;
            let failure = fixture.node.world.lock().failure.clone();
            assert!(failure.is_none_or(|cause| cause == VmError::Stopped.to_string()), "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_stops_the_countdown_and_the_timeout_then_ends_the_sandbox() {
    let fixture = Fixture::after(&[]).await;
    sleep(10 * MINUTE).await;
    fixture.perform(Operation::Pause).await.unwrap();
    sleep(5 * HOUR).await;
    fixture.sandbox.resume(Resume::new(MINUTE)).await.unwrap();
    sleep(49 * MINUTE).await;
    assert_eq!(fixture.endings(), []);
    sleep(2 * MINUTE).await;
    assert_eq!(fixture.endings(), [EventKind::TimedOut]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_at_the_timeout_that_fails_is_tried_again() {
    let fixture = Fixture::new(0, OnTimeout::Pause { memory: true });
    fixture.fail_step(1, Fault::Error);
    sleep(HOUR + Duration::from_secs(1)).await;
    assert!(!fixture.sandbox.info().is_paused());
    sleep(MINUTE).await;
    assert!(fixture.sandbox.info().is_paused());
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_is_paused_again_when_its_session_runs_out() {
    let fixture = Fixture::after(&[Operation::Pause, Operation::OpenSession]).await;
    assert!(!fixture.sandbox.info().is_paused());
    sleep(2 * MINUTE).await;
    assert!(fixture.sandbox.info().is_paused());
}

#[tokio::test(start_paused = true)]
async fn a_pause_keeps_its_durability_while_it_is_being_resumed() {
    let fixture = Fixture::after(&[Operation::Pause]).await;
    let watch = async {
        while fixture.sandbox.info().is_paused() {
            assert_eq!(fixture.sandbox.durability(), Some(Durability::Captured));
            sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::join!(fixture.perform(Operation::Resume), watch).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_another_node_has_claimed_is_neither_resumed_nor_killed_here() {
    for is_killed in [false, true] {
        let fixture = Fixture::after(&[Operation::Pause]).await;
        fixture.node.world.lock().pauses.values_mut().for_each(|pause| pause.claimant = Some(Claimant::Another));
        let outcome = if is_killed { fixture.sandbox.kill().await } else { fixture.perform(Operation::Resume).await };
        assert!(matches!(outcome, Err(Error::Sandbox(SandboxError::NotFound { .. }))));
        fixture.assert_consistent("it was claimed").await;
        assert_eq!(fixture.endings(), [EventKind::Moved]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_operation_lets_a_fenced_guest_run() {
    for &operation in Operation::VARIANTS {
        let fixture = Fixture::after(&[Operation::Hold]).await;
        fixture.node.world.lock().is_fenced = true;
        let _ = fixture.perform(operation).await;
        sleep(MINUTE).await;
        assert!(fixture.node.world.lock().vms.values().all(|vm| !vm.is_running), "{operation:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fenced_sandbox_gets_no_new_guest() {
    for (before, operation) in [(Operation::Hold, Operation::Rollback), (Operation::Pause, Operation::Resume)] {
        let fixture = Fixture::after(&[before]).await;
        fixture.node.world.lock().is_fenced = true;
        assert!(
            matches!(fixture.perform(operation).await, Err(Error::Cluster(ClusterError::Unleased))),
            "{operation:?}"
        );
        fixture.assert_consistent("it was fenced").await;
    }
}
