//! Machines that are made ahead of creates, as many as were lately asked for at once. None has had a tenant, and none
//! has a record, so the next server destroys them.

mod demand;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::instrument;

use self::demand::{Demand, REMEMBERED_FOR};
use crate::error::Result;
use crate::machine::{Machine, Restored, random_id};
use crate::manifest::Shape;
use crate::node::Node;
use crate::room::Room;
use crate::spans::OPERATION;
use crate::storage::Kept;

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(10);
const DESTROYS_AT_ONCE: usize = 8;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Kind {
    /// Restored from the manifest with this key, and stopped.
    Whole(String),
    /// A jail, a network slot, a disk device and, where it can wait for its snapshot, a VMM.
    Shell(Shape),
}

#[derive(Default)]
struct Line {
    demand: Demand,
    kept: Weak<Kept>,
    spares: VecDeque<(Instant, Spare)>,
}

impl Line {
    /// A task's group of rollouts comes once, and then the next image. So a template is hot only with its second wave.
    fn target(&self, kind: &Kind) -> usize {
        match kind {
            Kind::Whole(_) if self.kept.strong_count() == 0 => 0,
            Kind::Whole(_) => self.demand.reached_by(2),
            Kind::Shell(_) => self.demand.reached_by(1),
        }
    }
}

pub(crate) struct Spare {
    pub machine: Machine,
    pub restored: Option<Restored>,
}

pub(crate) struct Pool {
    size: usize,
    lines: Mutex<HashMap<Kind, Line>>,
    /// Starts that got a sandbox, a shell and nothing.
    takes: [AtomicU64; 3],
}

#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct PoolStatus {
    pub size: usize,
    pub sandboxes: usize,
    pub shells: usize,
    /// Of the creates and forks since the server started.
    pub sandboxes_taken: u64,
    pub shells_taken: u64,
    pub misses: u64,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { size, lines: Mutex::default(), takes: Default::default() }
    }

    /// Notes a start, and gives what suits it best. `is_shared` says that others may follow from the same state.
    pub fn take(&self, kept: &Arc<Kept>, is_shared: bool, asked: Instant) -> Option<Spare> {
        let manifest = kept.manifest();
        if self.size == 0 || manifest.memory.is_none() {
            return None;
        }
        let whole = is_shared.then(|| Kind::Whole(kept.key.clone()));
        let shell = manifest.drives.is_empty().then_some(Kind::Shell(manifest.shape));
        let mut lines = self.lines.lock();
        let spare = whole.into_iter().chain(shell).find_map(|kind| {
            let line = lines.entry(kind).or_default();
            line.kept = Arc::downgrade(kept);
            line.demand.note(asked);
            line.spares.pop_front().map(|(_, spare)| spare)
        });
        self.takes[spare.as_ref().map_or(2, |spare| usize::from(spare.restored.is_none()))]
            .fetch_add(1, Ordering::Relaxed);
        spare
    }

    /// Takes out those that are too many or too old. A guest's watchdogs would mind having been stopped for much longer.
    fn surplus(&self, is_wanted: bool) -> Vec<Spare> {
        let (mut surplus, now) = (Vec::new(), Instant::now());
        self.lines.lock().retain(|kind, line| {
            line.demand.forget_old(now);
            let too_many = line.spares.len().saturating_sub(if is_wanted { line.target(kind) } else { 0 });
            let too_old = line.spares.partition_point(|(made, _)| now - *made > REMEMBERED_FOR);
            surplus.extend(line.spares.drain(..too_many.max(too_old)).map(|(_, spare)| spare));
            line.demand.reached_by(1) > 0
        });
        surplus
    }

    /// At most `count`, from the line that is emptiest. Whole sandboxes come first, as they spare a shell too.
    fn next_orders(&self, count: usize) -> Vec<(Kind, Weak<Kept>)> {
        let lines = self.lines.lock();
        let room = self.size.saturating_sub(lines.values().map(|line| line.spares.len()).sum());
        let lacking = lines.iter().filter(|(kind, line)| line.spares.len() < line.target(kind));
        let rank = |(kind, line): &(&Kind, &Line)| {
            (matches!(kind, Kind::Shell(_)), line.spares.len() * 100 / line.target(kind))
        };
        let Some((kind, line)) = lacking.min_by_key(rank) else { return Vec::new() };
        vec![(kind.clone(), line.kept.clone()); count.min(room).min(line.target(kind) - line.spares.len())]
    }
}

impl Node {
    pub fn pool_status(&self) -> PoolStatus {
        let [sandboxes_taken, shells_taken, misses] =
            self.pool.takes.each_ref().map(|count| count.load(Ordering::Relaxed));
        let mut status =
            PoolStatus { size: self.pool.size, sandboxes_taken, shells_taken, misses, ..PoolStatus::default() };
        for (kind, line) in &*self.pool.lines.lock() {
            *if matches!(kind, Kind::Whole(_)) { &mut status.sandboxes } else { &mut status.shells } +=
                line.spares.len();
        }
        status
    }

    /// Starts nothing.
    pub(crate) fn new_machine(&self) -> Machine {
        Machine::new(&self.site, random_id(), CancellationToken::new()).limited(self.disk_rate)
    }

    /// Runs for ever, and makes nothing while a start is under way.
    pub(crate) async fn keep_pools(self: Arc<Self>) {
        let at_once = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2);
        loop {
            let is_wanted = !self.is_draining() && self.admission.gauge.room() == Room::Plenty;
            let destroy = async |spare: Spare| drop(spare.machine.destroy().await);
            stream::iter(self.pool.surplus(is_wanted)).for_each_concurrent(DESTROYS_AT_ONCE, destroy).await;
            let orders = self.pool.next_orders(if is_wanted && self.is_quiet() { at_once } else { 0 });
            if orders.is_empty() {
                tokio::time::sleep(INTERVAL).await;
            }
            let outcomes = join_all(orders.into_iter().map(|(kind, kept)| self.make_spare(kind, kept))).await;
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                tracing::warn!("cannot fill a pool: {}", error.for_log());
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    #[instrument(target = OPERATION, name = "prepare", skip_all)]
    async fn make_spare(&self, kind: Kind, kept: Weak<Kept>) -> Result<()> {
        let machine = self.new_machine();
        let restored = match (&kind, kept.upgrade()) {
            (Kind::Whole(_), Some(kept)) => Some(machine.restore_ahead(&kept).await?),
            (Kind::Whole(_), None) => return Ok(()),
            (Kind::Shell(shape), _) => machine.prepare(*shape).await.map(|()| None)?,
        };
        let spare = (Instant::now(), Spare { machine, restored });
        self.pool.lines.lock().entry(kind).or_default().spares.push_back(spare);
        Ok(())
    }
}
