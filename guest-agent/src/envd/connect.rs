//! The Connect protocol with its JSON codec, uncompressed, which is all that E2B's clients speak.

use std::convert::Infallible;
use std::time::Duration;

use aenv_proto::connect::{self, Decoder, END_OF_STREAM, FrameDecoder, FrameError, HEADER_BYTES, MESSAGE, STREAM_TYPE};
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::{IntoResponse, Response};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::stream::{BoxStream, StreamExt};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use super::deadline::Deadline;
use super::error::ApiError;
use crate::fields;

/// Enough for 24 MiB of standard input in one call. File contents do not travel this way.
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const TOO_LARGE: ApiError =
    ApiError::Limit { limit: MAX_MESSAGE_BYTES, what: "bytes in one message", remedy: "send the data in pieces" };
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);

/// The JSON object with no members.
#[derive(Serialize, Deserialize)]
pub struct Empty {}

pub struct Call {
    pub headers: HeaderMap,
    body: Body,
    received: BytesMut,
}

impl Call {
    pub fn new(headers: HeaderMap, body: Body) -> Self {
        Self { headers, body, received: BytesMut::new() }
    }

    /// Reads the request of a unary call.
    pub async fn read_unary<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        self.check_codec("application/json")?;
        if self.fill(MAX_MESSAGE_BYTES + 1).await? {
            return Err(TOO_LARGE);
        }
        let text: &[u8] = if self.received.is_empty() { b"{}" } else { &self.received };
        fields::parse(text).map_err(ApiError::malformed)
    }

    /// Reads the single request of a call that streams its response.
    pub async fn read_single<T: DeserializeOwned>(&mut self) -> Result<T, ApiError> {
        let request = self.next().await?.ok_or_else(|| ApiError::malformed("the stream holds no message"))?;
        // The server notices a client's departure only after it has read the request to its end.
        match self.fill(1).await? {
            true => Err(ApiError::malformed("this method takes one message")),
            false => Ok(request),
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ApiError> {
        self.check_codec(STREAM_TYPE)?;
        if self.fill(HEADER_BYTES).await? && self.received[0] != MESSAGE {
            return Err(ApiError::Unimplemented("compressed or flagged messages".into()));
        }
        let mut decoder = FrameDecoder::new(MAX_MESSAGE_BYTES);
        let decoded = loop {
            match decoder.decode(&mut self.received) {
                Ok(None) if self.fill(self.received.len() + 1).await? => {}
                Ok(None) => break decoder.decode_eof(&mut self.received),
                decoded => break decoded,
            }
        };
        let frame = decoded.map_err(|error| match error {
            FrameError::TooLarge { .. } => TOO_LARGE,
            FrameError::Truncated | FrameError::Io(_) => ApiError::malformed(error),
        })?;
        frame.map(|frame| fields::parse(frame.payload()).map_err(ApiError::malformed)).transpose()
    }

    /// Reads until `wanted` bytes are buffered, and returns whether the body had that many.
    async fn fill(&mut self, wanted: usize) -> Result<bool, ApiError> {
        while self.received.len() < wanted {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.received.put(frame.map_err(ApiError::malformed)?.into_data().unwrap_or_default());
        }
        Ok(true)
    }

    fn check_codec(&self, expected: &str) -> Result<(), ApiError> {
        match self.headers.get(header::CONTENT_TYPE) {
            Some(offered) if offered.as_bytes().starts_with(expected.as_bytes()) => Ok(()),
            _ => Err(ApiError::Unimplemented(format!("any Content-Type but {expected} for this method"))),
        }
    }

    pub fn number(&self, header: &str) -> Result<Option<u64>, ApiError> {
        let parse = |value: &HeaderValue| {
            let number = value.to_str().ok().and_then(|text| text.parse().ok());
            number.ok_or_else(|| ApiError::malformed(format!("{header} is not a whole number")))
        };
        self.headers.get(header).map(parse).transpose()
    }

    pub fn timing(&self) -> Result<Timing, ApiError> {
        let number = |header| self.number(header).map(|number| number.filter(|number| *number > 0));
        Ok(Timing {
            deadline: number("connect-timeout-ms")?.map(Duration::from_millis).map(Deadline::after).unwrap_or_default(),
            keepalive: number("keepalive-ping-interval")?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs),
        })
    }
}

pub struct Timing {
    pub deadline: Deadline,
    keepalive: Duration,
}

/// Encoded frames on their way to a client.
#[derive(Clone)]
pub enum Frames {
    More(Bytes),
    /// These include the frame that ends the stream.
    Last(Bytes),
}

impl Frames {
    pub fn success(last: &impl Serialize) -> Self {
        Self::Last([message(last), frame(END_OF_STREAM, &Empty {})].concat().into())
    }

    pub fn failure(error: &ApiError) -> Self {
        Self::Last(frame(END_OF_STREAM, &json!({"error": error.to_connect()})))
    }

    fn into_bytes(self) -> Bytes {
        let (Self::More(bytes) | Self::Last(bytes)) = self;
        bytes
    }
}

pub fn message(value: &impl Serialize) -> Bytes {
    frame(MESSAGE, value)
}

fn frame(flags: u8, value: &impl Serialize) -> Bytes {
    connect::encode_with(flags, |frame| serde_json::to_writer(frame, value).expect("messages have only string keys"))
}

/// A response stream. Its source must queue the opening event first, because clients refuse a keepalive before it.
pub struct EventStream {
    pub source: BoxStream<'static, Frames>,
    pub keepalive: Bytes,
    pub timing: Timing,
}

impl EventStream {
    async fn next(&mut self) -> Frames {
        let is_late = || self.timing.deadline.has_passed();
        if is_late() {
            return Frames::failure(&ApiError::Deadline);
        }
        let frames = tokio::select! {
            biased;
            frames = self.source.next() => frames.unwrap_or_else(|| Frames::failure(&ApiError::StreamBroken)),
            () = self.timing.deadline.passed() => Frames::failure(&ApiError::Deadline),
            () = sleep(self.timing.keepalive) => Frames::More(self.keepalive.clone()),
        };
        match frames {
            // The timeout and the kill race, but a process that was killed for its timeout must always be reported as
            // timed out.
            Frames::Last(_) if is_late() => Frames::failure(&ApiError::Deadline),
            frames => frames,
        }
    }
}

pub fn unary(result: Result<impl Serialize, ApiError>) -> Response {
    result.map_or_else(ApiError::into_unary, |reply| Json(reply).into_response())
}

/// The answer to a call whose request was a stream.
pub fn single(result: Result<impl Serialize, ApiError>) -> Response {
    let frames = result.map_or_else(|error| Frames::failure(&error), |reply| Frames::success(&reply));
    ([(header::CONTENT_TYPE, STREAM_TYPE)], frames.into_bytes()).into_response()
}

pub fn stream(event_stream: Result<EventStream, ApiError>) -> Response {
    let event_stream = match event_stream {
        Ok(event_stream) => event_stream,
        Err(error) => return single(Err::<Empty, _>(error)),
    };
    let frames = futures_util::stream::unfold(Some(event_stream), async |event_stream| {
        let mut event_stream = event_stream?;
        let frames = event_stream.next().await;
        let rest = matches!(frames, Frames::More(_)).then_some(event_stream);
        Some((Ok::<_, Infallible>(frames.into_bytes()), rest))
    });
    ([(header::CONTENT_TYPE, STREAM_TYPE)], Body::from_stream(frames)).into_response()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn call(bytes: &[u8]) -> Call {
        let singly: Vec<_> = bytes.iter().map(|byte| Ok::<_, Infallible>(vec![*byte])).collect();
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, STREAM_TYPE.parse().unwrap())]);
        Call::new(headers, Body::from_stream(futures_util::stream::iter(singly)))
    }

    #[tokio::test]
    async fn messages_are_reassembled_and_damage_is_refused() {
        let two = [message(&1), message(&"é")].concat();
        let mut whole = call(&two);
        assert_eq!(whole.next::<u8>().await.unwrap(), Some(1));
        assert_eq!(whole.next::<String>().await.unwrap().unwrap(), "é");
        assert_eq!(whole.next::<u8>().await.unwrap(), None);

        for damaged in [&two[..3], &two[..5], &two] {
            assert!(matches!(call(damaged).read_single::<Value>().await, Err(ApiError::Malformed(_))));
        }
        assert!(matches!(call(&[0, 255, 255, 255, 255]).read_single::<Value>().await, Err(ApiError::Limit { .. })));
    }

    #[tokio::test]
    async fn silence_gives_keepalives_and_a_vanished_source_an_error() {
        let (sender, mut source) = tokio::sync::mpsc::channel(1);
        let source = futures_util::stream::poll_fn(move |context| source.poll_recv(context)).boxed();
        let timing = Timing { deadline: Deadline::default(), keepalive: Duration::from_millis(1) };
        let mut event_stream = EventStream { source, keepalive: "ping".into(), timing };
        assert!(matches!(event_stream.next().await, Frames::More(bytes) if bytes == "ping"));
        drop(sender);
        let end = event_stream.next().await.into_bytes();
        assert_eq!(end[0], END_OF_STREAM);
        assert_eq!(serde_json::from_slice::<Value>(&end[HEADER_BYTES..]).unwrap()["error"]["code"], "internal");
    }
}
