//! Fetching a piece of the store through the node that is nearest to its name, so that the store sends it once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_store::FrameRequest;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};

use crate::rpc::IntoReply;
use crate::wire::ReadFramesRequest;
use crate::{Channel, Key, Secret, wire};

const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const SKIP_AFTER_SILENCE: Duration = Duration::from_secs(15);
const SKIP_AFTER_BAD_DATA: Duration = Duration::from_secs(600);
/// Protobuf puts a tag and a length before the data.
const FIELD_HEADER_BYTES: usize = 11;

struct Peer {
    known_as: wire::Peer,
    key: Key,
    channel: Arc<Channel>,
    skipped_until: Mutex<Instant>,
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
                Arc::new(Peer { known_as, key, channel: channel.into(), skipped_until: Instant::now().into() })
            })
        };
        *others = all.into_iter().map(peer).filter(|peer| peer.key != self.own).collect();
    }

    fn nearest(&self, piece: Key) -> Option<Arc<Peer>> {
        let (others, now) = (self.others.read(), Instant::now());
        let nearer = others.iter().filter(|peer| piece.distance(peer.key) < piece.distance(self.own));
        nearer.filter(|peer| *peer.skipped_until.lock() <= now).min_by_key(|peer| piece.distance(peer.key)).cloned()
    }
}

impl Peer {
    /// Returns `None` if the peer could not read the frames. An error says for how long the peer is to be skipped, and why.
    async fn read_frames(&self, wanted: &FrameRequest) -> Result<Option<Vec<Bytes>>, (Duration, String)> {
        let wanted_json = serde_json::to_vec(wanted).expect("the request is plain data").into();
        let mut client = self.channel.rpc().max_decoding_message_size(wanted.size() + FIELD_HEADER_BYTES);
        let data = match client.read_frames(ReadFramesRequest { wanted_json }).await.into_reply() {
            Ok(response) => response.data,
            Err(error) if error.is_transport_failure => return Err((SKIP_AFTER_SILENCE, error.message)),
            Err(_) => return Ok(None),
        };
        wanted.verified(data).map(Some).ok_or((SKIP_AFTER_BAD_DATA, "its bytes do not match their digests".to_owned()))
    }
}

impl aenv_store::Peers for Peers {
    fn fetch<'a>(&'a self, wanted: &'a FrameRequest) -> BoxFuture<'a, Option<Vec<Bytes>>> {
        async move {
            let peer = self.nearest(Key::of_digest(wanted.piece()))?;
            let outcome = tokio::time::timeout(ANSWER_LIMIT, peer.read_frames(wanted)).await;
            outcome.unwrap_or_else(|late| Err((SKIP_AFTER_SILENCE, late.to_string()))).unwrap_or_else(
                |(time, cause)| {
                    tracing::warn!("the node at {} is asked for no chunks for {time:?}: {cause}", peer.channel.address);
                    *peer.skipped_until.lock() = Instant::now() + time;
                    None
                },
            )
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use aenv_store::Peers as _;
    use axum::http::StatusCode;
    use axum::response::Response;
    use serde_json::json;

    use super::*;
    use crate::rpc::CallError;
    use crate::rpc::tests::{failure, fake_node, secret, success};
    use crate::wire::ReadFramesResponse;

    const FRAME: &str = "frame";

    fn frames(data: &'static str) -> Response {
        success(&ReadFramesResponse { data: data.into() })
    }

    /// Returns what two fetches get from a peer that always gives this answer, and how often the peer was asked.
    async fn fetch_twice(answer: impl Fn() -> Option<Response> + Send + 'static) -> ([Option<Vec<Bytes>>; 2], usize) {
        let (peers, asked) = (Peers::new("own", secret()), Arc::new(AtomicUsize::new(0)));
        let count = asked.clone();
        let address = fake_node(move || {
            count.fetch_add(1, Ordering::Relaxed);
            answer()
        });
        peers.set(vec![wire::Peer { id: "other".to_owned(), address: address.await }]);
        let piece = (0..=255).map(|byte| [byte; 32]).find(|piece| peers.nearest(Key::of_digest(piece)).is_some());
        let frame = json!({"place": 0..FRAME.len(), "digest": blake3::hash(FRAME.as_bytes()).as_bytes()});
        let wanted: FrameRequest = serde_json::from_value(json!({"piece": piece, "frames": [frame]})).unwrap();
        ([peers.fetch(&wanted).await, peers.fetch(&wanted).await], asked.load(Ordering::Relaxed))
    }

    #[tokio::test]
    async fn a_peer_that_sends_bad_data_or_hangs_gives_nothing_and_is_not_asked_again() {
        assert_eq!(fetch_twice(|| Some(frames(FRAME))).await, ([0, 1].map(|_| Some(vec![FRAME.into()])), 2));
        for answer in [Some("frume"), Some("frames"), Some("far more than was asked for"), Some(""), None] {
            assert_eq!(fetch_twice(move || answer.map(frames)).await, ([None, None], 1), "{answer:?}");
        }
    }

    #[tokio::test]
    async fn a_peer_that_could_not_read_the_store_is_asked_again() {
        let (status, message) = (StatusCode::SERVICE_UNAVAILABLE, String::new());
        let error = CallError { status, message, is_incompatible: false, is_transport_failure: false };
        assert_eq!(fetch_twice(move || Some(failure(error.clone()))).await, ([None, None], 2));
    }
}
