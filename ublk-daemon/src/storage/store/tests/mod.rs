mod remote;

use overlaybd::Disk;

use super::*;

impl BlobStore {
    pub fn for_test(dir: &Path) -> Self {
        open_in_boot(dir, "boot")
    }
}

fn open_in_boot(dir: &Path, boot: &str) -> BlobStore {
    BlobStore::open_in_boot(dir, boot, Cache::open(&dir.join("cache"), 16 << 20, cache::tests::NEVER).unwrap()).unwrap()
}

fn stage(store: &BlobStore, data: &[u8]) -> BlobId {
    store.stage(|out| out.write_all(data).context(|| "write")).unwrap().keep()
}

/// A layer that sets these sectors to their values, or discards them for a 0.
fn seal(store: &BlobStore, dir: &Path, sectors: &[(u64, u8)]) -> BlobId {
    let top = tempfile::tempdir_in(dir).unwrap();
    let disk = Disk::create(store.stack(&[]).unwrap(), top.path(), 1 << 30).unwrap();
    for &(sector, value) in sectors {
        match value {
            0 => disk.discard(sector * 512, 512).unwrap(),
            _ => disk.write_at(&[value; 512], sector * 512).unwrap(),
        }
    }
    store.stage_top(&disk.snapshot_runtime().unwrap()).unwrap().keep()
}

fn first_sectors(store: &BlobStore, layers: &[BlobId]) -> Vec<u8> {
    let mut data = [9; 2048];
    store.stack(layers).unwrap().read_at(&mut data, 0).unwrap();
    data.into_iter().step_by(512).collect()
}

fn files(store: &BlobStore) -> (usize, usize) {
    (fs::read_dir(&store.staged).unwrap().count(), fs::read_dir(&store.stored).unwrap().count())
}

#[test]
fn a_staged_blob_outlives_its_daemon_and_only_a_stored_one_its_boot() {
    let dir = tempfile::tempdir().unwrap();
    let store = open_in_boot(dir.path(), "first");
    let blobs = [b"lost", b"kept"].map(|data| [stage(&store, data), seal(&store, dir.path(), &[(1, data[0])])]);
    let store = open_in_boot(dir.path(), "first");
    assert_eq!(store.read(&blobs[0][0], 100, None).unwrap(), b"lost");
    assert_eq!(first_sectors(&store, &blobs[0][1..]), [0, b'l', 0, 0]);
    store.store(&blobs[1], |_| ()).unwrap();
    assert_eq!(files(&store), (2, 4));

    let store = open_in_boot(dir.path(), "second");
    assert_eq!((files(&store), store.list().len()), ((0, 4), 2));
    assert!(store.read(&blobs[0][0], 100, None).is_err() && store.stack(&blobs[0][1..]).is_err());
    assert_eq!(store.read(&blobs[1][0], 100, None).unwrap(), b"kept");
    assert_eq!(first_sectors(&store, &blobs[1][1..]), [0, b'k', 0, 0]);
    assert!(store.list().iter().all(|blob| blob.bytes < 32 << 10), "a stored top is no longer sparse");
}

#[test]
fn a_small_blob_overtakes_one_that_is_slow_to_store() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::for_test(dir.path());
    let (slow, small) = ([stage(&store, b"slow")], [stage(&store, b"small")]);
    // Reading a pipe takes until its writer closes it.
    let pipe = store.path(&slow[0], Location::Staged);
    fs::remove_file(&pipe).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let (stored, outcome) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| store.store(&slow, |_| ()));
        let _writer = fs::File::options().write(true).open(&pipe).unwrap();
        scope.spawn(|| stored.send(store.store(&small, |_| ())));
        outcome.recv_timeout(std::time::Duration::from_secs(60)).expect("it waits for the slow one").unwrap();
    });
}

#[test]
fn damage_is_an_error_that_names_the_blob() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::for_test(dir.path());
    let id = stage(&store, b"device state");
    store.store_all();
    fs::write(store.path(&id, Location::Stored), b"device stale").unwrap();
    let error = store.read(&id, 100, None).unwrap_err().to_string();
    assert!(error.contains(id.as_str()), "{error}");
}

#[test]
fn what_fails_is_dropped_or_is_deleted_leaves_no_file() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::for_test(dir.path());
    assert!(store.stage(|_| Err(Error::NoFreeUid)).is_err());
    drop(store.stage(|_| Ok(())).unwrap());
    let stored = stage(&store, b"stored");
    store.store_all();
    for id in [stored, stage(&store, b"staged"), seal(&store, dir.path(), &[(0, 1)])] {
        store.delete(&id).unwrap();
    }
    assert_eq!((files(&store), store.list().len()), ((0, 0), 0));
}

#[test]
fn a_merged_layer_hides_what_its_parts_hid() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::for_test(dir.path());
    let layers = [&[(0, 1), (1, 1), (2, 1), (3, 1)][..], &[(1, 2), (2, 2)], &[(2, 3), (3, 0)]];
    let layers = layers.map(|sectors| seal(&store, dir.path(), sectors));
    let (merged, _) = store.merge(&layers[1..]).unwrap();
    layers[1..].iter().for_each(|id| store.delete(id).unwrap());
    assert_eq!(first_sectors(&store, &[layers[0].clone(), merged]), [1, 2, 3, 0]);
}

#[test]
fn the_names_of_blobs_on_disk_do_not_change() {
    let dir = tempfile::tempdir().unwrap();
    let store = BlobStore::for_test(dir.path());
    let (state, top) = (stage(&store, b"state"), seal(&store, dir.path(), &[(0, 1)]));
    let read = |name: String| fs::read(dir.path().join(name));
    assert_eq!(read(format!("staged/boot/{state}")).unwrap(), b"state");
    assert!(read(format!("staged/boot/{top}.top")).is_ok());

    store.store_all();
    assert_eq!(read(format!("v1/{state}")).unwrap(), b"state");
    assert!(read(format!("v1/{state}.sums")).is_ok());

    store.mark_remote(&[(state.clone(), 5)]).unwrap();
    assert_eq!(read(format!("v1/{state}.remote")).unwrap(), b"5\n");
    assert_eq!(read("cache/v2/chunks".to_owned()).unwrap(), b"state");
    let header = read("cache/v2/headers".to_owned()).unwrap();
    assert_eq!(
        (header.len(), &header[..16], &header[16..24]),
        (152, &state.bytes()[..], &[0, 0, 0, 0, 5, 0, 0, 0][..])
    );
}
