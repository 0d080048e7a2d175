//! Whether one more sandbox may run, and draining a node so that none does.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_service::tasks::run_blocking;
use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::memory::MemoryGauge;
use super::quota::QuotaReservations;
use crate::model::{Error, Quota, Result, Team, VmSize};
use crate::node::Node;
use crate::sandbox::{Label, Pause};

/// Each holds a copy of its guest's changed memory for a moment.
const PAUSES_AT_ONCE: usize = 8;
const START_POLL: Duration = Duration::from_millis(50);

pub(crate) struct Admission {
    seats: Arc<Semaphore>,
    pub seat_count: usize,
    pub gauge: MemoryGauge,
    pub reservations: QuotaReservations,
    draining: AtomicBool,
    quotas: RwLock<HashMap<Team, Quota>>,
    used: Arc<Mutex<HashMap<Team, Load>>>,
}

/// Sandboxes, vCPUs and MiB.
type Load = [u64; 3];

/// The place of a running sandbox, on the node and in its team's quota.
pub(crate) struct Permit {
    /// An adopted sandbox runs even if the node's limit has been lowered.
    _permit: Option<OwnedSemaphorePermit>,
    team: Team,
    load: Load,
    used: Arc<Mutex<HashMap<Team, Load>>>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut used = self.used.lock();
        used.entry(self.team.clone()).or_default().iter_mut().zip(self.load).for_each(|(sum, own)| *sum -= own);
    }
}

fn load_of(size: VmSize) -> Load {
    [1, size.cpu_count.into(), size.memory_mib.into()]
}

#[derive(Debug, Default)]
pub struct Drained {
    pub paused: Vec<String>,
    /// The sandboxes that still run, or whose state is not yet as durable as was asked.
    pub failed: BTreeMap<String, Error>,
}

impl Admission {
    pub fn new(seat_count: usize, reserve_mib: u64) -> Self {
        let (reservations, draining, quotas, used) = Default::default();
        Self {
            seats: Semaphore::new(seat_count).into(),
            seat_count,
            gauge: MemoryGauge::new(reserve_mib),
            reservations,
            draining,
            quotas,
            used,
        }
    }

    pub fn quota(&self, team: &Team) -> Quota {
        self.quotas.read().get(team).copied().unwrap_or_default()
    }

    /// A place for a sandbox that runs already.
    pub fn seat_adopted(&self, team: &Team, size: VmSize) -> Permit {
        let permit = self.seats.clone().try_acquire_owned().ok();
        self.count(self.used.lock().entry(team.clone()).or_default(), team, load_of(size), permit)
    }

    fn count(&self, sums: &mut Load, team: &Team, load: Load, permit: Option<OwnedSemaphorePermit>) -> Permit {
        sums.iter_mut().zip(load).for_each(|(sum, own)| *sum += own);
        Permit { _permit: permit, team: team.clone(), load, used: self.used.clone() }
    }

    /// The quota that `load` would exceed on top of `sums`.
    fn exceeded(&self, team: &Team, sums: Load, load: Load) -> Option<(&'static str, u64)> {
        let quota = self.quota(team);
        let limits = [("sandboxes", quota.sandboxes), ("cpus", quota.cpus), ("memory_mb", quota.memory_mb)];
        let mut each = limits.into_iter().zip(sums.into_iter().zip(load));
        each.find_map(|((what, most), (sum, own))| most.filter(|most| sum + own > *most).map(|most| (what, most)))
    }

    /// Clients queue on the errors of [`Self::seat`], and would wait for ever for a sandbox that cannot fit.
    pub fn check_size(&self, team: &Team, cpu_count: Option<u32>, memory_mib: Option<u32>) -> Result<()> {
        let load = [1, cpu_count.unwrap_or(0).into(), memory_mib.unwrap_or(0).into()];
        match self.exceeded(team, Load::default(), load) {
            Some((what, most)) => Err(Error::OverQuota { team: team.clone(), what, most }),
            None => Ok(()),
        }
    }

    /// A place for one that is about to start.
    pub fn seat(&self, team: &Team, size: VmSize) -> Result<Permit> {
        self.check_size(team, Some(size.cpu_count), Some(size.memory_mib))?;
        let (permit, mut used) = (self.permit()?, self.used.lock());
        let sums = used.entry(team.clone()).or_default();
        match self.exceeded(team, *sums, load_of(size)) {
            Some((what, most)) => Err(Error::TeamFull { team: team.clone(), what, most }),
            None => Ok(self.count(sums, team, load_of(size), Some(permit))),
        }
    }

    fn permit(&self) -> Result<OwnedSemaphorePermit> {
        // Taken first, so that a drain either is seen here or sees this seat.
        let seat = self.seats.clone().try_acquire_owned().map_err(|_| Error::Full(self.seat_count))?;
        if self.draining.load(Ordering::SeqCst) {
            return Err(Error::Draining);
        }
        self.gauge.require_room().map(|()| seat)
    }
}

impl Node {
    /// A team that is left out has no quota.
    pub fn set_quotas(&self, quotas: HashMap<Team, Quota>) {
        *self.admission.quotas.write() = quotas;
    }

    pub async fn create_volume(&self, team: Team, name: String) -> Result<aenv_volumes::VolumeInfo> {
        let (volumes, most) = (self.volumes().clone(), self.admission.quota(&team).volumes);
        let existing = || std::future::ready(Ok(volumes.list(team.as_str()).len()));
        let reserved = self.admission.reservations.reserve(&team, "volumes", most, existing).await?;
        run_blocking(move || {
            let _reserved = reserved;
            Ok(volumes.create(team.as_str(), &name)?)
        })
        .await
    }

    pub fn is_draining(&self) -> bool {
        self.admission.draining.load(Ordering::SeqCst)
    }

    /// Whether a sandbox that does not run yet has been admitted.
    pub fn has_starts(&self) -> bool {
        self.admission.seat_count - self.admission.seats.available_permits() > self.index.count(&Label::Paused(false))
    }

    /// Refuses starts until [`Node::reopen`] or a restart.
    pub fn close(&self) {
        self.admission.draining.store(true, Ordering::SeqCst);
    }

    /// Lets sandboxes start again. Those that were paused stay so.
    pub fn reopen(&self) {
        self.admission.draining.store(false, Ordering::SeqCst);
    }

    /// Refuses starts until [`Node::reopen`] or a restart, pauses every sandbox, and waits until all that are paused
    /// are on disk, or in the store.
    pub async fn drain(&self, to_store: bool) -> Drained {
        self.close();
        let mut drained = Drained::default();
        while self.is_draining() {
            let are_starting = self.has_starts();
            let running = Vec::from_iter(self.index.with(&Label::Paused(false)).iter().map(|sandbox| sandbox.info()));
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
