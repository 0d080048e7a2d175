//! Wins memory back from running sandboxes: from idle ones always, and from any before the host runs out.

mod activity;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Empty, Load, Vmm};
use aenv_service::tasks::catch_panic;
use tokio::task::JoinSet;

use self::activity::{Activity, ReclaimAction, ReclaimPolicy};
use super::Sandbox;
use super::actor::Command;
use super::index::Label;
use super::service::SandboxService;
use crate::capacity::MemoryPressure;
use crate::model::{Error, RecordedState, Result, SandboxId};

/// Between two looks at the host's memory.
const TICK: Duration = Duration::from_millis(100);
/// Between two looks at all VMs, while there is nothing to do.
const REST: Duration = Duration::from_secs(2);
/// However many there are, a look takes no more than this part of the time. Under pressure it takes all that it needs.
const REST_PER_WORK: u32 = 50;
/// Each keeps about one CPU busy.
const CPUS_PER_RECLAIM: usize = 4;

struct Reclaimer {
    service: Arc<SandboxService>,
    policy: ReclaimPolicy,
    reclaims_at_once: usize,
    activities: HashMap<SandboxId, (Arc<Sandbox>, Activity)>,
    actions: JoinSet<(SandboxId, ReclaimAction, Result<()>)>,
    /// The actions that are under way, by the sandbox's id.
    under_way: HashMap<SandboxId, ReclaimAction>,
}

impl SandboxService {
    /// Holds idle sandboxes and reclaims their memory, and never returns.
    pub(crate) async fn keep_reclaiming(self: Arc<Self>, idle_after: Option<Duration>) {
        let vmm_mib = match self.vms.context.host.vmm() {
            Vmm::Firecracker => 0,
            Vmm::QemuKvm => 24,
            // Mostly translated code.
            _ => 96,
        };
        let (policy, (activities, actions, under_way)) =
            (ReclaimPolicy { idle_after, vmm_bytes: vmm_mib << 20 }, Default::default());
        let reclaims_at_once = aenv_host::cpu_count().div_ceil(CPUS_PER_RECLAIM);
        let mut reclaimer = Reclaimer { service: self, policy, reclaims_at_once, activities, actions, under_way };
        let mut next_look = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let (pressure, began) = (reclaimer.service.shared.admission.memory.pressure(), Instant::now());
            reclaimer.collect_outcomes();
            if pressure != MemoryPressure::Low || began >= next_look {
                // Without the daemon nothing could be done anyway.
                let Ok(loads) = reclaimer.service.vms.context.daemon.rpc().measure_vms(Empty {}).await else {
                    continue;
                };
                reclaimer.observe(loads.into_inner().vms, pressure);
                next_look = began + REST.max(began.elapsed() * REST_PER_WORK);
            }
            reclaimer.begin_actions(pressure);
        }
    }
}

impl Reclaimer {
    fn observe(&mut self, loads: HashMap<String, Load>, pressure: MemoryPressure) {
        let (now, mut running) = (Instant::now(), HashSet::new());
        for sandbox in self.service.shared.index.with(&Label::Paused(false)) {
            let info = sandbox.info();
            running.insert(info.id.clone());
            if let RecordedState::Running { vm } = &info.state
                && let Some(load) = loads.get(vm.as_str()).filter(|_| !self.under_way.contains_key(&info.id))
            {
                let new = || (sandbox.clone(), Activity::new(*load, now));
                self.activities.entry(info.id.clone()).or_insert_with(new).1.observe(
                    *load,
                    pressure,
                    sandbox.last_request(),
                    now,
                );
            }
        }
        self.activities.retain(|id, _| running.contains(id));
        let guest = |(_, activity): &(_, Activity)| (activity.load.private_bytes >> 20, self.capture_mib(activity));
        self.service.shared.admission.memory.set_guests(&Vec::from_iter(self.activities.values().map(guest)));
    }

    /// Firecracker first copies what has changed to a tmpfs, freed pages too.
    fn capture_mib(&self, activity: &Activity) -> u64 {
        if self.service.vms.context.host.vmm() == Vmm::Firecracker { activity.load.peak_bytes >> 20 } else { 0 }
    }

    fn collect_outcomes(&mut self) {
        while let Some(Ok((id, action, outcome))) = self.actions.try_join_next() {
            self.under_way.remove(&id);
            let Some((_, activity)) = self.activities.get_mut(&id) else { continue };
            activity.has_done(action, outcome.is_err(), Instant::now());
            match outcome {
                _ if action == ReclaimAction::Trim => {}
                Ok(()) => tracing::info!(sandbox_id = id.as_str(), "sandbox {id}: {}", describe(action)),
                Err(error) => {
                    tracing::warn!(
                        sandbox_id = id.as_str(),
                        "sandbox {id} keeps its memory for now: {}",
                        error.for_log()
                    )
                }
            }
        }
    }

    /// Starts the actions that are due, beginning with the sandbox that has been idle for longest.
    fn begin_actions(&mut self, pressure: MemoryPressure) {
        let now = Instant::now();
        let free = self.activities.iter().filter(|(id, _)| !self.under_way.contains_key(*id));
        let mut due: Vec<_> = free
            .filter_map(|(id, (sandbox, activity))| {
                Some((id, sandbox, activity, activity.next(self.policy, pressure, sandbox.is_held(), now)?))
            })
            .collect();
        due.sort_by_key(|(_, _, activity, _)| activity.busy_at);
        let is_reclaim =
            |action: ReclaimAction| matches!(action, ReclaimAction::Reclaim | ReclaimAction::ReclaimAndHold);
        let reclaims = self.under_way.iter().filter(|(_, action)| is_reclaim(**action));
        let taken: Vec<u64> = reclaims
            .map(|(id, _)| self.activities.get(id).map_or(0, |(_, activity)| self.capture_mib(activity)))
            .collect();
        let (mut at_work, mut claimed_mib, mut has_released) = (taken.len(), taken.iter().sum::<u64>(), false);
        for (id, sandbox, activity, action) in due {
            if is_reclaim(action) {
                let can_wait = pressure == MemoryPressure::Low
                    && (self.service.vms.start_queue.spare_cpus() <= at_work
                        || sandbox.last_request() > activity.busy_at);
                if at_work >= self.reclaims_at_once
                    || can_wait
                    || claimed_mib + self.capture_mib(activity) > aenv_host::memory_mib().1
                {
                    continue;
                }
                (at_work, claimed_mib) = (at_work + 1, claimed_mib + self.capture_mib(activity));
            }
            // One at a time, to see what it does.
            if action == ReclaimAction::Release && std::mem::replace(&mut has_released, true) {
                continue;
            }
            let (id, sandbox, service) = (id.clone(), sandbox.clone(), self.service.clone());
            self.under_way.insert(id.clone(), action);
            self.actions.spawn(async move {
                let outcome = catch_panic(async {
                    match action {
                        ReclaimAction::Trim => sandbox.trim().await,
                        ReclaimAction::Reclaim | ReclaimAction::ReclaimAndHold => {
                            service.move_guest(&sandbox, action == ReclaimAction::ReclaimAndHold).await
                        }
                        ReclaimAction::Hold => sandbox.hold().await,
                        ReclaimAction::Release => sandbox.ask(Command::Release).await,
                    }
                });
                // Without an outcome, the action would count as under way for ever.
                (id, action, outcome.await.unwrap_or_else(|panic| Err(Error::Panicked(panic))))
            });
        }
    }
}

fn describe(action: ReclaimAction) -> &'static str {
    match action {
        ReclaimAction::Trim | ReclaimAction::Reclaim => "its memory was won back",
        ReclaimAction::ReclaimAndHold => "its memory was won back, and it is stopped until there is room or traffic",
        ReclaimAction::Hold => "it is stopped until there is room or traffic",
        ReclaimAction::Release => "there is room for it again",
    }
}
