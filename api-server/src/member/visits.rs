//! The requests under way for each sandbox, so that a move can let them end first and keep later ones waiting.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_millis(20);

#[derive(Default, Clone)]
pub struct Visits(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    counts: HashMap<String, usize>,
    moving: HashMap<String, Moving>,
}

#[derive(Default)]
struct Moving {
    /// Whether requests have to wait. Those that gateways sent before they heard do not.
    is_closed: bool,
    /// The gateways that have no such request on its way.
    cleared: HashSet<u64>,
}

/// Lasts until it is dropped.
pub struct Visit(Visits, String);

impl Visits {
    pub async fn begin(&self, id: String) -> Visit {
        loop {
            {
                let mut state = self.0.lock();
                if !state.moving.get(&id).is_some_and(|moving| moving.is_closed) {
                    *state.counts.entry(id.clone()).or_default() += 1;
                    return Visit(self.clone(), id);
                }
            }
            sleep(POLL).await;
        }
    }

    pub fn is_moving(&self, id: &str) -> bool {
        self.0.lock().moving.contains_key(id)
    }

    pub async fn begin_move(&self, id: &str) {
        // Another drain may be at it.
        while !self.try_move(id) {
            sleep(POLL).await;
        }
    }

    fn try_move(&self, id: &str) -> bool {
        let moving = &mut self.0.lock().moving;
        !moving.contains_key(id) && moving.insert(id.to_owned(), Moving::default()).is_none()
    }

    pub fn end_move(&self, id: &str) {
        self.0.lock().moving.remove(id);
    }

    pub fn clear(&self, id: &str, gateway: u64) {
        self.0.lock().moving.get_mut(id).map(|moving| moving.cleared.insert(gateway));
    }

    /// Returns when none is under way.
    pub async fn over(&self, id: &str) {
        while self.0.lock().counts.contains_key(id) {
            sleep(POLL).await;
        }
    }

    /// Waits for the requests that so many gateways have sent, and makes later ones wait for the end of the move.
    pub async fn let_end(&self, id: &str, gateways: usize, limit: Duration) {
        let ended = async {
            while self.0.lock().moving.get(id).is_some_and(|moving| moving.cleared.len() < gateways) {
                sleep(POLL).await;
            }
            self.over(id).await;
        };
        let _ = timeout(limit, ended).await;
        self.0.lock().moving.entry(id.to_owned()).or_default().is_closed = true;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let counts = &mut self.0.0.lock().counts;
        if let Some((id, count @ 2..)) = counts.remove_entry(&self.1) {
            counts.insert(id, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_move_waits_for_a_request_that_a_gateway_has_sent_however_late_it_arrives() {
        let visits = Visits::default();
        visits.begin_move("s").await;
        let mut ended = pin!(visits.let_end("s", 2, Duration::from_secs(3600)));
        let mut has_ended = async || timeout(3 * POLL, &mut ended).await.is_ok();
        visits.clear("s", 1);
        visits.clear("s", 1);
        assert!(!has_ended().await);
        let late = visits.begin("s".to_owned()).now_or_never().unwrap();
        visits.clear("s", 2);
        assert!(!has_ended().await);
        drop(late);
        ended.await;
        assert!(visits.begin("s".to_owned()).now_or_never().is_none());
    }
}
