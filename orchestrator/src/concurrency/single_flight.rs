//! Doing a thing once for all who want it at the same time.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_service::tasks::{catch_panic, spawn_background};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::model::{Error, Result, VmError};

type Flight<T> = Shared<BoxFuture<'static, std::result::Result<T, Arc<Error>>>>;

/// Work under way, by key. Those who join it share its outcome, a failure too.
pub struct SingleFlight<T>(Arc<Mutex<HashMap<String, Flight<T>>>>);

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    /// The work runs to its end even if every caller stops waiting.
    pub async fn join(&self, key: String, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let flights = self.0.clone();
        let begin = |key: &String| {
            let key = key.clone();
            let (done, outcome) = oneshot::channel();
            spawn_background("shared work", async move {
                let outcome = catch_panic(work).await.unwrap_or_else(|panic| Err(Error::Panicked(panic)));
                flights.lock().remove(&key);
                done.send(outcome).is_ok()
            });
            outcome.map(|outcome| outcome.unwrap_or(Err(VmError::Stopped.into())).map_err(Arc::new)).boxed().shared()
        };
        let flight = self.0.lock().entry(key).or_insert_with_key(begin).clone();
        flight.await.map_err(Error::Shared)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::model::SnapshotError;

    #[tokio::test]
    async fn callers_share_one_failure_and_a_later_one_tries_again() {
        let (flights, runs) = (SingleFlight::<()>::default(), Arc::new(AtomicUsize::new(0)));
        let call = || {
            let runs = runs.clone();
            flights.join("key".to_owned(), async move {
                runs.fetch_add(1, Ordering::Relaxed);
                Err(SnapshotError::Lost.into())
            })
        };
        let (first, second) = tokio::join!(call(), call());
        assert!(
            [first, second]
                .iter()
                .all(|outcome| matches!(outcome.as_ref().unwrap_err().root(), Error::Snapshot(SnapshotError::Lost)))
        );
        assert_eq!(runs.load(Ordering::Relaxed), 1);
        assert!(call().await.is_err());
        assert_eq!(runs.load(Ordering::Relaxed), 2);
    }
}
