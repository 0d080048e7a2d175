//! Whether one more sandbox may run, and draining a node so that none does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Error, Result};
use crate::node::Node;
use crate::sandbox::Pause;

/// Each holds a copy of its guest's changed memory for a moment.
const PAUSES_AT_ONCE: usize = 8;
const START_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Admission {
    seats: Arc<Semaphore>,
    seat_count: usize,
    reserve_mib: u64,
    draining: AtomicBool,
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Drained {
    pub paused: Vec<String>,
    /// The sandboxes that still run, or whose state is not yet as durable as was asked.
    pub failed: BTreeMap<String, Error>,
}

impl Admission {
    pub fn new(seat_count: usize, reserve_mib: u64) -> Self {
        Self { seats: Semaphore::new(seat_count).into(), seat_count, reserve_mib, draining: false.into() }
    }

    /// A place for a sandbox that runs already.
    pub fn seat_adopted(&self) -> Option<OwnedSemaphorePermit> {
        self.seats.clone().try_acquire_owned().ok()
    }

    /// A place for one that is about to start.
    pub fn seat(&self) -> Result<OwnedSemaphorePermit> {
        // Taken first, so that a drain either is seen here or sees this seat.
        let seat = self.seat_adopted().ok_or(Error::Full(self.seat_count))?;
        if self.draining.load(Ordering::SeqCst) {
            return Err(Error::Draining);
        }
        match available_mib() {
            Some(available) if available < self.reserve_mib => {
                Err(Error::ShortOfMemory { available, reserve: self.reserve_mib })
            }
            _ => Ok(seat),
        }
    }
}

fn available_mib() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

impl Node {
    pub fn is_draining(&self) -> bool {
        self.admission.draining.load(Ordering::SeqCst)
    }

    /// Lets sandboxes start again. Those that were paused stay so.
    pub fn reopen(&self) {
        self.admission.draining.store(false, Ordering::SeqCst);
    }

    /// Refuses starts until [`Node::reopen`] or a restart, pauses every sandbox, and waits until all that are paused
    /// are on disk, or in the store.
    pub async fn drain(&self, to_store: bool) -> Drained {
        self.admission.draining.store(true, Ordering::SeqCst);
        let mut drained = Drained::default();
        while self.is_draining() {
            let seated = self.admission.seat_count - self.admission.seats.available_permits();
            let mut running = self.sandboxes();
            running.retain(|info| !info.is_paused());
            let are_starting = seated > running.len();
            let ids = running.iter().map(|info| info.id.clone()).filter(|id| !drained.failed.contains_key(id));
            let pause = |id: String| async move {
                let outcome = async { self.sandbox(&id)?.pause(Pause::default()).await };
                (outcome.await, id)
            };
            let outcomes: Vec<_> =
                stream::iter(Vec::from_iter(ids)).map(pause).buffer_unordered(PAUSES_AT_ONCE).collect().await;
            if outcomes.is_empty() && !are_starting {
                break;
            }
            for (outcome, id) in outcomes {
                match outcome {
                    Ok(()) => drained.paused.push(id),
                    Err(Error::Paused(_) | Error::UnknownSandbox { .. }) => {}
                    Err(error) => drop(drained.failed.insert(id, error)),
                }
            }
            tokio::time::sleep(START_POLL).await;
        }
        let secure = |id: String| async move {
            let outcome = async { self.sandbox(&id)?.secure(to_store).await };
            outcome.await.err().filter(|error| !matches!(error, Error::UnknownSandbox { .. })).map(|error| (id, error))
        };
        let ids = Vec::from_iter(self.sandboxes().iter().map(|info| info.id.clone()));
        let failures: Vec<_> = stream::iter(ids).map(secure).buffer_unordered(PAUSES_AT_ONCE).collect().await;
        drained.failed.extend(failures.into_iter().flatten());
        drained
    }
}
