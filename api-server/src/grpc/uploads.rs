//! Turns the messages of an upload into a stream of bytes, and remembers how the caller's side ended.

use std::future::ready;
use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};

use axum::body::Bytes;
use futures_util::{Stream, StreamExt, stream};

use super::Answer;
use crate::control::Upload;

/// What the caller has sent.
pub struct Sent(Arc<OnceLock<Answer<u64>>>);

impl Sent {
    /// Returns the size of the file, or `None` if its end has not been read.
    ///
    /// An error is the caller's own. It is the cause of whatever the reader of the bytes reports, so it goes first.
    pub fn size(&self) -> Answer<Option<u64>> {
        self.0.get().cloned().transpose()
    }
}

pub fn upload(first: Bytes, later: impl Stream<Item = Answer<Bytes>> + Send + 'static) -> (Upload, Sent) {
    let mut chunks = stream::once(ready(Ok(first))).chain(later).boxed();
    let sent = Arc::new(OnceLock::new());
    let (outcome, mut size) = (sent.clone(), 0);
    let content = stream::poll_fn(move |context| {
        let chunk = ready!(chunks.poll_next_unpin(context));
        match &chunk {
            Some(Ok(data)) => size += data.len() as u64,
            Some(Err(status)) => _ = outcome.set(Err(status.clone())),
            None => _ = outcome.set(Ok(size)),
        }
        Poll::Ready(chunk.map(|chunk| chunk.map_err(io::Error::other)))
    });
    (Upload { expected_bytes: 0, content: content.boxed() }, Sent(sent))
}
