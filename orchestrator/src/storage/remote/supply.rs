//! Fetching the chunks that the daemon lacks. Nothing here waits for a sandbox's task or for the catalog.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_oci::ErrorKind;
use aenv_proto::daemon::{BlobChunks, CHUNK_BYTES, Cache, Chunks, Delivery, Empty, Failure};
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;

use super::RemoteStorage;
use crate::daemon::RETRY_INTERVAL;
use crate::model::{DaemonError, Error, Manifest, Result, SnapshotError};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const STALLED_AFTER: Duration = Duration::from_secs(1);
pub(super) const DELIVERY_CHUNKS: usize = 64;
const PARALLEL_DELIVERIES: usize = 16;

/// Groups ascending numbers into ranges of consecutive ones.
pub(super) fn runs(numbers: &[u32]) -> Vec<Range<u32>> {
    numbers.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1).collect()
}

pub(super) fn bytes_of(run: &Range<u32>, size: u64) -> Range<u64> {
    (u64::from(run.start) * CHUNK_BYTES).min(size)..(u64::from(run.end) * CHUNK_BYTES).min(size)
}

fn is_transient(error: &Error) -> bool {
    match error {
        Error::Store(error) => error.is_transient(),
        // An operator may yet mend the credentials.
        Error::Image(error) => matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Denied | ErrorKind::Io),
        Error::Daemon(DaemonError::Unreachable(_)) => true,
        _ => false,
    }
}

impl RemoteStorage {
    /// Answers the daemon's requests for chunks, and never returns.
    pub async fn supply(self: Arc<Self>) {
        loop {
            if let Err(error) = self.serve_wants().await {
                tracing::debug!("the daemon is not being supplied: {error}");
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn cache(&self) -> Result<Cache> {
        Ok(self.daemon.supply().describe_cache(Empty {}).await?.into_inner())
    }

    /// Fetches all that is not cached of these blobs. Returns their size, and about how much of it was fetched.
    pub async fn warm(&self, ids: Vec<String>) -> Result<(u64, u64)> {
        let sizes: Vec<_> = ids.into_iter().filter_map(|id| Some((self.blob(&id)?.bytes, id))).collect();
        let bytes = sizes.iter().map(|(bytes, _)| bytes).sum();
        if bytes > self.cache().await?.limit_bytes {
            return Err(Error::Invalid {
                what: "what is fetched whole",
                rule: "smaller than the cache; see --cache-mb",
            });
        }
        let whole =
            |(bytes, id): (u64, _)| BlobChunks { id, numbers: (0..bytes.div_ceil(CHUNK_BYTES) as u32).collect() };
        let mut batches = Vec::new();
        for BlobChunks { id, numbers } in self.lacking(sizes.into_iter().map(whole).collect()).await? {
            let batch = |numbers: &[u32]| BlobChunks { id: id.clone(), numbers: numbers.to_vec() };
            batches.extend(numbers.chunks(DELIVERY_CHUNKS).map(batch));
        }
        let fetched = batches.iter().map(|batch| batch.numbers.len() as u64 * CHUNK_BYTES).sum::<u64>().min(bytes);
        let fetches = stream::iter(batches).map(|batch| self.fetch(batch));
        fetches.buffer_unordered(PARALLEL_DELIVERIES).try_collect::<()>().await?;
        Ok((bytes, fetched))
    }

    pub(super) async fn lacking(&self, blobs: Vec<BlobChunks>) -> Result<Vec<BlobChunks>> {
        Ok(self.daemon.supply().lacking(Chunks { blobs }).await?.into_inner().blobs)
    }

    pub(super) async fn deliver(&self, chunks: BlobChunks, data: Vec<u8>) -> Result<()> {
        Ok(self.daemon.supply().deliver(Delivery { chunks: Some(chunks), data }).await.map(drop)?)
    }

    /// Serves one daemon until it goes away. The next daemon asks again for all that it needs.
    async fn serve_wants(self: &Arc<Self>) -> Result<()> {
        let patience = Duration::from_secs(self.cache().await?.wait_seconds.into());
        let (mut wants, mut serving) = (self.daemon.supply().wants(Empty {}).await?.into_inner(), JoinSet::new());
        while let Some(Chunks { blobs }) = wants.message().await? {
            while serving.try_join_next().is_some() {}
            for chunks in blobs {
                let remote = self.clone();
                serving.spawn(async move { remote.serve(chunks, patience).await });
            }
        }
        Ok(())
    }

    /// Returns once a read of one of its blobs has been waiting for a while.
    pub async fn stalled(&self, manifest: &Manifest) {
        let is_stalled = |fetch: Arc<(String, Instant)>| {
            fetch.1.elapsed() > STALLED_AFTER && manifest.blobs().any(|blob| *blob == fetch.0)
        };
        while !self.fetches.lock().iter().filter_map(Weak::upgrade).any(is_stalled) {
            tokio::time::sleep(STALLED_AFTER / 4).await;
        }
    }

    async fn serve(&self, chunks: BlobChunks, patience: Duration) {
        let under_way = Arc::new((chunks.id.clone(), Instant::now()));
        {
            let mut fetches = self.fetches.lock();
            fetches.retain(|fetch| fetch.strong_count() > 0);
            fetches.push(Arc::downgrade(&under_way));
        }
        if self.persist(chunks.clone(), patience).await.is_ok() {
            return;
        }
        // Most of them were asked for just in case, and one that is damaged must not take the others with it.
        let alone = async |number| {
            let chunk = BlobChunks { id: chunks.id.clone(), numbers: vec![number] };
            if let Err(error) = self.persist(chunk.clone(), patience).await {
                tracing::error!("cannot fetch chunk {number} of {}: {error}", chunks.id);
                self.report(chunk, &error, true).await;
            }
        };
        join_all(chunks.numbers.iter().copied().map(alone)).await;
    }

    /// Fails only for a cause that will not pass. Otherwise it tries until no read can still be waiting.
    async fn persist(&self, chunks: BlobChunks, patience: Duration) -> Result<()> {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            match self.fetch(chunks.clone()).await {
                Err(error) if is_transient(&error) => {
                    if pause == FIRST_PAUSE {
                        tracing::warn!("a read of {} has to wait: {error}", chunks.id);
                    }
                    self.report(chunks.clone(), &error, false).await;
                }
                outcome => return outcome,
            }
            if began.elapsed() > 2 * patience {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn report(&self, chunks: BlobChunks, error: &Error, permanent: bool) {
        let _ =
            self.daemon.supply().report(Failure { chunks: Some(chunks), cause: error.to_string(), permanent }).await;
    }

    async fn fetch(&self, chunks: BlobChunks) -> Result<()> {
        let blob = self.blob(&chunks.id).ok_or(SnapshotError::Lost)?;
        let ranges: Vec<_> = runs(&chunks.numbers).iter().map(|run| bytes_of(run, blob.bytes)).collect();
        let parts = match &blob.registry {
            Some((image, digest)) => {
                try_join_all(ranges.into_iter().map(|range| self.registries.read(image, digest, blob.confined, range)))
                    .await?
            }
            None => self.store.read(&chunks.id, &ranges).await?,
        };
        self.deliver(chunks, parts.concat()).await
    }
}
