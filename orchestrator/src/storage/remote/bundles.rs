//! The chunks that a template's start reads: choosing their bundles, writing those, and fetching them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_proto::daemon::{BlobChunks, CHUNK_BYTES};
use aenv_service::tasks::spawn_background;
use aenv_store::BlobSource;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, try_join_all};

use super::RemoteStorage;
use super::supply::{DELIVERY_CHUNKS, bytes_of, runs};
use super::upload::read_blob;
use crate::concurrency::Pinned;
use crate::daemon::Daemon;
use crate::model::{Bundle, Manifest, Result, SnapshotError, StorageError};
use crate::storage::manifests::ManifestRef;

/// Fewer chunks of a shared blob than this are not worth a request of their own.
const MIN_SHARED_CHUNKS: usize = 16;
/// 256 MiB, as a bundle passes through the server's memory.
const MAX_CHUNKS: usize = 4096;
/// A burst of starts asks once whether their chunks are still cached.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// After this a start goes ahead, and fetches what it reads.
const PREFETCH_LIMIT: Duration = Duration::from_secs(20);

/// The bundles for a start that read `trace`. A blob that other templates may have too gets a bundle to itself, which
/// they take over from `known`; so one more template on a base adds only what it reads beyond the first.
pub fn plan_bundles(trace: Vec<BlobChunks>, shared: &HashSet<&String>, known: &[Pinned<Manifest>]) -> Vec<Bundle> {
    let bundle = |parts| Bundle { id: hex::encode(rand::random::<[u8; 16]>()), parts };
    let (mut bundles, mut own, mut room) = (Vec::new(), Vec::new(), MAX_CHUNKS);
    for BlobChunks { id, mut numbers } in trace {
        let is_of_it = |bundle: &&Bundle| matches!(&bundle.parts[..], [(only, _)] if *only == id);
        let earlier = known.iter().flat_map(|manifest| &manifest.bundles).find(is_of_it);
        if let Some(earlier) = earlier {
            let covered: HashSet<u32> = earlier.chunks().map(|(_, number)| number).collect();
            numbers.retain(|number| !covered.contains(number));
            bundles.push(earlier.clone());
        }
        numbers.truncate(room);
        room -= numbers.len();
        if earlier.is_none() && shared.contains(&id) && numbers.len() >= MIN_SHARED_CHUNKS {
            bundles.push(bundle(vec![(id, runs(&numbers))]));
        } else if !numbers.is_empty() {
            own.push((id, runs(&numbers)));
        }
    }
    bundles.extend((!own.is_empty()).then(|| bundle(own)));
    bundles
}

pub(super) struct BundleSource {
    daemon: Daemon,
    chunks: Vec<(String, u32)>,
}

impl BundleSource {
    pub fn new(daemon: Daemon, bundle: &Bundle) -> Self {
        Self { daemon, chunks: bundle.chunks().map(|(blob, number)| (blob.clone(), number)).collect() }
    }

    async fn copy(&self, range: Range<u64>) -> Result<Bytes> {
        let (first, mut data) = (range.start / CHUNK_BYTES, Vec::new());
        for (blob, number) in &self.chunks[first as usize..range.end.div_ceil(CHUNK_BYTES) as usize] {
            let mut chunk = read_blob(&self.daemon, blob, bytes_of(&(*number..number + 1), u64::MAX)).await?.data;
            chunk.resize(CHUNK_BYTES as usize, 0);
            data.append(&mut chunk);
        }
        let skipped = first * CHUNK_BYTES;
        Ok(Bytes::from(data).slice((range.start - skipped) as usize..(range.end - skipped) as usize))
    }
}

impl BlobSource for BundleSource {
    fn size(&self) -> u64 {
        self.chunks.len() as u64 * CHUNK_BYTES
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Bytes>> {
        self.copy(range).map(|copied| copied.map_err(io::Error::other)).boxed()
    }

    fn file(&self) -> BoxFuture<'_, Option<File>> {
        async { None }.boxed()
    }
}

impl RemoteStorage {
    /// Brings what a start will read into the cache. A failure costs only time.
    pub async fn prefetch(self: &Arc<Self>, manifest_ref: &ManifestRef) {
        let manifest = manifest_ref.manifest();
        if manifest.bundles.is_empty() {
            return;
        }
        let mut prefetched = manifest_ref.prefetched.lock().await;
        if prefetched.is_some_and(|when| when.elapsed() < TRUSTED_FOR) {
            return;
        }
        let outcome = tokio::time::timeout(PREFETCH_LIMIT, self.fetch_bundles(&manifest)).await;
        if let Err(error) = outcome.unwrap_or(Err(StorageError::StoreSilent(PREFETCH_LIMIT).into())) {
            tracing::warn!("a start goes ahead without its recorded chunks: {error}");
        }
        *prefetched = Some(Instant::now());
    }

    async fn fetch_bundles(self: &Arc<Self>, manifest: &Manifest) -> Result<()> {
        let bundles: Vec<_> = manifest.bundles.iter().filter(|bundle| self.blob(&bundle.id).is_some()).collect();
        let part = |(id, runs): &(String, Vec<Range<u32>>)| BlobChunks {
            id: id.clone(),
            numbers: runs.iter().cloned().flatten().collect(),
        };
        let lacking = self.lacking(bundles.iter().flat_map(|bundle| &bundle.parts).map(part).collect()).await?;
        let lacking: HashSet<(&String, u32)> =
            lacking.iter().flat_map(|chunks| chunks.numbers.iter().map(|number| (&chunks.id, *number))).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        // The first read that the bundles do not cover should cost one request, not two.
        let in_store = |id: &&String| self.blob(id).is_some_and(|blob| blob.registry.is_none());
        let (store, layers) = (self.store.clone(), manifest.stacks().flatten().filter(in_store).cloned());
        let layers: Vec<String> = layers.collect();
        spawn_background(
            "loading recipes",
            async move { join_all(layers.iter().map(|id| store.load_recipe(id))).await },
        );
        try_join_all(bundles.into_iter().map(|bundle| self.fetch_bundle(bundle, &lacking))).await.map(drop)
    }

    async fn fetch_bundle(&self, bundle: &Bundle, lacking: &HashSet<(&String, u32)>) -> Result<()> {
        let (places, wanted): (Vec<u32>, Vec<_>) =
            (0..).zip(bundle.chunks()).filter(|(_, chunk)| lacking.contains(chunk)).unzip();
        if places.is_empty() {
            return Ok(());
        }
        let ranges: Vec<_> = runs(&places).iter().map(|run| bytes_of(run, u64::MAX)).collect();
        let parts = self.store.read(&bundle.id, &ranges).await?;
        let mut by_blob: HashMap<&String, Vec<(u32, &[u8])>> = HashMap::new();
        let copies = parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES as usize));
        for ((blob, number), copy) in wanted.into_iter().zip(copies) {
            let range = bytes_of(&(number..number + 1), self.blob(blob).ok_or(SnapshotError::Lost)?.bytes);
            by_blob.entry(blob).or_default().push((number, &copy[..(range.end - range.start) as usize]));
        }
        let mut deliveries = Vec::new();
        for (blob, chunks) in by_blob {
            for batch in chunks.chunks(DELIVERY_CHUNKS) {
                let (numbers, data): (Vec<u32>, Vec<&[u8]>) = batch.iter().copied().unzip();
                deliveries.push(self.deliver(BlobChunks { id: blob.clone(), numbers }, data.concat()));
            }
        }
        try_join_all(deliveries).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::VmSize;

    #[test]
    fn a_second_template_takes_over_the_bundle_of_its_base() {
        let read = |id: &str, numbers: Range<u32>| BlobChunks { id: id.to_owned(), numbers: numbers.collect() };
        let contents =
            |bundle: &Bundle| bundle.chunks().map(|(id, number)| format!("{id}{number}")).collect::<Vec<_>>();
        let (base, small) = ("base".to_owned(), "small".to_owned());
        let shared = [&base, &small].into();

        let first = plan_bundles(vec![read("base", 0..20), read("small", 0..1), read("own", 4..5)], &shared, &[]);
        assert_eq!((first.len(), contents(&first[0]).len()), (2, 20));
        assert_eq!(contents(&first[1]), ["small0", "own4"]);

        let size = VmSize { cpu_count: 1, memory_mib: 1, disk_mib: 1 };
        let known = [Pinned::new(Manifest { bundles: first.clone(), ..Manifest::new(size, Default::default()) })];
        let second = plan_bundles(vec![read("base", 2..22), read("other", 0..1)], &shared, &known);
        assert_eq!(second[0], first[0]);
        assert_eq!(contents(&second[1]), ["base20", "base21", "other0"]);
    }
}
