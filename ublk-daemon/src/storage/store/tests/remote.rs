use std::sync::atomic::{AtomicBool, Ordering};

use aenv_proto::daemon::CHUNK_BYTES;
use overlaybd::{Codec, LayerWriter, ZFileWriter};

use super::*;
use crate::storage::cache::tests::{deliver, noise, supplied};
use crate::storage::cache::{OnMiss, ReadContext};

const CHUNK: usize = CHUNK_BYTES as usize;

/// A layer's file, with `data` at `offset` of a 16 MiB disk.
fn layer_file(offset: usize, data: &[u8]) -> Vec<u8> {
    let mut layer = LayerWriter::new(Vec::new(), 16 << 20).unwrap();
    layer.write(offset as u64, data).unwrap();
    layer.finish().unwrap()
}

fn mark(store: &BlobStore, file: &[u8]) -> BlobId {
    let id = BlobId::fresh();
    store.mark_remote(&[(id.clone(), file.len() as u64)]).unwrap();
    id
}

#[test]
fn open_layers_move_to_the_cache_under_their_readers_and_let_go_of_the_file() {
    let (dir, data) = (tempfile::tempdir().unwrap(), noise(20 * CHUNK));
    let (store, file, done) = (BlobStore::for_test(dir.path()), layer_file(0, &data), AtomicBool::new(false));
    let ids = [stage(&store, &file)];
    store.store_all();
    let stacks = [store.stack(&ids).unwrap(), store.uncached_stack(&ids).unwrap()];
    assert!(store.open_file(&ids[0]).is_ok());
    let reader = || {
        let (mut found, mut was_done) = (vec![0; data.len()], false);
        while !std::mem::replace(&mut was_done, done.load(Ordering::SeqCst)) {
            for stack in stacks.iter().chain([&store.uncached_stack(&ids).unwrap()]) {
                stack.read_at(&mut found, 0).unwrap();
                assert!(found == data && store.read_range(&ids[0], 0, 4 << 20).unwrap().data == file);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| ReadContext::default().run(OnMiss::Fail, reader))));
        let marked = (0..2).try_for_each(|_| store.mark_remote(&[(ids[0].clone(), file.len() as u64)]));
        done.store(true, Ordering::SeqCst);
        marked.unwrap();
    });
    assert!(files(&store) == (0, 1) && store.open_file(&ids[0]).is_err());
    let mut open = fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    assert!(!open.any(|path| path.to_string_lossy().contains(ids[0].as_str())));
}

#[test]
fn a_marker_outlives_the_boot_and_wins_over_files_and_goes_with_its_chunks() {
    let dir = tempfile::tempdir().unwrap();
    let store = open_in_boot(dir.path(), "first");
    let id = stage(&store, b"device state");
    assert!(store.mark_remote(&[(id.clone(), 12)]).is_err() && store.read_range(&id, 0, 1).is_err());
    store.store_all();
    assert!(store.mark_remote(&[(id.clone(), 13)]).is_err());
    store.mark_remote(&[(id.clone(), 12)]).unwrap();
    for leftover in [store.path(&id, Location::Stored), store.path(&id, Location::Stored).with_extension(SUMS)] {
        fs::write(leftover, "left by a crash").unwrap();
    }

    let store = open_in_boot(dir.path(), "second");
    assert_eq!((files(&store), store.list()), ((0, 1), vec![Blob { id: id.to_string(), bytes: 12, remote: true }]));
    store.store(std::slice::from_ref(&id), |_| panic!("it counts as stored")).unwrap();
    assert_eq!([7, u64::MAX].map(|offset| store.read_range(&id, offset, 100).unwrap().data), [&b"state"[..], b""]);
    assert!(store.read_range(&id, 0, (4 << 20) + 1).is_err());
    store.delete(&id).unwrap();
    assert_eq!((files(&store), store.cache.describe().used_bytes), ((0, 0), 0));
}

#[test]
fn a_stack_asks_for_all_its_layers_at_once_and_can_be_traced_and_merged() {
    let (dir, data) = (tempfile::tempdir().unwrap(), noise(40 * CHUNK));
    let store = BlobStore::for_test(dir.path());
    let files = [0, 20 * CHUNK].map(|offset| layer_file(offset, &data[offset..][..20 * CHUNK]));
    let (ids, mut fetches) = (files.each_ref().map(|file| mark(&store, file)), store.cache.subscribe());
    ReadContext::default().run(OnMiss::Fetch, || store.stack(&ids)).unwrap_err();
    for (id, file) in ids.iter().zip(&files) {
        let numbers: Vec<_> = fetches.try_recv().unwrap().iter().map(|key| key.number).collect();
        assert_eq!(numbers, [0, 19, 20]);
        deliver(&store.cache, id, file, numbers);
    }
    let (trace, mut page) = (Arc::new(Trace::default()), [0; 8192]);
    let stack = store.traced_stack(&ids, Some(&trace)).unwrap();
    let remote = |first: u64| (first + 1) * CHUNK_BYTES - 4096..(first + 19) * CHUNK_BYTES - 4096;
    assert!(fetches.is_empty() && stack.remote_ranges(CHUNK_BYTES) == [remote(0), remote(20)]);

    let mut found = vec![0; data.len()];
    supplied(&store.cache, &[(&ids[0], &files[0]), (&ids[1], &files[1])], || {
        stack.read_at(&mut page, 5 * CHUNK_BYTES).unwrap();
        store.stack(&[store.merge(&ids).unwrap().0]).unwrap().read_at(&mut found, 0).unwrap();
    });
    let traced = |id: &BlobId| trace.chunks().blobs.into_iter().find(|blob| blob.id == id.as_str()).unwrap().numbers;
    assert!(found == data);
    assert_eq!(ids.each_ref().map(traced), [vec![0, 5, 20], vec![0, 20]]);
}

#[test]
fn chunks_of_a_layer_that_fails_its_own_checksum_are_fetched_anew() {
    let (dir, data) = (tempfile::tempdir().unwrap(), noise(4 * CHUNK));
    let store = BlobStore::for_test(dir.path());
    let mut writer = ZFileWriter::new(Vec::new(), Codec::Lz4, 4096).unwrap();
    io::Write::write_all(&mut writer, &layer_file(0, &data)).unwrap();
    let good = writer.finish().unwrap();
    let (id, mut bad, mut found) = (mark(&store, &good), good.clone(), vec![0; data.len()]);
    bad[2 * CHUNK] ^= 1;
    deliver(&store.cache, &id, &bad, 0..bad.len().div_ceil(CHUNK) as u32);
    let stack = store.stack(std::slice::from_ref(&id)).unwrap();
    assert!(stack.read_at(&mut found, 0).unwrap_err().to_string().contains("checksum"));
    supplied(&store.cache, &[(&id, &good)], || stack.read_at(&mut found, 0).unwrap());
    assert!(found == data);
}
