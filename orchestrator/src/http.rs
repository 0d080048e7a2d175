//! One HTTP/1.1 connection to a guest agent or to Firecracker. Either may be hostile, so answers are cut short.

use std::io;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

const MAX_ANSWER_BYTES: usize = 64 << 10;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn json(value: &impl Serialize) -> Body {
    let bytes = serde_json::to_vec(value).expect("requests are plain data with string keys");
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub struct Connection {
    sender: http1::SendRequest<Body>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Self> {
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Self { sender, _driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// An answer other than a success is an error that holds its text.
    pub async fn call(&mut self, method: Method, path: &str, body: Body) -> io::Result<()> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "localhost")
            .header(header::CONTENT_TYPE, "application/json")
            .body(body)
            .map_err(io::Error::other)?;
        self.sender.ready().await.map_err(with_cause)?;
        let (answer, text) = self.sender.send_request(request).await.map_err(with_cause)?.into_parts();
        let text = Limited::new(text, MAX_ANSWER_BYTES).collect().await.map_err(io::Error::other)?.to_bytes();
        if answer.status.is_success() {
            return Ok(());
        }
        Err(io::Error::other(format!("{}: {}", answer.status, String::from_utf8_lossy(&text).trim())))
    }
}

fn with_cause(error: hyper::Error) -> io::Error {
    match std::error::Error::source(&error) {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => io::Error::other(error),
    }
}
