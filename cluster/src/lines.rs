//! Streams of messages, as one JSON value a line.

use std::convert::Infallible;
use std::io;

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

const LONGEST: usize = 16 << 20;

pub fn encode(message: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(message).expect("messages are plain data with string keys");
    line.push(b'\n');
    line.into()
}

pub fn body(lines: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    Body::from_stream(lines.map(Ok::<_, Infallible>))
}

pub fn decode<T: DeserializeOwned>(body: Body) -> BoxStream<'static, io::Result<T>> {
    let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(LONGEST));
    lines.map(|line| Ok(serde_json::from_str(&line.map_err(io::Error::other)?)?)).boxed()
}
