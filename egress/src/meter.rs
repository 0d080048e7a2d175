//! Holds one guest's traffic to a rate.

use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// What a silent guest saves up, which also keeps sleeps longer than the timer's tick.
const BURST: Duration = Duration::from_millis(100);

pub struct Meter {
    bytes_per_second: Option<NonZeroU64>,
    /// When all that has been spent is paid for.
    paid_at: Mutex<Instant>,
}

impl Meter {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { bytes_per_second, paid_at: Instant::now().into() }
    }

    pub async fn spend(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let now = Instant::now();
        let paid_at = {
            let mut paid_at = self.paid_at.lock();
            *paid_at = now.max(*paid_at) + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
            *paid_at
        };
        if paid_at > now + BURST {
            tokio::time::sleep_until(paid_at - BURST / 2).await;
        }
    }
}
