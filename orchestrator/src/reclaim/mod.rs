//! Wins memory back from running sandboxes: from idle ones always, and from any before the host runs out.

mod watch;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Empty, Load, Vmm};
use tokio::task::JoinSet;

use self::watch::{Chore, Policy, Watch};
use crate::error::Result;
use crate::node::Node;
use crate::room::{Room, host_memory};
use crate::roster::Label;
use crate::sandbox::{Sandbox, State};

/// Between two looks at the host's memory.
const TICK: Duration = Duration::from_millis(100);
/// Between two looks at all machines, while there is nothing to do.
const REST: Duration = Duration::from_secs(2);
/// However many there are, a look takes no more than this part of the time. Under pressure it takes all that it needs.
const REST_PER_WORK: u32 = 50;
/// Each keeps about one CPU busy.
const CPUS_PER_SHED: usize = 4;

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct MemoryStatus {
    pub room: Room,
    pub available_mib: u64,
    /// The sizes of all running guests.
    pub promised_mib: u64,
    pub held: usize,
    /// How often a guest has given its memory back since the server started.
    pub reclaims: u64,
}

struct Reclaimer {
    node: Arc<Node>,
    policy: Policy,
    sheds_at_once: usize,
    watches: HashMap<String, (Arc<Sandbox>, Watch)>,
    chores: JoinSet<(String, Chore, Result<()>)>,
    /// By sandbox.
    under_way: HashMap<String, Chore>,
}

impl Node {
    pub fn memory_status(&self) -> MemoryStatus {
        let running = self.roster.with(&Label::Paused(false));
        MemoryStatus {
            room: self.admission.gauge.room(),
            available_mib: host_memory().1,
            promised_mib: running.iter().map(|sandbox| u64::from(sandbox.info().shape.memory_mib)).sum(),
            held: running.iter().filter(|sandbox| sandbox.is_held()).count(),
            reclaims: self.reclaims.load(Ordering::Relaxed),
        }
    }

    /// Runs for ever.
    pub(crate) async fn reclaim(self: Arc<Self>, idle_after: Option<Duration>) {
        let vmm_mib = match self.site.host.vmm() {
            Vmm::Firecracker => 0,
            Vmm::QemuKvm => 24,
            // Mostly translated code.
            _ => 96,
        };
        let (policy, (watches, chores, under_way)) =
            (Policy { idle_after, vmm_bytes: vmm_mib << 20 }, Default::default());
        let sheds_at_once = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(CPUS_PER_SHED);
        let mut reclaimer = Reclaimer { node: self, policy, sheds_at_once, watches, chores, under_way };
        let mut next_look = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let (room, began) = (reclaimer.node.admission.gauge.room(), Instant::now());
            reclaimer.collect_outcomes();
            if room != Room::Plenty || began >= next_look {
                // Without the daemon nothing could be done anyway.
                let Ok(loads) = reclaimer.node.site.daemon.rpc().measure_vms(Empty {}).await else { continue };
                reclaimer.observe(loads.into_inner().machines, room);
                next_look = began + REST.max(began.elapsed() * REST_PER_WORK);
            }
            reclaimer.begin_chores(room);
        }
    }
}

impl Reclaimer {
    fn observe(&mut self, loads: HashMap<String, Load>, room: Room) {
        let (now, mut running) = (Instant::now(), HashSet::new());
        for sandbox in self.node.roster.with(&Label::Paused(false)) {
            let info = sandbox.info();
            running.insert(info.id.clone());
            if let State::Running { machine } = &info.state
                && let Some(load) = loads.get(machine).filter(|_| !self.under_way.contains_key(&info.id))
            {
                let new = || (sandbox.clone(), Watch::new(*load, now));
                self.watches.entry(info.id.clone()).or_insert_with(new).1.observe(
                    *load,
                    room,
                    sandbox.last_request(),
                    now,
                );
            }
        }
        self.watches.retain(|id, _| running.contains(id));
        let largest = self.watches.values().map(|(_, watch)| self.capture_mib(watch)).max();
        self.node.admission.gauge.set_capture_mib(largest.unwrap_or(0));
    }

    /// Firecracker first copies what has changed to a tmpfs, freed pages too.
    fn capture_mib(&self, watch: &Watch) -> u64 {
        if self.node.site.host.vmm() == Vmm::Firecracker { watch.load.peak_bytes >> 20 } else { 0 }
    }

    fn collect_outcomes(&mut self) {
        while let Some(joined) = self.chores.try_join_next() {
            let Ok((id, chore, outcome)) = joined else { continue };
            self.under_way.remove(&id);
            let Some((_, watch)) = self.watches.get_mut(&id) else { continue };
            watch.has_done(chore, outcome.is_err(), Instant::now());
            match outcome {
                _ if chore == Chore::Trim => {}
                Ok(()) => tracing::info!(sandbox_id = id, "sandbox {id}: {}", describe(chore)),
                Err(error) => {
                    tracing::warn!(sandbox_id = id, "sandbox {id} keeps its memory for now: {}", error.for_log())
                }
            }
        }
    }

    /// The idlest first.
    fn begin_chores(&mut self, room: Room) {
        let now = Instant::now();
        let free = self.watches.iter().filter(|(id, _)| !self.under_way.contains_key(*id));
        let mut due: Vec<_> = free
            .filter_map(|(id, (sandbox, watch))| {
                Some((id, sandbox, watch, watch.next(self.policy, room, sandbox.is_held(), now)?))
            })
            .collect();
        due.sort_by_key(|(_, _, watch, _)| watch.busy_at);
        let is_shed = |chore: Chore| matches!(chore, Chore::Shed | Chore::ShedAndHold);
        let sheds = self.under_way.iter().filter(|(_, chore)| is_shed(**chore));
        let taken: Vec<u64> =
            sheds.map(|(id, _)| self.watches.get(id).map_or(0, |(_, watch)| self.capture_mib(watch))).collect();
        let (mut at_work, mut claimed_mib, mut has_released) = (taken.len(), taken.iter().sum::<u64>(), false);
        for (id, sandbox, watch, chore) in due {
            if is_shed(chore) {
                let can_wait =
                    room == Room::Plenty && (!self.node.is_quiet() || sandbox.last_request() > watch.busy_at);
                if at_work >= self.sheds_at_once || can_wait || claimed_mib + self.capture_mib(watch) > host_memory().1
                {
                    continue;
                }
                (at_work, claimed_mib) = (at_work + 1, claimed_mib + self.capture_mib(watch));
            }
            // One at a time, to see what it does.
            if chore == Chore::Release && std::mem::replace(&mut has_released, true) {
                continue;
            }
            let (id, sandbox) = (id.clone(), sandbox.clone());
            self.under_way.insert(id.clone(), chore);
            self.chores.spawn(async move {
                let outcome = match chore {
                    Chore::Trim => sandbox.trim().await,
                    Chore::Shed | Chore::ShedAndHold => sandbox.shed(chore == Chore::ShedAndHold).await,
                    Chore::Hold => sandbox.hold().await,
                    Chore::Release => sandbox.release().await,
                };
                (id, chore, outcome)
            });
        }
    }
}

fn describe(chore: Chore) -> &'static str {
    match chore {
        Chore::Trim | Chore::Shed => "its memory was won back",
        Chore::ShedAndHold => "its memory was won back, and it is stopped until there is room or traffic",
        Chore::Hold => "it is stopped until there is room or traffic",
        Chore::Release => "there is room for it again",
    }
}
