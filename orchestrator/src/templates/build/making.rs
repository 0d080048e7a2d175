//! Letting one node of a cluster make a cache entry while the others wait for it. If this goes wrong, work is only done twice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_service::tasks::spawn_background;
use aenv_store::{Record, Store};
use serde_json::json;
use tokio::sync::oneshot;

use super::{Builder, CACHE};
use crate::concurrency::KeyGuard;
use crate::model::random_id;
use crate::storage::SharedRecords;

const SIGN_INTERVAL: Duration = Duration::from_secs(5);
const GIVEN_UP_AFTER: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);

/// The right to make an entry.
pub struct Making {
    pub _on_this_node: KeyGuard,
    pub _in_the_cluster: Option<oneshot::Sender<()>>,
}

fn sign() -> Record {
    Record { blobs: Vec::new(), body: json!(random_id()) }
}

impl Builder {
    /// `Err` if another node is making it. Others wait until the result is dropped, and the entry is in the store.
    pub(super) async fn try_turn(&self, key: &str) -> Result<Option<oneshot::Sender<()>>, ()> {
        let (remote, marker) = (&self.context.remote, key.replacen(CACHE, "making", 1));
        if !self.records.is_in_cluster() || !matches!(self.cached(key).await, Ok(None)) {
            return Ok(None);
        }
        match remote.store.create_record(&marker, &sign()).await {
            Ok(true) => {
                let (turn, over) = oneshot::channel();
                spawn_background(
                    "making a cache entry",
                    keep_turn(remote.store.clone(), self.records.clone(), key.to_owned(), marker, over),
                );
                Ok(Some(turn))
            }
            Ok(false) => Err(()),
            Err(_) => Ok(None),
        }
    }

    pub(super) async fn turn(&self, key: &str) -> Option<oneshot::Sender<()>> {
        loop {
            if let Ok(turn) = self.try_turn(key).await {
                return turn;
            }
            self.wait_for_other_node(key).await;
        }
    }

    /// Returns when no node is making the entry any longer, or the store fails.
    pub(super) async fn wait_for_other_node(&self, key: &str) {
        let (store, marker) = (&self.context.remote.store, key.replacen(CACHE, "making", 1));
        let (mut last, mut since) = (None, Instant::now());
        loop {
            tokio::time::sleep(POLL).await;
            let Ok(Some(sign)) = store.record(&marker).await else { return };
            if last.replace(sign.clone()) != Some(sign) {
                since = Instant::now();
            } else if since.elapsed() > GIVEN_UP_AFTER {
                return drop(store.delete_record(&marker).await);
            }
        }
    }
}

async fn keep_turn(
    store: Store,
    records: Arc<SharedRecords>,
    key: String,
    marker: String,
    over: oneshot::Receiver<()>,
) {
    let mut published = std::pin::pin!(async {
        let _ = over.await;
        records.publish(&key).await
    });
    while tokio::time::timeout(SIGN_INTERVAL, &mut published).await.is_err() {
        let _ = store.put_record(&marker, &sign()).await;
    }
    let _ = store.delete_record(&marker).await;
}
