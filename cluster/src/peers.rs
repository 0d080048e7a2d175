//! Fetching a piece of the store through the node that is nearest to its name, so that the store sends it once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_store::Wanted;
use axum::body::{Body, to_bytes};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};

use crate::{Channel, Key, Secret, lines, wire};

const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const AFTER_SILENCE: Duration = Duration::from_secs(15);
const AFTER_A_LIE: Duration = Duration::from_secs(600);

struct Peer {
    known_as: wire::Peer,
    key: Key,
    channel: Channel,
    shunned_until: Mutex<Instant>,
}

pub struct Peers {
    own: Key,
    secret: Secret,
    others: RwLock<Vec<Arc<Peer>>>,
}

impl Peers {
    pub fn new(own_id: &str, secret: Secret) -> Self {
        Self { own: Key::of(&[own_id]), secret, others: RwLock::default() }
    }

    pub fn set(&self, all: Vec<wire::Peer>) {
        let mut others = self.others.write();
        let peer = |known_as: wire::Peer| {
            others.iter().find(|peer| peer.known_as == known_as).cloned().unwrap_or_else(|| {
                let (key, channel) = (Key::of(&[&known_as.id]), Channel::new(known_as.address.clone(), &self.secret));
                Arc::new(Peer { known_as, key, channel, shunned_until: Instant::now().into() })
            })
        };
        *others = all.into_iter().map(peer).filter(|peer| peer.key != self.own).collect();
    }

    fn nearest(&self, piece: Key) -> Option<Arc<Peer>> {
        let (others, now) = (self.others.read(), Instant::now());
        let nearer = others.iter().filter(|peer| piece.distance(peer.key) < piece.distance(self.own));
        nearer.filter(|peer| *peer.shunned_until.lock() <= now).min_by_key(|peer| piece.distance(peer.key)).cloned()
    }
}

impl Peer {
    /// An error says for how long it is left alone.
    async fn ask(&self, wanted: &Wanted) -> Result<Option<Vec<Bytes>>, (Duration, String)> {
        let silent = |cause: &dyn ToString| (AFTER_SILENCE, cause.to_string());
        let answer = self.channel.call("frames", lines::encode(wanted).into()).await.map_err(|error| silent(&error))?;
        if !answer.status().is_success() {
            return Ok(None);
        }
        let bytes = to_bytes(Body::new(answer.into_body()), wanted.size()).await.map_err(|error| silent(&error))?;
        wanted.verified(bytes).map(Some).ok_or((AFTER_A_LIE, "its bytes do not match their digests".to_owned()))
    }
}

impl aenv_store::Peers for Peers {
    fn fetch<'a>(&'a self, wanted: &'a Wanted) -> BoxFuture<'a, Option<Vec<Bytes>>> {
        async move {
            let peer = self.nearest(Key::of_digest(wanted.piece()))?;
            let outcome = tokio::time::timeout(ANSWER_LIMIT, peer.ask(wanted)).await;
            outcome.unwrap_or_else(|late| Err((AFTER_SILENCE, late.to_string()))).unwrap_or_else(|(time, cause)| {
                tracing::warn!("the node at {} is asked for no chunks for {time:?}: {cause}", peer.channel.address);
                *peer.shunned_until.lock() = Instant::now() + time;
                None
            })
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use aenv_store::Peers as _;
    use hyper::server::conn::http2;
    use hyper::service::service_fn;
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use serde_json::json;

    use super::*;

    const TRUTH: &str = "frame";

    /// What two fetches get from a node that always answers so, or never, and how often that is asked.
    async fn fetch_twice(answer: Option<&'static str>) -> ([Option<Vec<Bytes>>; 2], usize) {
        let (secret, asked) = (Secret::new(&"s".repeat(32)).unwrap(), Arc::new(AtomicUsize::new(0)));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (peers, count) = (Peers::new("own", secret.clone()), asked.clone());
        peers.set(vec![wire::Peer { id: "other".to_owned(), address: listener.local_addr().unwrap().to_string() }]);
        let service = service_fn(move |_| {
            count.fetch_add(1, Ordering::Relaxed);
            async move {
                let Some(answer) = answer else { return std::future::pending().await };
                Ok::<_, Infallible>(axum::http::Response::new(Body::from(answer)))
            }
        });
        tokio::spawn(async move {
            let stream = secret.acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
        });
        let piece = (0..=255).map(|byte| [byte; 32]).find(|piece| peers.nearest(Key::of_digest(piece)).is_some());
        let frame = json!({"place": 0..TRUTH.len(), "digest": blake3::hash(TRUTH.as_bytes()).as_bytes()});
        let wanted: Wanted = serde_json::from_value(json!({"piece": piece, "frames": [frame]})).unwrap();
        ([peers.fetch(&wanted).await, peers.fetch(&wanted).await], asked.load(Ordering::Relaxed))
    }

    #[tokio::test]
    async fn a_peer_that_lies_or_hangs_gives_nothing_and_is_not_asked_again() {
        assert_eq!(fetch_twice(Some(TRUTH)).await, ([0, 1].map(|_| Some(vec![TRUTH.into()])), 2));
        for answer in [Some("frume"), Some("frames"), Some(""), None] {
            assert_eq!(fetch_twice(answer).await, ([None, None], 1), "{answer:?}");
        }
    }
}
