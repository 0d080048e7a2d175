use std::fs::{self, File};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_store::{Cut, Store};

use crate::support::*;

fn backdate(place: &Place, name: &str, hours: u64) {
    let time = SystemTime::now() - Duration::from_secs(hours * 3600);
    File::open(place.path(name)).unwrap().set_modified(time).unwrap();
}

#[tokio::test]
async fn a_file_url_and_a_path_name_the_same_new_folder() {
    let folder = tempfile::tempdir().unwrap();
    let parent = folder.path().display();
    let by_url = Store::open(&format!("file://{parent}/new/a%20b"), &id(1)).unwrap();
    let by_path = Store::open(&format!("{parent}/new/a b"), &id(2)).unwrap();
    assert_eq!(by_url.identity().await.unwrap(), by_path.identity().await.unwrap());
    assert_eq!(by_url.location(), by_path.location());
}

#[tokio::test]
async fn a_folder_that_is_gone_is_not_an_empty_store() {
    let place = Place::folder();
    let (store, data) = (place.node(1), noise(1, 10));
    store.identity().await.unwrap();
    upload(&store, &id(1), &data).await.unwrap();
    let away = format!("{} away", place.location);
    fs::rename(&place.location, &away).unwrap();
    for replaced in [false, true] {
        assert_fails(read(&store, &id(1), 0..1).await, true, &["gone"]);
        assert_fails(store.load_recipe(&id(2)).await, true, &["gone"]);
        assert_fails(store.record("a").await, true, &["gone"]);
        assert_fails(store.list_records("a").await, true, &["gone"]);
        assert_fails(store.delete_record("a").await, true, &["gone"]);
        assert_fails(store.put_record("a", &record(&[])).await, true, &["gone"]);
        assert_fails(collect(&store).await, true, &["gone"]);
        assert_eq!(place.path("").exists(), replaced);
        fs::create_dir_all(place.path("")).unwrap();
    }
    fs::remove_dir_all(&place.location).unwrap();
    fs::rename(&away, &place.location).unwrap();
    assert_eq!(read(&store, &id(1), 0..10).await.unwrap(), data);
}

#[tokio::test]
async fn old_pins_claims_announcements_and_leftovers_go() {
    let place = Place::folder();
    let store = place.node(1);
    upload(&place.node(2), &id(1), &noise(1, 10)).await.unwrap();
    let pin = &place.names("pins").await[0];
    store.put_record("claims/a/b", &record(&[])).await.unwrap();
    for (hours, gone) in [(167, 0), (169, 1)] {
        backdate(&place, pin, hours);
        backdate(&place, "records/claims/a/b", hours);
        assert_eq!(store.expire(Duration::MAX, false).await.unwrap().len(), gone);
        assert_eq!(collect(&store).await.unwrap().blobs, gone as u64);
        assert_eq!(place.path(pin).exists(), gone == 0);
    }

    let announcement = &place.names("collections").await[0];
    for name in ["records/half#1", "tmp/reflink-x"] {
        fs::write(place.path(name), "{").unwrap();
    }
    for (name, life) in
        [(&announcement[..], 48), ("records/half#1", 24), ("tmp/reflink-x", 24), ("records/claims/a", 24)]
    {
        for (hours, stays) in [(life - 1, true), (life + 1, false)] {
            backdate(&place, name, hours);
            collect(&store).await.unwrap();
            assert_eq!(place.path(name).exists(), stays, "{name} after {hours} hours");
        }
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_reflinked_is_cut_as_usual() {
    let place = Place::folder();
    let data = bytes::Bytes::from(vec![7; MIB]);
    let source = Source { data: data.clone(), fails_at: None, file: Some("/dev/null".into()) };
    place.node(1).upload(&id(1), Arc::new(source), Cut::ByContent).await.unwrap();
    place.assert_holds(&id(1), &data).await;
    assert!(place.names("tmp").await.is_empty());
}
