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
    /// What the capture of the largest guest that can be captured would take for a moment. That is how its memory is won back.
    capture_mib: AtomicU64,
}

impl MemoryGauge {
    pub fn new(reserve_mib: u64, read: impl Fn() -> (u64, u64) + Send + Sync + 'static) -> Self {
        Self { read: Box::new(read), reserve_mib, capture_mib: AtomicU64::new(0) }
    }

    /// Takes the private MiB of each guest, and the MiB that its capture would need. Nothing is kept free for a guest whose
    /// capture would not fit even if all others gave their memory back, because that would stop them all for nothing.
    pub fn set_guests(&self, guests: &[(u64, u64)]) {
        let without_guests = (self.read)().1 + guests.iter().map(|(private, _)| private).sum::<u64>();
        let possible =
            guests.iter().filter(|(private, capture)| private + capture + self.reserve_mib <= without_guests);
        self.capture_mib.store(possible.map(|(_, capture)| *capture).max().unwrap_or(0), Ordering::Relaxed);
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

#[test]
fn a_guest_that_is_too_large_to_capture_does_not_take_the_others_room() {
    let gauge = MemoryGauge::new(500, || (6000, 1800));
    gauge.set_guests(&[(3500, 3600), (300, 400)]);
    assert_eq!((gauge.kept_free(), gauge.pressure()), (900, MemoryPressure::Low));
    // This one fits once the others have given their memory back.
    gauge.set_guests(&[(1500, 1600), (1200, 1300), (1100, 1200)]);
    assert_eq!((gauge.kept_free(), gauge.pressure()), (2100, MemoryPressure::Critical));
}
