use std::sync::Arc;

use aenv_store::{FrameRequest, Peers, Store};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join_all};

use crate::support::*;

/// The peer that is asked, and a function that alters its bytes in transit.
struct Through(Option<Store>, fn(&mut Vec<u8>));

impl Peers for Through {
    fn fetch<'a>(&'a self, wanted: &'a FrameRequest) -> BoxFuture<'a, Option<Vec<Bytes>>> {
        async move {
            let mut bytes = self.0.as_ref()?.serve(wanted).await.ok()?.concat();
            self.1(&mut bytes);
            wanted.verified(bytes.into())
        }
        .boxed()
    }
}

fn node(place: &Place, number: u32, peer: Through, cache_bytes: usize) -> Store {
    let store = place.node(number);
    store.share(Arc::new(peer), cache_bytes);
    store
}

pub async fn the_store_sends_a_frame_once_and_a_lie_costs_only_time(place: &Place) {
    let (data, blob) = (noise(1, 6 * MIB), id(1));
    upload(&place.node(1), &blob, &data).await.unwrap();
    let home = node(place, 2, Through(None, |_| {}), 64 * MIB);
    let honest = [3, 4].map(|number| node(place, number, Through(Some(home.clone()), |_| {}), 0));
    let all = [&home, &honest[0], &honest[1]];
    let copies = try_join_all((0..).zip(all).map(|(skip, store)| read(store, &blob, skip * 99_999..data.len()))).await;
    assert!(copies.unwrap().iter().all(|copy| data.ends_with(copy) && copy.len() > 5 * MIB));
    let fetched: u64 = all.iter().map(|store| store.counters().fetched_bytes).sum();
    assert!(fetched < data.len() as u64 * 101 / 100, "{fetched}");

    let apart = [10..20, 140_000..140_001, 3_000_000..3_100_000];
    let expected = apart.clone().map(|range| data.slice(range.start as usize..range.end as usize));
    assert!(honest[0].read(&blob, &apart).await.unwrap() == expected);
    let lies: [fn(&mut Vec<u8>); 3] = [|bytes| bytes[7] ^= 1, |bytes| bytes.push(0), |bytes| bytes.truncate(9)];
    for lie in lies {
        assert!(
            read(&node(place, 5, Through(Some(home.clone()), lie), 0), &blob, 0..data.len()).await.unwrap() == data
        );
    }
    home.check_conditional_writes().await.unwrap();
}
