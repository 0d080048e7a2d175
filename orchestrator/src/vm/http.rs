//! One HTTP/1.1 connection to a guest agent or to Firecracker. Either may be hostile, so answers are cut short.

use std::io::{self, Read};

use aenv_proto::guest::{PROTOCOL_HEADER, Protocol};
use aenv_service::tasks::spawn_owned;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

const MAX_ANSWER_BYTES: usize = 64 << 10;
const FRAME_BYTES: u64 = 256 << 10;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn json(value: &impl Serialize) -> Body {
    let bytes = serde_json::to_vec(value).expect("requests are plain data with string keys");
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// Reads on a thread of its own.
pub fn stream(mut reader: impl Read + Send + 'static) -> Body {
    let (sender, mut frames) = tokio::sync::mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        loop {
            let mut data = Vec::with_capacity(FRAME_BYTES as usize);
            let frame = match (&mut reader).take(FRAME_BYTES).read_to_end(&mut data) {
                Ok(0) => return,
                outcome => outcome.map(|_| Frame::data(Bytes::from(data))),
            };
            if sender.blocking_send(frame).is_err() {
                return;
            }
        }
    });
    StreamBody::new(futures_util::stream::poll_fn(move |context| frames.poll_recv(context))).boxed_unsync()
}

pub struct Connection {
    sender: http1::SendRequest<Body>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
    /// What the last answer said, if the peer is an agent.
    pub protocol: Protocol,
}

impl Connection {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Self> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Self { sender, _driver: spawn_owned(driver), protocol: Protocol::default() })
    }

    pub async fn call(&mut self, method: Method, path: &str, body: Body) -> io::Result<()> {
        text(self.open(method, path, body).await?).await.map(drop)
    }

    /// An answer other than a success is an error that holds its text.
    pub async fn open(&mut self, method: Method, path: &str, body: Body) -> io::Result<Incoming> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "localhost")
            .header(header::CONTENT_TYPE, "application/json")
            .body(body)
            .map_err(io::Error::other)?;
        self.sender.ready().await.map_err(with_cause)?;
        let (answer, body) = self.sender.send_request(request).await.map_err(with_cause)?.into_parts();
        let level = answer.headers.get(PROTOCOL_HEADER).and_then(|level| level.to_str().ok()?.parse().ok());
        self.protocol = level.map(Protocol).unwrap_or_default();
        if answer.status.is_success() {
            return Ok(body);
        }
        Err(io::Error::other(Refusal(text(body).await?)))
    }
}

/// The peer's own words.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

async fn text(body: Incoming) -> io::Result<String> {
    let bytes = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(io::Error::other)?.to_bytes();
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn with_cause(error: hyper::Error) -> io::Error {
    match std::error::Error::source(&error) {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => io::Error::other(error),
    }
}
