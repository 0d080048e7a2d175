//! The queue of starts. They get their turns in the order in which they came, a few for each CPU.

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::spawn_owned;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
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
    turns: Turns,
}

impl StartQueue {
    pub fn new(remote: Arc<RemoteStorage>) -> Self {
        Self { remote, turns: Turns::new(aenv_host::cpu_count()) }
    }

    /// Fetches what the start is known to read, and waits for a turn, which lasts until the result is dropped. A start
    /// that waits for the store after all gives its turn up, so that it holds up no start whose data is cached.
    pub async fn wait(&self, manifest_ref: &ManifestRef) -> AbortOnDropHandle<()> {
        let (remote, manifest) = (self.remote.clone(), manifest_ref.manifest());
        stage!("prefetch", Box::pin(remote.prefetch(manifest_ref)));
        let turn = stage!("queue", self.turns.take());
        spawn_owned(async move {
            remote.stalled(&manifest).await;
            drop(turn);
        })
    }

    /// How many CPUs the starts leave to work that can wait. That is at most half of the host's.
    pub fn spare_cpus(&self) -> usize {
        self.turns.spare_cpus()
    }
}

struct Turns {
    free: Arc<Semaphore>,
    cpus: usize,
    /// When the last turn was given, and when the run of turns that it belongs to began.
    given: Mutex<(Instant, Instant)>,
}

impl Turns {
    fn new(cpus: usize) -> Self {
        let now = Instant::now();
        Self { free: Semaphore::new(STARTS_PER_CPU * cpus).into(), cpus, given: (now, now).into() }
    }

    async fn take(&self) -> OwnedSemaphorePermit {
        let turn = self.free.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (last, first) = &mut *self.given.lock();
        if last.elapsed() > GAP {
            *first = Instant::now();
        }
        *last = Instant::now();
        turn
    }

    /// A large host is rarely without a start, so it spares CPUs for as long as it has more of them than starts.
    fn spare_cpus(&self) -> usize {
        let ((last, first), starts) = (*self.given.lock(), STARTS_PER_CPU * self.cpus - self.free.available_permits());
        if starts == 0 && (last.elapsed() > GAP || first.elapsed() > LONG_RUN) {
            return self.cpus.div_ceil(2);
        }
        // One more CPU is left to the first commands of the last start.
        self.cpus.saturating_sub(starts + 1) / 2
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_large_host_spares_cpus_while_half_its_turns_are_free_and_a_small_one_only_when_it_is_quiet() {
        for (cpus, starts, during, just_after, later) in [(64, 8, 27, 31, 32), (64, 64, 0, 31, 32), (2, 1, 0, 0, 1)] {
            let turns = Turns::new(cpus);
            let taken = join_all((0..starts).map(|_| turns.take())).await;
            assert_eq!(turns.spare_cpus(), during);
            drop(taken);
            assert_eq!(turns.spare_cpus(), just_after);
            tokio::time::sleep(2 * GAP).await;
            assert_eq!(turns.spare_cpus(), later);
        }
    }
}
