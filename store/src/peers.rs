//! Fetches frames through other nodes. The digests come from the store's recipes, so a peer cannot supply wrong data.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared, ready, try_join_all};
use futures_util::{FutureExt, TryFutureExt};
use hashlink::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::envelope::Digest;
use crate::read::{MAX_GAP, MAX_REQUEST};
use crate::recipe::{FRAME, Piece, piece_object};
use crate::{Error, Result, Store};

/// The memory that a cached frame takes beside its bytes.
const OVERHEAD: usize = 160;

pub trait Peers: Send + Sync {
    /// Returns another node's [`Store::serve`] after [`FrameRequest::verified`], or `None` to have this node read the store.
    fn fetch<'a>(&'a self, wanted: &'a FrameRequest) -> BoxFuture<'a, Option<Vec<Bytes>>>;
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Frame {
    place: Range<u64>,
    digest: Digest,
}

/// Some frames of one piece, as they are stored.
#[derive(Serialize, Deserialize)]
pub struct FrameRequest {
    piece: Digest,
    frames: Vec<Frame>,
}

impl Frame {
    fn size(&self) -> usize {
        self.place.end.saturating_sub(self.place.start) as usize
    }
}

impl FrameRequest {
    pub fn piece(&self) -> &[u8; 32] {
        &self.piece
    }

    pub fn size(&self) -> usize {
        self.frames.iter().map(Frame::size).sum()
    }

    /// Splits `bytes` into the frames, if the bytes match their digests.
    pub fn verified(&self, mut bytes: Bytes) -> Option<Vec<Bytes>> {
        let frames = (bytes.len() == self.size()).then_some(&self.frames)?.iter();
        frames.map(|frame| Some(bytes.split_to(frame.size())).filter(|own| blake3::hash(own) == frame.digest)).collect()
    }

    fn is_in_order(&self) -> bool {
        let span = self.frames.first().zip(self.frames.last()).map(|(a, b)| b.place.end.saturating_sub(a.place.start));
        span.is_some_and(|span| span <= MAX_REQUEST)
            && self.frames.iter().all(|frame| (1..=FRAME as usize).contains(&frame.size()))
            && self.frames.is_sorted_by(|a, b| a.place.end <= b.place.start)
    }
}

type PendingFetch = Shared<BoxFuture<'static, Result<Arc<HashMap<Frame, Bytes>>>>>;

pub(crate) struct Sharing {
    peers: Arc<dyn Peers>,
    limit: usize,
    state: Arc<Mutex<State>>,
}

struct State {
    cached: LruCache<Digest, Bytes>,
    bytes: usize,
    pending: HashMap<(Digest, Frame), PendingFetch>,
}

impl State {
    fn insert(&mut self, digest: Digest, frame: Bytes, limit: usize) {
        self.bytes += frame.len() + OVERHEAD;
        self.bytes -= self.cached.insert(digest, frame).map_or(0, |same| same.len() + OVERHEAD);
        while self.bytes > limit
            && let Some((_, oldest)) = self.cached.remove_lru()
        {
            self.bytes -= oldest.len() + OVERHEAD;
        }
    }
}

impl Store {
    /// Turns on sharing with peers. Reads then ask `peers` first, and this node caches up to `cache_bytes` of what it
    /// reads from the store, to serve its peers.
    pub fn share(&self, peers: Arc<dyn Peers>, cache_bytes: usize) {
        let state = State { cached: LruCache::new_unbounded(), bytes: 0, pending: HashMap::new() };
        let _ = self.sharing.set(Sharing { peers, limit: cache_bytes, state: Arc::new(state.into()) });
    }

    /// Serves frames from memory or the store, never from a further node. Concurrent callers share one request.
    pub async fn serve(&self, wanted: &FrameRequest) -> Result<Vec<Bytes>> {
        let sharing = self.sharing.get().filter(|_| wanted.is_in_order());
        let sharing = sharing.ok_or_else(|| Error::Invalid("these frames cannot be served".to_owned()))?;
        let frames = {
            let (mut state, key) = (sharing.state.lock(), |frame: &Frame| (wanted.piece, frame.clone()));
            let is_missing =
                |frame: &&Frame| !state.cached.contains_key(&frame.digest) && !state.pending.contains_key(&key(frame));
            let missing = Vec::from_iter(wanted.frames.iter().filter(is_missing).cloned());
            for run in missing.chunk_by(|a, b| b.place.start - a.place.end <= MAX_GAP) {
                let fetch = self.start_fetch(sharing, wanted.piece, run.to_vec());
                state.pending.extend(run.iter().map(|frame| (key(frame), fetch.clone())));
            }
            Vec::from_iter(wanted.frames.iter().map(|frame| match state.cached.get(&frame.digest).cloned() {
                Some(bytes) => ready(Ok(bytes)).left_future(),
                None => state.pending[&key(frame)].clone().map_ok(move |all| all[frame].clone()).right_future(),
            }))
        };
        try_join_all(frames).await
    }

    /// Fetches the frames in a separate task, so that the fetch finishes even if all its callers go away.
    fn start_fetch(&self, sharing: &Sharing, piece: Digest, run: Vec<Frame>) -> PendingFetch {
        let (objects, state, limit) = (self.objects.clone(), sharing.state.clone(), sharing.limit);
        let task = tokio::spawn(async move {
            let (object, first) = (piece_object(&piece), run[0].place.start);
            let fetched = objects.get_range(&object, first..run[run.len() - 1].place.end).await.and_then(|stored| {
                let checked = |frame: &Frame| {
                    let bytes = &stored[(frame.place.start - first) as usize..][..frame.size()];
                    let defect = || format!("the frame at byte {} does not match its digest", frame.place.start);
                    let is_right = blake3::hash(bytes) == frame.digest;
                    is_right
                        .then(|| (frame.clone(), Bytes::copy_from_slice(bytes)))
                        .ok_or_else(|| Error::corrupt(&object, defect()))
                };
                run.iter().map(checked).collect::<Result<HashMap<_, _>>>()
            });
            let mut state = state.lock();
            fetched.iter().flatten().for_each(|(frame, bytes)| state.insert(frame.digest, bytes.clone(), limit));
            run.into_iter().for_each(|frame| drop(state.pending.remove(&(piece, frame))));
            fetched.map(Arc::new)
        });
        task.unwrap_or_else(|error| Err(Error::host(error))).boxed().shared()
    }

    /// Returns the stored bytes from the first of these frames to the last, with zeros in the gaps.
    pub(crate) async fn through_peers(&self, sharing: &Sharing, piece: &Piece, numbers: &[usize]) -> Result<Bytes> {
        let frame = |number: &usize| Frame { place: piece.stored_range(*number), digest: piece.frames[*number].digest };
        let wanted = FrameRequest { piece: piece.name, frames: numbers.iter().map(frame).collect() };
        let frames = match sharing.peers.fetch(&wanted).await {
            Some(frames) => frames,
            None => self.serve(&wanted).await?,
        };
        let mut stored = Vec::with_capacity(wanted.size());
        for (frame, bytes) in wanted.frames.iter().zip(frames) {
            stored.resize((frame.place.start - wanted.frames[0].place.start) as usize, 0);
            stored.extend_from_slice(&bytes);
        }
        Ok(stored.into())
    }
}
