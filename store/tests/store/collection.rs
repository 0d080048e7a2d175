use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_store::Collection;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

pub async fn only_garbage_goes(place: &Place) {
    let (store, other) = (place.node(1), place.node(2));
    for (blob, seed) in [(1, 1), (2, 2), (3, 3), (4, 1)] {
        upload(&store, &id(blob), &noise(seed, 5000)).await.unwrap();
    }
    store.put_record("templates/a", &record(&[1, 99])).await.unwrap();
    other.pin(&[id(2)]).await.unwrap();
    assert_eq!(collect(&store).await.unwrap().bytes, 0);

    let before = place.names("").await;
    let dry = Collection { dry_run: true, own_pins: Some(ids(&[])), ..Collection::default() };
    let foreseen = store.collect(dry.clone()).await.unwrap();
    assert_eq!((foreseen.blobs, foreseen.pieces), (2, 1));
    assert!((5000..6000).contains(&foreseen.bytes) && (10_000..11_000).contains(&foreseen.kept_bytes));
    let ignored_records = HashSet::from(["templates/a".to_owned()]);
    let more = store.collect(Collection { ignored_records, ..dry.clone() }).await.unwrap();
    assert_eq!((more.blobs, more.pieces), (3, 2));
    assert_fails(store.collect(Collection { dry_run: false, ..dry }).await, false, &["dry run"]);
    assert_eq!(place.names("").await, before);

    store.repin(HashSet::new).await.unwrap();
    assert_eq!(store.collect(Collection { min_age: HOUR, ..Collection::default() }).await.unwrap().bytes, 0);
    assert_eq!(collect(&store).await.unwrap(), foreseen);
    assert_eq!((place.names("blobs").await.len(), place.names("pieces").await.len()), (2, 2));
    place.assert_holds(&id(1), &noise(1, 5000)).await;
    place.assert_holds(&id(2), &noise(2, 5000)).await;

    upload(&store, &id(3), &noise(3, 5000)).await.unwrap();
    assert_eq!(collect(&store).await.unwrap().bytes, 0);
    place.assert_holds(&id(3), &noise(3, 5000)).await;
    store.repin(HashSet::new).await.unwrap();
    assert_eq!(collect(&store).await.unwrap().blobs, 1);
    assert!(place.names("spares").await.is_empty());
}

pub async fn pins_are_cheap_and_outlive_their_run(place: &Place) {
    let store = place.node(1);
    upload(&store, &id(1), &noise(1, 10)).await.unwrap();
    store.repin(|| ids(&[1, 2])).await.unwrap();
    let before = store.counters().requests;
    store.pin(&[id(1), id(2)]).await.unwrap();
    store.repin(|| ids(&[1, 2])).await.unwrap();
    assert_eq!(store.counters().requests, before);
    store.pin(&[id(2), id(3), id(4)]).await.unwrap();
    assert_eq!(store.counters().requests, before + 1);

    let restarted = place.node(1);
    assert_eq!(collect(&restarted).await.unwrap().blobs, 0);
    restarted.repin(HashSet::new).await.unwrap();
    assert_eq!(place.names("pins").await.len(), 1);
    assert_eq!(collect(&restarted).await.unwrap().blobs, 1);
}

pub async fn unused_cache_entries_expire(place: &Place) {
    let store = place.node(1);
    for (key, blobs) in
        [("templates/a", &[1][..]), ("cache/used", &[1]), ("cache/x/un used", &[1, 2]), ("claims/a", &[])]
    {
        store.put_record(key, &record(blobs)).await.unwrap();
    }
    assert!(store.expire(HOUR, false).await.unwrap().is_empty());
    for (dry_run, left) in [(true, 4), (false, 3)] {
        assert_eq!(store.expire(Duration::ZERO, dry_run).await.unwrap(), ["cache/x/un used"]);
        assert_eq!(store.list_records("").await.unwrap().len(), left);
    }
}

pub async fn anything_unreadable_stops_it(place: &Place) {
    let store = place.node(1);
    upload(&store, &id(1), &noise(1, 10)).await.unwrap();
    store.repin(|| ids(&[2])).await.unwrap();
    let mut later_recipe = b"aenvblob\x02\0\0\0".to_vec();
    later_recipe.extend(blake3::hash(&later_recipe).as_bytes());
    let (pin, recipe) = (format!("pins/{}/x", id(2)), format!("blobs/{}", id(2)));
    for (name, bytes, word) in [
        ("records/a", &br#"{"version":1,"blo"#[..], "corrupt"),
        ("records/a", br#"{"version":2}"#, "upgrade"),
        (&pin, br#"{"version":1}"#, "corrupt"),
        (&pin, br#"{"version":2}"#, "upgrade"),
        (&recipe, b"", "corrupt"),
        (&recipe, &later_recipe, "upgrade"),
    ] {
        place.put(name, bytes).await;
        assert_fails(collect(&store).await, false, &[name, word]);
        place.delete(name).await;
    }
    place.put("pieces/README", "not a piece").await;
    let collected = collect(&store).await.unwrap();
    assert_eq!((collected.blobs, collected.pieces), (1, 1));
}

/// The test uses few contents and few ids, so that uploads often find garbage that they can reuse.
pub async fn uploads_survive_restless_collectors(place: &Place) {
    let (done, found_garbage) = (AtomicBool::new(false), AtomicBool::new(false));
    let reader = place.node(0);
    let uploader = async |node: u32| {
        let (store, mut random) = (place.node(node), StdRng::seed_from_u64(node.into()));
        let key = format!("templates/{node}");
        // On a busy machine, the collectors may need more rounds to come across garbage.
        for _ in (0..500).take_while(|&round| round < 25 || !found_garbage.load(Ordering::SeqCst)) {
            let content = random.random_range(0..8);
            let (blob, data) = (node * 1000 + content * 10 + random.random_range(0..2), noise(content, 3000));
            upload(&store, &id(blob), &data).await.unwrap();
            store.put_record(&key, &record(&[blob])).await.unwrap();
            store.repin(HashSet::new).await.unwrap();
            for _ in 0..random.random_range(1..4) {
                assert_eq!(read(&reader, &id(blob), 0..3000).await.unwrap(), data);
            }
            store.delete_record(&key).await.unwrap();
        }
    };
    let collector = async |node| {
        let store = place.node(node);
        while !done.load(Ordering::SeqCst) {
            found_garbage.fetch_or(collect(&store).await.unwrap().pieces > 0, Ordering::SeqCst);
        }
    };
    let uploaders = async {
        join_all((1..=3).map(uploader)).await;
        done.store(true, Ordering::SeqCst);
    };
    tokio::join!(uploaders, collector(8), collector(9));
    assert!(found_garbage.load(Ordering::SeqCst), "the collectors never found garbage");
    assert_eq!(collect(&reader).await.unwrap().kept_bytes, 0);
}
