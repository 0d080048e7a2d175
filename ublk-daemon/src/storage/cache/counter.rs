//! A count that many threads raise at once.

use std::sync::atomic::{AtomicU64, Ordering};

/// Each on a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Stripe(AtomicU64);

#[derive(Default)]
pub struct Tally([Stripe; 32]);

impl Tally {
    pub fn count(&self, chunk: u32) {
        self.0[chunk as usize % self.0.len()].0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|stripe| stripe.0.load(Ordering::Relaxed)).sum()
    }
}
