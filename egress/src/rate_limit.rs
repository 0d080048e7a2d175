//! Limits the rate of one guest's traffic.

use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The burst that an idle guest may send. It also keeps sleeps longer than the timer's tick.
const BURST: Duration = Duration::from_millis(100);

pub struct RateLimiter {
    bytes_per_second: Option<NonZeroU64>,
    /// The instant at which all bytes so far would have passed at the rate.
    caught_up_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        Self { bytes_per_second, caught_up_at: Instant::now().into() }
    }

    pub async fn throttle(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let now = Instant::now();
        let caught_up_at = {
            let mut caught_up_at = self.caught_up_at.lock();
            *caught_up_at = now.max(*caught_up_at) + Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
            *caught_up_at
        };
        if caught_up_at > now + BURST {
            tokio::time::sleep_until(caught_up_at - BURST / 2).await;
        }
    }
}
