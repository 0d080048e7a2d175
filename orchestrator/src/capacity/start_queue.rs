//! The queue of starts. They get their turns in the order in which they came, a few for each CPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::model::stage;
use crate::node::Node;
use crate::storage::ManifestRef;

/// More starts at once than this only make each of them slower, and the sandboxes that run already.
const STARTS_PER_CPU: usize = 2;
/// Left to the first commands of those that have just started.
const GAP: Duration = Duration::from_secs(2);
/// Starts that leave no such gap for this long are no burst, and other work gets the moments between them.
const LONG_RUN: Duration = Duration::from_secs(5);

pub(crate) struct StartQueue {
    free: Arc<Semaphore>,
    count: usize,
    /// When the last turn was given, and when the run of turns that it belongs to began.
    given: Mutex<(Instant, Instant)>,
}

impl StartQueue {
    pub fn new() -> Self {
        let (count, now) =
            (STARTS_PER_CPU * std::thread::available_parallelism().map_or(1, usize::from), Instant::now());
        Self { free: Semaphore::new(count).into(), count, given: (now, now).into() }
    }
}

impl Node {
    /// Fetches what the start is known to read, and waits for a CPU. A start that waits for the store after all gives
    /// its turn up, so that it holds up none whose data is cached.
    pub(crate) async fn turn_to_start(&self, manifest_ref: &ManifestRef) -> AbortOnDropHandle<()> {
        let (remote, manifest) = (self.context.remote.clone(), manifest_ref.manifest());
        stage!("prefetch", Box::pin(remote.prefetch(manifest_ref)));
        let turn = stage!("queue", self.turns.free.clone().acquire_owned());
        let (last, first) = &mut *self.turns.given.lock();
        if last.elapsed() > GAP {
            *first = Instant::now();
        }
        *last = Instant::now();
        AbortOnDropHandle::new(tokio::spawn(async move {
            remote.stalled(&manifest).await;
            drop(turn);
        }))
    }

    /// Whether work that can wait may have the CPU.
    pub(crate) fn is_quiet(&self) -> bool {
        let (last, first) = *self.turns.given.lock();
        self.turns.free.available_permits() == self.turns.count && (last.elapsed() > GAP || first.elapsed() > LONG_RUN)
    }
}
