//! Whether one more sandbox may run: the node's limit, its memory, and the team's quota.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::memory::MemoryGauge;
use super::quota::QuotaReservations;
use crate::model::{CapacityError, Quota, Result, Team, VmSize};

pub struct Admission {
    permits: Arc<Semaphore>,
    pub(crate) max_sandboxes: usize,
    pub(crate) memory: MemoryGauge,
    pub(crate) reservations: QuotaReservations,
    is_draining: AtomicBool,
    quotas: RwLock<HashMap<Team, Quota>>,
    used: Arc<Mutex<HashMap<Team, Usage>>>,
}

/// Sandboxes, vCPUs and MiB.
type Usage = [u64; 3];

/// The right of one sandbox to run. It counts against the node's limit and the team's quota until it is dropped.
pub struct Permit {
    /// An adopted sandbox may have none, as it runs on even if the node's limit has been lowered.
    _of_the_node: Option<OwnedSemaphorePermit>,
    team: Team,
    usage: Usage,
    used: Arc<Mutex<HashMap<Team, Usage>>>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut used = self.used.lock();
        used.entry(self.team.clone()).or_default().iter_mut().zip(self.usage).for_each(|(sum, own)| *sum -= own);
    }
}

fn usage_of(size: VmSize) -> Usage {
    [1, size.cpu_count.into(), size.memory_mib.into()]
}

impl Admission {
    pub(crate) fn new(max_sandboxes: usize, memory: MemoryGauge) -> Self {
        let (reservations, is_draining, quotas, used) = Default::default();
        Self {
            permits: Semaphore::new(max_sandboxes).into(),
            max_sandboxes,
            memory,
            reservations,
            is_draining,
            quotas,
            used,
        }
    }

    /// A team that is left out has no quota.
    pub fn set_quotas(&self, quotas: HashMap<Team, Quota>) {
        *self.quotas.write() = quotas;
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::SeqCst)
    }

    /// Refuses starts until [`Self::reopen`] or a restart.
    pub fn close(&self) {
        self.is_draining.store(true, Ordering::SeqCst);
    }

    /// Lets sandboxes start again. Those that were paused stay paused.
    pub fn reopen(&self) {
        self.is_draining.store(false, Ordering::SeqCst);
    }

    pub(crate) fn quota(&self, team: &Team) -> Quota {
        self.quotas.read().get(team).copied().unwrap_or_default()
    }

    pub(crate) fn permits_in_use(&self) -> usize {
        self.max_sandboxes - self.permits.available_permits()
    }

    /// Admits a sandbox that is about to start.
    pub(crate) fn admit(&self, team: &Team, size: VmSize) -> Result<Permit> {
        self.check_size(team, Some(size.cpu_count), Some(size.memory_mib))?;
        // The permit comes first, so that either a drain is seen here or the drain sees this permit.
        let of_the_node =
            self.permits.clone().try_acquire_owned().map_err(|_| CapacityError::NodeFull(self.max_sandboxes))?;
        if self.is_draining() {
            return Err(CapacityError::Draining.into());
        }
        self.memory.require_room()?;
        let mut used = self.used.lock();
        let sums = used.entry(team.clone()).or_default();
        match self.exceeded(team, *sums, usage_of(size)) {
            Some((what, most)) => Err(CapacityError::TeamFull { team: team.clone(), what, most }.into()),
            None => Ok(self.count(sums, team, usage_of(size), Some(of_the_node))),
        }
    }

    /// Admits a sandbox that runs already, whatever the limits are now.
    pub(crate) fn admit_adopted(&self, team: &Team, size: VmSize) -> Permit {
        let of_the_node = self.permits.clone().try_acquire_owned().ok();
        self.count(self.used.lock().entry(team.clone()).or_default(), team, usage_of(size), of_the_node)
    }

    /// Refuses a size that could never fit. Clients queue on the other errors of [`Self::admit`], and would wait for ever.
    pub(crate) fn check_size(&self, team: &Team, cpu_count: Option<u32>, memory_mib: Option<u32>) -> Result<()> {
        let usage = [1, cpu_count.unwrap_or(0).into(), memory_mib.unwrap_or(0).into()];
        match self.exceeded(team, Usage::default(), usage) {
            Some((what, most)) => Err(CapacityError::OverQuota { team: team.clone(), what, most }.into()),
            None => Ok(()),
        }
    }

    fn count(&self, sums: &mut Usage, team: &Team, usage: Usage, of_the_node: Option<OwnedSemaphorePermit>) -> Permit {
        sums.iter_mut().zip(usage).for_each(|(sum, own)| *sum += own);
        Permit { _of_the_node: of_the_node, team: team.clone(), usage, used: self.used.clone() }
    }

    /// The quota that `usage` would exceed on top of `sums`, with its value.
    fn exceeded(&self, team: &Team, sums: Usage, usage: Usage) -> Option<(&'static str, u64)> {
        let quota = self.quota(team);
        let limits = [("sandboxes", quota.sandboxes), ("cpus", quota.cpus), ("memory_mb", quota.memory_mb)];
        let mut each = limits.into_iter().zip(sums.into_iter().zip(usage));
        each.find_map(|((what, most), (sum, own))| most.filter(|most| sum + own > *most).map(|most| (what, most)))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use rand::prelude::*;

    use super::*;
    use crate::model::Error;

    const RESERVE_MIB: u64 = 100;

    fn size(cpu_count: u32) -> VmSize {
        VmSize { cpu_count, memory_mib: 256, disk_mib: 64 }
    }

    /// A node for five sandboxes, with the MiB that its host has available.
    fn node(team: &Team, quota: Quota) -> (Admission, Arc<AtomicU64>) {
        let available = Arc::new(AtomicU64::new(1000));
        let read = available.clone();
        let admission = Admission::new(5, MemoryGauge::new(RESERVE_MIB, move || (1000, read.load(Ordering::Relaxed))));
        admission.set_quotas([(team.clone(), quota)].into());
        (admission, available)
    }

    #[test]
    fn each_check_refuses_by_name_and_keeps_nothing() {
        let team = Team::named("a").unwrap();
        let (admission, available) = node(&team, Quota { cpus: Some(4), ..Quota::default() });
        let _first = admission.admit(&team, size(3)).unwrap();
        let refusal = |cpu_count| {
            let error = admission.admit(&team, size(cpu_count)).err().unwrap();
            assert_eq!((admission.permits_in_use(), admission.used.lock()[&team]), (1, usage_of(size(3))));
            error
        };
        assert!(matches!(refusal(5), Error::Capacity(CapacityError::OverQuota { what: "cpus", .. })));
        assert!(matches!(refusal(2), Error::Capacity(CapacityError::TeamFull { what: "cpus", .. })));
        available.store(RESERVE_MIB - 1, Ordering::Relaxed);
        assert!(matches!(refusal(1), Error::Capacity(CapacityError::ShortOfMemory { .. })));
        admission.close();
        assert!(matches!(refusal(1), Error::Capacity(CapacityError::Draining)));
    }

    #[test]
    fn adopted_sandboxes_run_beyond_the_limits_and_count_against_them() {
        let team = Team::named("a").unwrap();
        let (admission, _) = node(&team, Quota { sandboxes: Some(1), ..Quota::default() });
        let mut adopted = Vec::from_iter((0..7).map(|_| admission.admit_adopted(&team, size(1))));
        assert!(matches!(admission.admit(&Team::Operator, size(1)), Err(Error::Capacity(CapacityError::NodeFull(5)))));
        adopted.truncate(1);
        assert!(matches!(admission.admit(&team, size(1)), Err(Error::Capacity(CapacityError::TeamFull { .. }))));
        adopted.clear();
        assert!(admission.admit(&team, size(1)).is_ok());
    }

    #[test]
    fn in_any_order_a_sandbox_is_admitted_exactly_when_it_fits() {
        let teams = [Team::named("a").unwrap(), Team::Operator];
        for seed in 0..200 {
            let (admission, available) =
                node(&teams[0], Quota { sandboxes: Some(3), cpus: Some(6), ..Quota::default() });
            let (mut rng, mut running) = (SmallRng::seed_from_u64(seed), Vec::<(usize, u32, Permit)>::new());
            for _ in 0..100 {
                match rng.random_range(0..12) {
                    0 => admission.close(),
                    1 | 2 => admission.reopen(),
                    3 => available.store(rng.random_range(0..4 * RESERVE_MIB), Ordering::Relaxed),
                    4..=6 if !running.is_empty() => drop(running.swap_remove(rng.random_range(0..running.len()))),
                    _ => {
                        let (team, cpus) = (rng.random_range(0..2), rng.random_range(1..=4));
                        let own = Vec::from_iter(running.iter().filter(|one| one.0 == team).map(|one| one.1));
                        let fits = running.len() < 5
                            && !admission.is_draining()
                            && available.load(Ordering::Relaxed) >= RESERVE_MIB
                            && (team == 1 || own.len() < 3 && own.iter().sum::<u32>() + cpus <= 6);
                        let permit = admission.admit(&teams[team], size(cpus)).ok();
                        assert_eq!(permit.is_some(), fits, "seed {seed}");
                        running.extend(permit.map(|permit| (team, cpus, permit)));
                    }
                }
                assert_eq!(admission.permits_in_use(), running.len(), "seed {seed}");
            }
        }
    }
}
