//! `sample/` is a store in format 1. It must stay readable, so never write it again.

use std::path::Path;

use bytes::Bytes;

use crate::support::*;

/// A compressed frame and a raw one.
fn content() -> Bytes {
    [vec![b'a'; 64 << 10].into(), noise(1, 40)].concat().into()
}

/// Writes new files, since the sample's own times would make its pin expire.
fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &target);
        } else {
            std::fs::write(target, std::fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}

#[tokio::test]
async fn the_stored_sample_opens() {
    let place = Place::folder();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store/sample"), &place.path(""));
    let store = place.node(2);
    assert_eq!(store.identity().await.unwrap(), "4735801e7bd2e380f1fabfe1209f07ab");
    assert_eq!(store.record("templates/a b").await.unwrap(), Some(record(&[1])));
    assert_eq!(collect(&store).await.unwrap().bytes, 0, "blob 2 is pinned");
    place.assert_holds(&id(1), &content()).await;
    place.assert_holds(&id(2), &noise(2, 10)).await;

    // Blob 3 and its piece are announced.
    upload(&store, &id(3), &noise(3, 10)).await.unwrap();
    assert_eq!(place.names("spares").await.len(), 1);
    let digest = blake3::hash(&noise(3, 10));
    let salted = blake3::hash(&[&digest.as_bytes()[..], &1u64.to_le_bytes()].concat()).to_hex();
    assert!(place.path(&format!("pieces/{}/{salted}", &salted[..2])).exists());
}

#[tokio::test]
async fn a_record_saved_by_a_windows_editor_reads_the_same() {
    let place = Place::folder();
    place.put("records/a", "\u{feff}{\"version\": 1,\r\n\"blobs\": [], \"body\": {\"of\": []}}\r\n").await;
    assert_eq!(place.node(1).record("a").await.unwrap(), Some(record(&[])));
}
