//! The queue of captures, which keeps a batch of them from filling the host's memory or disk.
//!
//! Nothing tells beforehand how much of a guest's memory has changed, so each capture is charged all of it.

use tokio::sync::{Mutex, watch};

#[derive(Default)]
pub struct CaptureQueue {
    /// The capture that comes next holds this. The others wait for it in the order in which they came.
    next: Mutex<()>,
    charged: watch::Sender<u64>,
}

/// A capture counts against the space until this is dropped.
pub struct Charge {
    charged: watch::Sender<u64>,
    bytes: u64,
    pub has_waited: bool,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.charged.send_modify(|charged| *charged -= self.bytes);
    }
}

impl CaptureQueue {
    /// Waits until `bytes` fit into `space` beside the captures that are under way, or there are none.
    pub async fn charge<Space: Future<Output = u64>>(&self, bytes: u64, space: impl Fn() -> Space) -> Charge {
        let mut has_waited = self.next.try_lock().is_err();
        let (_next, mut changes) = (self.next.lock().await, self.charged.subscribe());
        loop {
            let ahead = *changes.borrow_and_update();
            if ahead == 0 || ahead + bytes <= space().await {
                self.charged.send_modify(|charged| *charged += bytes);
                return Charge { charged: self.charged.clone(), bytes, has_waited };
            }
            has_waited = true;
            let _ = changes.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn captures_begin_in_their_order_when_they_fit_and_one_that_never_fits_goes_alone() {
        let (queue, began) = (CaptureQueue::default(), Instant::now());
        let capture = async |bytes| {
            let (_charge, second) = (queue.charge(bytes, async || 10).await, began.elapsed().as_secs());
            sleep(Duration::from_secs(1)).await;
            second
        };
        assert_eq!(join_all([4, 4, 4, 30, 1, 9].map(capture)).await, [0, 0, 1, 2, 3, 3]);
        assert_eq!(*queue.charged.borrow(), 0);
    }
}
