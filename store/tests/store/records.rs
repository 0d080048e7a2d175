use std::collections::HashSet;

use futures_util::future::try_join_all;

use crate::support::*;

pub async fn any_key_survives(place: &Place) {
    let store = place.node(1);
    let (long, dots) = ("ü".repeat(100), format!("{}..", "x".repeat(200)));
    let parts =
        ["plain", "Plain", "a b+c", "%2F", "..", ".", ".hidden", "x#1", "?*:<>|\\\"", "\0\r\n", "名前", "!", "!-"];
    let deep = ["deep//er", "deep/../up", "deep/!-/-x", "deep/end/", &long, &dots];
    let mut keys = Vec::from_iter(parts.iter().chain(&deep).map(|part| format!("näme s/{part}")));
    keys.sort();
    for (number, key) in (0..).zip(&keys) {
        store.put_record(key, &record(&[])).await.unwrap();
        store.put_record(key, &record(&[number])).await.unwrap();
    }
    store.put_record("näme sake/x", &record(&[])).await.unwrap();

    let listed = async |folder| Vec::from_iter(store.list_records(folder).await.unwrap().into_iter().map(|l| l.key));
    assert_eq!(listed("näme s").await, keys);
    assert_eq!(listed("näme s/deep/").await.len(), 4);
    assert_eq!(listed("").await.len(), keys.len() + 1);
    for (number, key) in (0..).zip(&keys) {
        assert_eq!(store.record(key).await.unwrap(), Some(record(&[number])), "{key:?}");
        store.delete_record(key).await.unwrap();
        store.delete_record(key).await.unwrap();
        assert_eq!(store.record(key).await.unwrap(), None);
    }
    assert!(listed("näme s").await.is_empty() && listed("never").await.is_empty());
    assert_fails(store.record("").await, false, &["empty"]);
    assert_fails(store.record(&"x".repeat(801)).await, false, &["800 bytes"]);
}

pub async fn one_creator_wins(place: &Place) {
    let nodes = Vec::from_iter((0..4).map(|number| place.node(number)));
    // The test has few rounds, because SeaweedFS can keep the losing writers waiting for seconds.
    for round in 0..8 {
        let key = &format!("claims/{round}");
        let creates = (0..).zip(&nodes).map(async |(number, node)| node.create_record(key, &record(&[number])).await);
        let won = try_join_all(creates).await.unwrap();
        let winners = Vec::from_iter((0..).zip(won).filter_map(|(number, won)| won.then_some(number)));
        assert_eq!(winners.len(), 1, "round {round}");
        assert_eq!(nodes[0].record(key).await.unwrap(), Some(record(&winners)));
        assert!(!nodes[0].create_record(key, &record(&winners)).await.unwrap());
    }
    let identities = try_join_all(nodes.iter().map(|node| node.identity())).await.unwrap();
    assert_eq!(HashSet::<String>::from_iter(identities).len(), 1);
}
