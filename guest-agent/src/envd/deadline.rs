//! The timeout of a call, which counts only while the guest runs.
//!
//! Firecracker lets the clock of a stopped guest run on. A plain timer would therefore fire as soon as a held guest
//! continues, and kill a command that has had no time to work.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// The timeout counts down in steps of at most this long.
const STEP: Duration = Duration::from_secs(1);
/// A step that ends this much too late had a stop in it, and does not count.
const MAX_LATENESS: Duration = Duration::from_secs(1);

/// All clones pass at the same moment. The default never does.
#[derive(Clone, Default)]
pub struct Deadline {
    passed: CancellationToken,
    _countdown: Option<Arc<AbortOnDropHandle<()>>>,
}

impl Deadline {
    pub fn after(mut left: Duration) -> Self {
        let passed = CancellationToken::new();
        let pass = passed.clone();
        let countdown = tokio::spawn(async move {
            while !left.is_zero() {
                let (step, began) = (left.min(STEP), Instant::now());
                sleep(step).await;
                let took = began.elapsed();
                if took <= step + MAX_LATENESS {
                    left = left.saturating_sub(took);
                }
            }
            pass.cancel();
        });
        Self { passed, _countdown: Some(AbortOnDropHandle::new(countdown).into()) }
    }

    pub fn has_passed(&self) -> bool {
        self.passed.is_cancelled()
    }

    pub async fn passed(&self) {
        self.passed.cancelled().await;
    }
}

#[tokio::test(start_paused = true)]
async fn time_in_which_the_guest_was_stopped_does_not_count() {
    for (stop, expected) in [(0, 5500), (100_000, 105_500)] {
        let (began, deadline) = (Instant::now(), Deadline::after(Duration::from_millis(5500)));
        sleep(Duration::from_millis(2001)).await;
        tokio::time::advance(Duration::from_millis(stop)).await;
        deadline.passed().await;
        assert!((expected..expected + 10).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
    }
}
