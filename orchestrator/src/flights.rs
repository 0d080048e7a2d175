//! Doing a thing once for all who want it at the same time.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::error::{Error, Result};

pub type Held = OwnedMutexGuard<()>;

/// A lock for every key.
#[derive(Default)]
pub struct Locks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    pub async fn lock(&self, key: &str) -> Held {
        self.of(key).lock_owned().await
    }

    pub fn try_lock(&self, key: &str) -> Option<Held> {
        self.of(key).try_lock_owned().ok()
    }

    fn of(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        locks.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lock = Arc::default();
            locks.insert(key.to_owned(), Arc::downgrade(&lock));
            lock
        })
    }
}

type Flight<T> = Shared<BoxFuture<'static, std::result::Result<T, Arc<Error>>>>;

/// Work under way, by key. Those who join it share its outcome, a failure too.
pub struct Flights<T>(Arc<Mutex<HashMap<String, Flight<T>>>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + Sync + 'static> Flights<T> {
    /// The work runs to its end even if every caller stops waiting.
    pub async fn join(&self, key: String, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let flights = self.0.clone();
        let begin = |key: &String| {
            let key = key.clone();
            let task = tokio::spawn(async move {
                let outcome = tokio::spawn(work).await.unwrap_or(Err(Error::Stopped));
                flights.lock().remove(&key);
                outcome
            });
            task.map(|outcome| outcome.unwrap_or(Err(Error::Stopped)).map_err(Arc::new)).boxed().shared()
        };
        let flight = self.0.lock().entry(key).or_insert_with_key(begin).clone();
        flight.await.map_err(Error::Shared)
    }
}

/// For work that blocks. A panic in it goes on here.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[tokio::test]
    async fn callers_share_one_failure_and_a_later_one_tries_again() {
        let (flights, runs) = (Flights::<()>::default(), Arc::new(AtomicUsize::new(0)));
        let call = || {
            let runs = runs.clone();
            flights.join("key".to_owned(), async move {
                runs.fetch_add(1, Ordering::Relaxed);
                Err(Error::Lost)
            })
        };
        let (first, second) = tokio::join!(call(), call());
        assert!([first, second].iter().all(|outcome| matches!(outcome.as_ref().unwrap_err().root(), Error::Lost)));
        assert_eq!(runs.load(Ordering::Relaxed), 1);
        assert!(call().await.is_err());
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }
}
