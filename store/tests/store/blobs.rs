use std::sync::Arc;

use aenv_store::Cut;
use bytes::Bytes;
use futures_util::future::try_join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

pub async fn any_size_reads_back(place: &Place) {
    let store = place.node(1);
    let mut random = StdRng::seed_from_u64(1);
    let mixed = [noise(1, 3 * MIB), vec![0; 10 * MIB].into(), b"some text ".repeat(400_000).into(), noise(2, 99)];
    let mixed = Bytes::from(mixed.concat());
    for size in [0, 1, 4095, 4096, 65_535, 65_536, 65_537, 600_000, mixed.len()] {
        for (number, cut) in [Cut::ByContent, Cut::Large].into_iter().enumerate() {
            let (id, data) = (id((2 * size + number) as u32), mixed.slice(mixed.len() - size..));
            store.upload(&id, Arc::new(Source { data: data.clone(), ..Source::default() }), cut).await.unwrap();
            place.assert_holds(&id, &data).await;

            let mut ends = Vec::from_iter((0..40).map(|_| random.random_range(0..=size as u64)));
            ends.sort();
            let ranges = Vec::from_iter(ends.windows(2).filter(|_| random.random()).map(|pair| pair[0]..pair[1]));
            let expected = Vec::from_iter(ranges.iter().map(|range| &data[range.start as usize..range.end as usize]));
            assert!(store.read(&id, &ranges).await.unwrap() == expected, "{ranges:?} of {size} bytes");
            assert_fails(read(&store, &id, 0..size + 1).await, false, &["within its"]);
        }
    }
    assert!(store.counters().uploaded_bytes < 7 * MIB as u64, "zeros and text must shrink");
    assert_fails(store.read(&id(2 * 4096), &[5..9, 8..10]).await, false, &["disjoint"]);
    assert_fails(store.load_recipe(&id(7)).await, false, &["missing", &id(7)]);
    assert_fails(store.load_recipe("../identity").await, false, &["cannot name a blob"]);
    assert_fails(upload(&store, &id(2), &noise(1, 2)).await, false, &["use a new id"]);
}

pub async fn shifted_data_is_stored_once(place: &Place) {
    let data = noise(1, 24 * MIB);
    upload(&place.node(1), &id(1), &data).await.unwrap();
    let pieces = place.names("pieces").await.len();
    assert!((6..=24).contains(&pieces), "{pieces} pieces");

    let (store, shifted) = (place.node(2), Bytes::from([noise(2, 3 * 4096), data].concat()));
    upload(&store, &id(2), &shifted).await.unwrap();
    assert_eq!(place.names("pieces").await.len(), pieces + 1);
    assert!(store.counters().uploaded_bytes < 8 * MIB as u64);
    place.assert_holds(&id(2), &shifted).await;
}

pub async fn an_interrupted_upload_sends_only_the_rest(place: &Place) {
    let data = noise(1, 32 * MIB);
    let source = Source { data: data.clone(), fails_at: Some(31 * MIB), file: None };
    assert_fails(place.node(1).upload(&id(1), Arc::new(source), Cut::ByContent).await, true, &["the disk went away"]);
    assert_fails(place.node(1).load_recipe(&id(1)).await, false, &["missing"]);

    let store = place.node(1);
    upload(&store, &id(1), &data).await.unwrap();
    assert!(store.counters().uploaded_bytes < 31 * MIB as u64, "{:?}", store.counters());
    place.assert_holds(&id(1), &data).await;

    let (store, unreadable) = (place.node(1), Source { data, fails_at: Some(0), file: None });
    store.upload(&id(1), Arc::new(unreadable), Cut::ByContent).await.unwrap();
    assert!(store.counters().uploaded_bytes < 200, "a whole blob needs only its pin");
}

pub async fn blobs_that_go_together_share_a_pin_and_the_listings(place: &Place) {
    let (store, data) = (place.node(1), |number| noise(number, 1000));
    let uploads = [1, 2, 3].map(|number| {
        let source = Arc::new(Source { data: data(number), ..Source::default() });
        aenv_store::Upload { id: id(number), source, cut: Cut::ByContent }
    });
    store.upload_all(&uploads).await.unwrap();
    // Each blob has a recipe and a piece, which are looked for and then written.
    assert_eq!((store.counters().requests, place.names("pins").await.len()), (1 + 2 + 3 * 4, 1));
    for number in 1..=3 {
        place.assert_holds(&id(number), &data(number)).await;
    }
}

pub async fn nearby_frames_share_a_request(place: &Place) {
    let store = place.node(1);
    let source = Source { data: noise(1, 2 * MIB), ..Source::default() };
    store.upload(&id(1), Arc::new(source), Cut::Large).await.unwrap();
    assert_eq!(store.counters().requests, 7);

    let store = place.node(2);
    let id = id(1);
    try_join_all((0..20).map(|_| store.load_recipe(&id))).await.unwrap();
    let before = store.counters();
    assert_eq!(before.requests, 1);
    store.read(&id, &[0..10, 20..30, 140_000..140_010, 2_000_000..2_000_001]).await.unwrap();
    let after = store.counters();
    assert_eq!((after.requests - before.requests, after.fetched_bytes - before.fetched_bytes), (2, 4 << 16));
}

pub async fn damage_is_named_and_permanent(place: &Place) {
    let (store, id, data) = (place.node(1), id(1), noise(1, 200_000));
    upload(&store, &id, &data).await.unwrap();
    let name = &place.names("pieces").await[0];
    let mut piece = place.get(name).await;

    piece[70_000] ^= 1;
    place.put(name, &piece).await;
    let before = store.counters().requests;
    assert_fails(read(&store, &id, 66_000..66_001).await, false, &["corrupt", name]);
    assert_eq!(store.counters().requests - before, 2);
    assert_eq!(read(&store, &id, 0..100).await.unwrap(), data[..100]);

    for size in [150_000, 100, 0] {
        place.put(name, &piece[..size]).await;
        assert_fails(read(&store, &id, 140_000..140_001).await, false, &["truncated", name]);
    }
    upload(&store, &id, &data).await.unwrap();
    place.assert_holds(&id, &data).await;
    place.delete(name).await;
    assert_fails(read(&store, &id, 0..1).await, false, &["missing", name]);

    let name = &format!("blobs/{id}");
    let mut recipe = place.get(name).await;
    place.put("blobs/other", &recipe).await;
    assert_fails(store.load_recipe("other").await, false, &["corrupt", "another blob"]);
    place.put(name, &recipe[..50]).await;
    assert_fails(place.node(2).load_recipe(&id).await, false, &["truncated", name]);
    recipe[100] ^= 1;
    place.put(name, &recipe).await;
    assert_fails(place.node(2).load_recipe(&id).await, false, &["corrupt", name]);
    upload(&store, &id, &data).await.unwrap();
    place.assert_holds(&id, &data).await;
}
