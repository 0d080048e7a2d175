//! How much memory the host has left, by what is really in use.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::model::{CapacityError, Result};

/// Reclaiming begins this part of the host's memory above the reserve, and at least one more reserve.
const MARGIN_PART: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryPressure {
    Low,
    /// Pools are emptied, and guests count as idle much sooner.
    High,
    /// Guests are stopped, and none starts.
    Critical,
}

pub(crate) struct MemoryGauge {
    /// Gives the host's total and available MiB.
    read: Box<dyn Fn() -> (u64, u64) + Send + Sync>,
    reserve_mib: u64,
    /// What the capture of the largest guest would take for a moment. That is how its memory is won back.
    capture_mib: AtomicU64,
}

/// The host's total and available MiB.
pub(crate) fn host_memory() -> (u64, u64) {
    let report = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let mib = |name| aenv_host::parse_stat(&report, name).unwrap_or(u64::MAX) >> 10;
    (mib("MemTotal:"), mib("MemAvailable:"))
}

impl MemoryGauge {
    pub fn new(reserve_mib: u64, read: impl Fn() -> (u64, u64) + Send + Sync + 'static) -> Self {
        Self { read: Box::new(read), reserve_mib, capture_mib: AtomicU64::new(0) }
    }

    pub fn set_capture_mib(&self, mib: u64) {
        self.capture_mib.store(mib, Ordering::Relaxed);
    }

    pub fn kept_free(&self) -> u64 {
        self.reserve_mib + self.capture_mib.load(Ordering::Relaxed)
    }

    pub fn pressure(&self) -> MemoryPressure {
        let (total, available) = (self.read)();
        match available.checked_sub(self.kept_free()) {
            None => MemoryPressure::Critical,
            Some(spare) if spare < self.reserve_mib.max(total / MARGIN_PART) => MemoryPressure::High,
            Some(_) => MemoryPressure::Low,
        }
    }

    pub fn require_room(&self) -> Result<()> {
        let ((_, available), reserve) = ((self.read)(), self.kept_free());
        if available < reserve { Err(CapacityError::ShortOfMemory { available, reserve }.into()) } else { Ok(()) }
    }
}
