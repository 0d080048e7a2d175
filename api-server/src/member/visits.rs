//! The requests under way for each sandbox, so that a move can let them end first and keep later ones waiting.

use std::collections::HashMap;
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
    /// With whether requests have to wait. Those that gateways sent before they heard do not.
    moving: HashMap<String, bool>,
}

/// Lasts until it is dropped.
pub struct Visit(Visits, String);

impl Visits {
    pub async fn begin(&self, id: String) -> Visit {
        loop {
            {
                let mut state = self.0.lock();
                if state.moving.get(&id) != Some(&true) {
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
        !moving.contains_key(id) && moving.insert(id.to_owned(), false).is_none()
    }

    pub fn end_move(&self, id: &str) {
        self.0.lock().moving.remove(id);
    }

    pub async fn let_end(&self, id: &str, limit: Duration) {
        let ended = async {
            while self.0.lock().counts.contains_key(id) {
                sleep(POLL).await;
            }
        };
        let _ = timeout(limit, ended).await;
        self.0.lock().moving.insert(id.to_owned(), true);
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
