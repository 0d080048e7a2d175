//! A counter that many threads increment at once without contention.

use std::sync::atomic::{AtomicU64, Ordering};

/// One part of the count, on a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Stripe(AtomicU64);

#[derive(Default)]
pub struct StripedCounter([Stripe; 32]);

impl StripedCounter {
    pub fn increment(&self, chunk: u32) {
        self.0[chunk as usize % self.0.len()].0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.0.load(Ordering::Relaxed)).sum()
    }
}
