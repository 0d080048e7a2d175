//! The reports that a guest sends to its node on its own. It may lie or flood, so their size and rate are limited.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Duration, Instant};

const MAX_REPORT_BYTES: usize = 256;
/// The most reports in one period. Further ones are dropped.
const MAX_REPORTS: usize = 10;
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Reports {
    state: Mutex<State>,
    arrived: Notify,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<String>,
    recent: VecDeque<Instant>,
}

impl Reports {
    pub(crate) fn add(&self, datagram: &[u8]) {
        let mut state = self.state.lock();
        state.recent.retain(|time| time.elapsed() < PERIOD);
        if datagram.len() <= MAX_REPORT_BYTES && state.recent.len().max(state.waiting.len()) < MAX_REPORTS {
            state.recent.push_back(Instant::now());
            state.waiting.push_back(String::from_utf8_lossy(datagram).replace(char::is_control, ""));
            self.arrived.notify_one();
        }
    }

    /// Waits for the next report. It is safe to cancel.
    pub async fn next(&self) -> String {
        loop {
            if let Some(report) = self.state.lock().waiting.pop_front() {
                return report;
            }
            self.arrived.notified().await;
        }
    }
}
