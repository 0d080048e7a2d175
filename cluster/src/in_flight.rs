//! The requests in flight for each sandbox, so that a move can let them end first and keep later ones waiting.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

const POLL: Duration = Duration::from_millis(20);

#[derive(Default, Clone)]
pub struct InFlight(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    counts: HashMap<String, usize>,
    moving: HashMap<String, Moving>,
}

#[derive(Default)]
struct Moving {
    /// New requests have to wait. This is set only once the requests that gateways sent earlier have arrived.
    is_closed: bool,
    /// The gateways that have heard of the move, and have no request for the sandbox in flight.
    quiesced: HashSet<u64>,
}

/// Counts a request as in flight until it is dropped.
pub struct RequestGuard(InFlight, String);

impl InFlight {
    /// Counts a request for the sandbox, after waiting for the end of a move that has shut requests out.
    pub async fn begin(&self, id: String) -> RequestGuard {
        loop {
            {
                let mut state = self.0.lock();
                if !state.moving.get(&id).is_some_and(|moving| moving.is_closed) {
                    *state.counts.entry(id.clone()).or_default() += 1;
                    return RequestGuard(self.clone(), id);
                }
            }
            sleep(POLL).await;
        }
    }

    pub fn is_moving(&self, id: &str) -> bool {
        self.0.lock().moving.contains_key(id)
    }

    pub async fn begin_move(&self, id: &str) {
        // Another drain may be moving the sandbox.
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

    /// Notes that a gateway has no more requests for this moving sandbox in flight.
    pub fn confirm_quiesced(&self, id: &str, gateway: u64) {
        self.0.lock().moving.get_mut(id).map(|moving| moving.quiesced.insert(gateway));
    }

    /// Returns when no request for the sandbox is in flight.
    pub async fn wait_until_idle(&self, id: &str) {
        while self.0.lock().counts.contains_key(id) {
            sleep(POLL).await;
        }
    }

    /// Waits for the requests that this many gateways have sent, and makes later ones wait for the end of the move.
    pub async fn quiesce(&self, id: &str, gateways: usize, limit: Duration) {
        let ended = async {
            while self.0.lock().moving.get(id).is_some_and(|moving| moving.quiesced.len() < gateways) {
                sleep(POLL).await;
            }
            self.wait_until_idle(id).await;
        };
        let _ = timeout(limit, ended).await;
        self.0.lock().moving.entry(id.to_owned()).or_default().is_closed = true;
    }
}

impl Drop for RequestGuard {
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
        let in_flight = InFlight::default();
        in_flight.begin_move("s").await;
        let mut ended = pin!(in_flight.quiesce("s", 2, Duration::from_secs(3600)));
        let mut has_ended = async || timeout(3 * POLL, &mut ended).await.is_ok();
        in_flight.confirm_quiesced("s", 1);
        in_flight.confirm_quiesced("s", 1);
        assert!(!has_ended().await);
        let late = in_flight.begin("s".to_owned()).now_or_never().unwrap();
        in_flight.confirm_quiesced("s", 2);
        assert!(!has_ended().await);
        drop(late);
        ended.await;
        assert!(in_flight.begin("s".to_owned()).now_or_never().is_none());
    }
}
