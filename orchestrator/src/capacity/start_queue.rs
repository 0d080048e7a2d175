//! The queue of starts. They get their turns in the order in which they came, a few for each CPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_service::tasks::spawn_owned;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::model::stage;
use crate::storage::{ManifestRef, RemoteStorage};

/// More starts at once than this only slow each other, and the sandboxes that run already.
const STARTS_PER_CPU: usize = 2;
/// The time after a start that is left to the new sandbox's first commands.
const GAP: Duration = Duration::from_secs(2);
/// Starts that leave no such gap for this long are no burst, and other work gets the moments between them.
const LONG_RUN: Duration = Duration::from_secs(5);

pub struct StartQueue {
    remote: Arc<RemoteStorage>,
    free: Arc<Semaphore>,
    count: usize,
    /// When the last turn was given, and when the run of turns that it belongs to began.
    given: Mutex<(Instant, Instant)>,
}

impl StartQueue {
    pub fn new(remote: Arc<RemoteStorage>) -> Self {
        let (count, now) =
            (STARTS_PER_CPU * std::thread::available_parallelism().map_or(1, usize::from), Instant::now());
        Self { remote, free: Semaphore::new(count).into(), count, given: (now, now).into() }
    }

    /// Fetches what the start is known to read, and waits for a turn, which lasts until the result is dropped. A start
    /// that waits for the store after all gives its turn up, so that it holds up no start whose data is cached.
    pub async fn wait(&self, manifest_ref: &ManifestRef) -> AbortOnDropHandle<()> {
        let (remote, manifest) = (self.remote.clone(), manifest_ref.manifest());
        stage!("prefetch", Box::pin(remote.prefetch(manifest_ref)));
        let turn = stage!("queue", self.free.clone().acquire_owned());
        let (last, first) = &mut *self.given.lock();
        if last.elapsed() > GAP {
            *first = Instant::now();
        }
        *last = Instant::now();
        spawn_owned(async move {
            remote.stalled(&manifest).await;
            drop(turn);
        })
    }

    /// Whether work that can wait may have the CPU.
    pub fn is_quiet(&self) -> bool {
        let (last, first) = *self.given.lock();
        self.free.available_permits() == self.count && (last.elapsed() > GAP || first.elapsed() > LONG_RUN)
    }
}
