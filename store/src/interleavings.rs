//! Tests that stop one node before each of its requests in turn, while another node goes ahead.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tempfile::TempDir;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinHandle;

use crate::{BlobSource, Collection, Cut, Record, Result, Store, Upload, random_name};

const DATA: Bytes = Bytes::from_static(b"bytes that two blobs share");

pub struct Gate {
    allowed: AtomicUsize,
    reached: Notify,
    /// This semaphore has no permits. Closing it lets all requests through.
    barrier: Semaphore,
}

impl Default for Gate {
    fn default() -> Self {
        Self { allowed: usize::MAX.into(), reached: Notify::new(), barrier: Semaphore::new(0) }
    }
}

impl Gate {
    pub async fn pass(&self) {
        if self.allowed.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1)).is_err() {
            self.reached.notify_one();
            _ = self.barrier.acquire().await;
        }
    }
}

/// Work that has made some requests and waits before the next.
struct Paused {
    store: Store,
    /// The waiting task, or `None` if the work needed no further request.
    task: Option<JoinHandle<Result<()>>>,
}

impl Paused {
    async fn after<F>(requests: usize, store: &Store, work: impl FnOnce(Store) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        store.objects.gate.allowed.store(requests, Ordering::SeqCst);
        let mut task = tokio::spawn(work(store.clone()));
        let waits = tokio::select! {
            () = store.objects.gate.reached.notified() => true,
            result = &mut task => { result.unwrap().unwrap(); false }
        };
        Self { store: store.clone(), task: waits.then_some(task) }
    }

    /// Lets the work finish, and returns whether it had been waiting.
    async fn finish(self) -> bool {
        self.store.objects.gate.barrier.close();
        let Some(task) = self.task else { return false };
        task.await.unwrap().unwrap();
        true
    }
}

impl BlobSource for Bytes {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Bytes>> {
        async move { Ok(self.slice(range.start as usize..range.end as usize)) }.boxed()
    }

    fn file(&self) -> BoxFuture<'_, Option<File>> {
        async { None }.boxed()
    }
}

fn node(folder: &TempDir) -> Store {
    Store::open(folder.path().to_str().unwrap(), &random_name()).unwrap()
}

/// A store whose blob `old` is named by these records and no pin.
async fn store_with_old_blob(records: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let store = node(&folder);
    upload(store.clone(), "old").await.unwrap();
    for key in records {
        store.put_record(key, &record()).await.unwrap();
    }
    store.repin(HashSet::new).await.unwrap();
    folder
}

fn record() -> Record {
    Record { blobs: vec!["old".to_owned()], body: ().into() }
}

async fn upload(store: Store, id: &str) -> Result<()> {
    store.upload(id, Arc::new(DATA), Cut::ByContent).await
}

async fn collect(store: Store) -> Result<()> {
    store.collect(Collection::default()).await.map(drop)
}

async fn read(store: &Store, id: &str) -> Result<Bytes> {
    Ok(store.read(id, std::slice::from_ref(&(0..DATA.len() as u64))).await?.remove(0))
}

/// Calls `case` for every pair of stopping points. `case` returns which of the two were reached.
async fn for_all_stops(case: impl AsyncFn(usize, usize) -> (bool, bool)) {
    for work_stop in 0.. {
        let reached = join_all((0..24).map(|collector_stop| case(work_stop, collector_stop))).await;
        assert!(reached[0].1 && !reached[23].1, "the stops must cover a whole collection");
        if reached.iter().all(|(work, _)| !work) {
            return;
        }
    }
}

async fn upload_meets_collection(ids: &'static [&str]) {
    for_all_stops(async |upload_stop, collector_stop| {
        let mut reached = (false, false);
        for collector_first in [true, false] {
            let folder = store_with_old_blob(&[]).await;
            let (one, two) = (node(&folder), node(&folder));
            let uploader = Paused::after(upload_stop, &one, |store| async move {
                let upload = |id: &&str| Upload { id: id.to_string(), source: Arc::new(DATA), cut: Cut::ByContent };
                let uploads = Vec::from_iter(ids.iter().map(upload));
                store.upload_all(&uploads).await
            });
            let collector = Paused::after(collector_stop, &two, collect);
            if collector_first {
                let (collector, uploader) = (collector.await, uploader.await);
                reached.1 |= collector.finish().await;
                reached.0 |= uploader.finish().await;
            } else {
                let (uploader, collector) = (uploader.await, collector.await);
                reached.0 |= uploader.finish().await;
                reached.1 |= collector.finish().await;
            }
            for id in ids {
                let result = read(&node(&folder), id).await;
                assert_eq!(result.ok(), Some(DATA), "{id} at stops {upload_stop}, {collector_stop}, {collector_first}");
            }
        }
        reached
    })
    .await;
}

#[tokio::test]
async fn an_upload_that_shares_garbage_survives_its_collection() {
    upload_meets_collection(&["new"]).await;
}

#[tokio::test]
async fn a_blob_uploaded_again_survives_its_own_collection() {
    upload_meets_collection(&["old"]).await;
}

#[tokio::test]
async fn blobs_that_are_uploaded_together_all_survive_a_collection() {
    upload_meets_collection(&["new", "old"]).await;
}

#[tokio::test]
async fn an_upload_that_runs_at_any_point_of_a_collection_survives_the_next_too() {
    for id in ["old", "new"] {
        for stop in 0.. {
            let folder = store_with_old_blob(&[]).await;
            let reader = node(&folder);
            reader.load_recipe("old").await.unwrap();
            let collector = Paused::after(stop, &node(&folder), collect).await;
            upload(node(&folder), id).await.unwrap();
            let waited = collector.finish().await;
            collect(node(&folder)).await.unwrap();
            assert_eq!(read(&reader, id).await.ok(), Some(DATA), "{id} at stop {stop}, with a stale recipe");
            assert_eq!(read(&node(&folder), id).await.ok(), Some(DATA), "{id} at stop {stop}");
            if !waited {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_blob_that_moves_between_records_and_pins_is_never_condemned() {
    let relay = |store: Store| async move {
        store.pin(&["old".to_owned()]).await?;
        store.delete_record("first").await?;
        store.repin(|| HashSet::from(["old".to_owned(), "other".to_owned()])).await?;
        store.put_record("second", &record()).await?;
        store.repin(HashSet::new).await
    };
    for_all_stops(async |relay_stop, collector_stop| {
        let folder = store_with_old_blob(&["first"]).await;
        let mover = Paused::after(relay_stop, &node(&folder), relay).await;
        let collector = Paused::after(collector_stop, &node(&folder), collect).await;
        let reached = (mover.finish().await, collector.finish().await);
        assert!(!node(&folder).announced().await.unwrap().has_blob("old"), "stops {relay_stop}, {collector_stop}");
        reached
    })
    .await;
}

#[tokio::test]
async fn repin_keeps_a_pin_made_while_it_runs() {
    for stop in 0..3 {
        let folder = store_with_old_blob(&[]).await;
        let (store, ids) = (node(&folder), ["old".to_owned()]);
        store.pin(&ids).await.unwrap();
        let repin = Paused::after(stop, &store, |store| async move { store.repin(HashSet::new).await }).await;
        store.objects.gate.allowed.store(usize::MAX, Ordering::SeqCst);
        store.pin(&ids).await.unwrap();
        assert!(repin.finish().await);
        collect(node(&folder)).await.unwrap();
        assert_eq!(read(&node(&folder), "old").await.ok(), Some(DATA), "stop {stop}");
    }
}

#[tokio::test]
async fn a_collector_spares_the_pieces_of_an_upload_under_way() {
    let folder = TempDir::new().unwrap();
    let store = node(&folder);
    let before_recipe = Paused::after(5, &store, |store| upload(store, "new")).await;
    store.objects.gate.allowed.store(usize::MAX, Ordering::SeqCst);
    store.repin(HashSet::new).await.unwrap();
    let collected = node(&folder).collect(Collection::default()).await.unwrap();
    assert_eq!((collected.pieces, collected.kept_bytes), (0, DATA.len() as u64));
    assert!(before_recipe.finish().await);
}
