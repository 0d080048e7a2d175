use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::*;

const MIB: u64 = 1 << 20;
/// Longer than any test that passes.
pub const NEVER: Duration = Duration::from_secs(120);

pub fn noise(len: usize) -> Vec<u8> {
    let seed = rand::random::<u64>();
    let mut data = vec![0; len.next_multiple_of(8)];
    for (word, at) in data.as_chunks_mut().0.iter_mut().zip(seed >> 1..) {
        *word = at.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    data.truncate(len);
    data
}

pub fn deliver(cache: &Cache, id: &BlobId, data: &[u8], numbers: impl IntoIterator<Item = u32>) {
    let numbers: Vec<u32> = numbers.into_iter().collect();
    let chunks: Vec<_> = numbers.iter().map(|&number| data.chunks(CHUNK).nth(number as usize).unwrap()).collect();
    cache.deliver(id, Some(data.len() as u64), &numbers, &chunks.concat()).unwrap();
}

/// Runs `work` while a server supplies these blobs, and also returns the requests that it got.
pub fn supplied<T>(cache: &Cache, blobs: &[(&BlobId, &[u8])], work: impl FnOnce() -> T) -> (T, Vec<Vec<u32>>) {
    let mut fetches = cache.subscribe();
    thread::scope(|scope| {
        let server = scope.spawn(move || {
            let serve = |keys: Vec<Key>| {
                for keys in keys.chunk_by(|a, b| a.blob == b.blob) {
                    let (id, data) = blobs.iter().find(|(id, _)| id.bytes() == keys[0].blob).unwrap();
                    deliver(cache, id, data, keys.iter().map(|key| key.number));
                }
                keys.iter().map(|key| key.number).collect()
            };
            std::iter::from_fn(|| fetches.blocking_recv()).map(serve).collect()
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        drop(cache.subscribe());
        (outcome.unwrap(), server.join().unwrap())
    })
}

struct Remote {
    id: BlobId,
    blob: Blob,
    data: Vec<u8>,
}

impl Remote {
    /// Its last chunk is short.
    fn new(chunks: usize) -> Self {
        let (id, data) = (BlobId::fresh(), noise(chunks * CHUNK - 1000));
        Self { blob: Blob::new(&id, data.len() as u64), id, data }
    }

    fn read(&self, cache: &Cache, range: Range<usize>) -> io::Result<()> {
        let mut found = vec![0; range.len()];
        cache.read(self.blob, &mut found, range.start as u64, PageCache::Keep)?;
        assert!(found == self.data[range], "wrong bytes");
        Ok(())
    }

    fn read_chunk(&self, cache: &Cache, number: u32) -> io::Result<()> {
        let start = number as usize * CHUNK;
        self.read(cache, start..start + self.blob.chunk_len(number))
    }

    fn deliver(&self, cache: &Cache, numbers: impl IntoIterator<Item = u32>) {
        deliver(cache, &self.id, &self.data, numbers);
    }

    /// Returns the chunks that can be read locally. Reading them marks them as used.
    fn readable(&self, cache: &Cache) -> Vec<u32> {
        let is_here =
            |number: &u32| ReadContext::default().run(OnMiss::Fail, || self.read_chunk(cache, *number)).is_ok();
        (0..self.blob.chunks()).filter(is_here).collect()
    }
}

fn open(limit: u64, timeout: Duration) -> (tempfile::TempDir, Cache) {
    let dir = tempfile::tempdir().unwrap();
    let cache = Cache::open(dir.path(), limit, timeout).unwrap();
    (dir, cache)
}

fn on_disk(dir: &Path) -> u64 {
    fs::read_dir(dir.join("v2")).unwrap().map(|file| file.unwrap().metadata().unwrap().blocks() * 512).sum()
}

fn next(fetches: &mut UnboundedReceiver<Vec<Key>>) -> Vec<u32> {
    fetches.blocking_recv().unwrap().iter().map(|key| key.number).collect()
}

#[test]
fn many_readers_get_the_right_bytes_from_a_cache_that_is_far_too_small_or_keeps_nothing() {
    let remote = Remote::new(100);
    for limit in [MIB, 200 << 10, 0] {
        let (dir, cache) = open(limit, NEVER);
        let reader = || {
            for _ in 0..40 {
                let start = rand::random_range(0..remote.data.len());
                let end = remote.data.len().min(start + rand::random_range(0..4 * CHUNK));
                remote.read(&cache, start..end).unwrap();
            }
        };
        let readers = || thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(reader))));
        supplied(&cache, &[(&remote.id, &remote.data)], readers);
        assert!(on_disk(dir.path()) <= limit && cache.describe().used_bytes <= limit);
        assert!(
            remote.read(&cache, 0..0).is_ok()
                && cache.read(remote.blob, &mut [0; 2], remote.blob.size - 1, PageCache::Keep).is_err()
        );
    }
}

#[test]
fn what_is_used_outlasts_what_is_not_and_what_is_only_copied_in() {
    let ((_dir, cache), remote, copied) = (open(MIB, NEVER), Remote::new(100), Remote::new(40));
    remote.deliver(&cache, 0..16);
    for number in 16..100 {
        cache.retain_missing(remote.blob, &mut vec![5]);
        remote.deliver(&cache, [number]);
    }
    let used = remote.readable(&cache);
    assert!(used.len() == 15 && used[0] == 5 && used[1] > 80, "{used:?}");

    let read = |chunk: &mut [u8], offset| overlaybd::Source::read_exact_at(&copied.data, chunk, offset);
    cache.copy_in(copied.blob, read, PageCache::Keep);
    assert_eq!((remote.readable(&cache), copied.readable(&cache)), (used, vec![]));
    cache.forget(remote.blob);
    cache.copy_in(
        copied.blob,
        |chunk, at| if at == 0 { Err(io::Error::other("bad")) } else { read(chunk, at) },
        PageCache::Evict,
    );
    assert_eq!(copied.readable(&cache), (1..12).chain(36..40).collect::<Vec<_>>());
}

#[test]
fn damage_to_either_file_is_a_miss() {
    let ((dir, cache), remote) = (open(MIB, NEVER), Remote::new(4));
    remote.deliver(&cache, 0..4);
    let file = |name| File::options().write(true).open(dir.path().join("v2").join(name)).unwrap();
    file("chunks").write_all_at(&[0; 4096], 8192).unwrap();
    file("headers").write_all_at(b"damaged!", 152 + 40).unwrap();
    file("chunks").set_len(3 * CHUNK_BYTES + 5).unwrap();
    let (_, requests) =
        supplied(&cache, &[(&remote.id, &remote.data)], || remote.read(&cache, 0..remote.data.len()).unwrap());
    assert_eq!((requests, remote.readable(&cache)), (vec![vec![0, 1, 3]], vec![0, 1, 2, 3]));
}

#[test]
fn it_outlives_its_daemon_and_a_change_of_its_limit_but_what_was_forgotten_does_not() {
    let ((dir, cache), kept, forgotten) = (open(4 * MIB, NEVER), Remote::new(30), Remote::new(30));
    kept.deliver(&cache, 0..30);
    forgotten.deliver(&cache, 0..30);
    cache.forget(forgotten.blob);
    assert!(on_disk(dir.path()) < 2 * MIB);
    for (limit, chunks) in [(4 * MIB, 30), (8 * MIB, 30), (MIB, 15), (4 * MIB, 15)] {
        let cache = Cache::open(dir.path(), limit, NEVER).unwrap();
        assert!(!cache.holds(forgotten.blob, 0..1) && on_disk(dir.path()) <= limit);
        assert_eq!(kept.readable(&cache), Vec::from_iter(0..chunks));
    }
    let cache = Cache::open(dir.path(), MIB, NEVER).unwrap();
    cache.reclaim(10 * CHUNK_BYTES);
    assert!(kept.readable(&cache).len() == 5 && on_disk(dir.path()) < 6 * CHUNK_BYTES);
}

#[test]
fn one_fetch_serves_all_who_wait_even_if_nothing_can_be_kept() {
    let ((_dir, cache), remote) = (open(0, NEVER), Remote::new(8));
    let (mut fetches, asked) = (cache.subscribe(), AtomicUsize::new(0));
    let reader = || {
        let mut read_context = ReadContext::default();
        let first = read_context.run(OnMiss::Fetch, || remote.read_chunk(&cache, 2));
        if asked.fetch_add(1, Ordering::SeqCst) == 7 {
            remote.deliver(&cache, [2]);
        }
        assert_eq!(first.unwrap_err().kind(), io::ErrorKind::WouldBlock);
        read_context.run(OnMiss::Wait, || remote.read_chunk(&cache, 2)).unwrap();
    };
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(reader))));
    assert!(next(&mut fetches) == [2] && fetches.is_empty());
}

#[test]
fn read_ahead_doubles_for_a_sequence_and_stays_a_small_part_of_the_cache() {
    let remote = Remote::new(200);
    for (limit, expected) in [(1024 * MIB, &[4, 8, 16, 32, 64, 64, 12][..]), (16 * MIB, &[4, 8, 15, 15])] {
        let (_dir, cache) = open(limit, NEVER);
        let in_order =
            || (0..expected.iter().sum::<usize>() as u32).try_for_each(|n| remote.read_chunk(&cache, n)).unwrap();
        let (_, requests) = supplied(&cache, &[(&remote.id, &remote.data)], in_order);
        assert_eq!(requests.iter().map(Vec::len).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_new_stream_starts_with_what_is_due_and_a_read_waits_only_for_its_own_chunk() {
    let ((_dir, cache), remote) = (open(16 * MIB, NEVER), Remote::new(20));
    let mut first = cache.subscribe();
    thread::scope(|scope| {
        scope.spawn(|| remote.read_chunk(&cache, 10).unwrap());
        assert_eq!(next(&mut first), [10, 11, 12, 13]);
        assert!(next(&mut cache.subscribe()).contains(&10) && first.blocking_recv().is_none());
        cache.report(&remote.id, &[11], "only read ahead", true);
        remote.deliver(&cache, [10]);
    });
    supplied(&cache, &[(&remote.id, &remote.data)], || remote.read_chunk(&cache, 11).unwrap());
}

#[test]
fn a_request_that_gets_no_answer_is_repeated() {
    let ((_dir, cache), remote) = (open(0, NEVER), Remote::new(1));
    let mut fetches = cache.subscribe();
    thread::scope(|scope| {
        scope.spawn(|| remote.read_chunk(&cache, 0).unwrap());
        assert_eq!([next(&mut fetches), next(&mut fetches)], [[0], [0]]);
        remote.deliver(&cache, [0]);
    });
}

#[test]
fn a_read_fails_with_the_cause_and_the_next_one_asks_again() {
    let ((_dir, cache), remote) = (open(0, Duration::from_millis(20)), Remote::new(1));
    let error = remote.read_chunk(&cache, 0).unwrap_err().to_string();
    assert!(error.contains("20ms") && error.contains("not connected"), "{error}");
    for (permanent, expected) in [(false, "20ms (--fetch-timeout): the cause"), (true, "be fetched: the cause")] {
        let (mut fetches, mut read_context) = (cache.subscribe(), ReadContext::default());
        assert!(fetches.is_empty() && read_context.run(OnMiss::Fetch, || remote.read_chunk(&cache, 0)).is_err());
        assert_eq!(next(&mut fetches), [0]);
        cache.report(&remote.id, &[0], "the cause", permanent);
        let error = read_context.run(OnMiss::Wait, || remote.read_chunk(&cache, 0)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn giving_up_one_read_leaves_another_of_the_same_chunk_waiting() {
    let ((_dir, cache), remote, cancellation) = (open(0, NEVER), Remote::new(1), Arc::new(Cancellation::default()));
    let (mut fetches, mut other) = (cache.subscribe(), ReadContext::default());
    thread::scope(|scope| {
        let unwanted =
            scope.spawn(|| ReadContext::new(cancellation.clone()).run(OnMiss::Wait, || remote.read_chunk(&cache, 0)));
        next(&mut fetches);
        other.run(OnMiss::Fetch, || remote.read_chunk(&cache, 0)).unwrap_err();
        cancellation.cancel();
        assert!(unwanted.join().unwrap().unwrap_err().to_string().contains("destroyed"));
    });
    remote.deliver(&cache, [0]);
    other.run(OnMiss::Wait, || remote.read_chunk(&cache, 0)).unwrap();
}

#[test]
fn a_delivery_of_the_wrong_length_is_refused() {
    let ((_dir, cache), remote) = (open(MIB, NEVER), Remote::new(2));
    for (numbers, len) in [(&[0][..], CHUNK - 1), (&[0], CHUNK + 1), (&[0, 1], CHUNK), (&[1], CHUNK), (&[2], 1)] {
        assert!(cache.deliver(&remote.id, Some(remote.blob.size), numbers, &vec![0; len]).is_err());
    }
    assert_eq!(cache.describe().used_bytes, 0);
}
