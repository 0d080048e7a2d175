//! Listens on a port that speaks HTTP/2 and HTTP/1.1, with or without TLS.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::spawn_background;
use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tower::Service;

use crate::control::ApiError;

/// Longer than the SDKs keep an idle connection, so that they never use one that is being closed.
const IDLE_LIMIT: Duration = Duration::from_secs(640);
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(60);
const BACKLOG: u32 = 4096;
const TLS_HANDSHAKE: u8 = 0x16;
/// Each open command holds one stream.
const MAX_STREAMS: u32 = 16_384;
const STREAM_WINDOW: u32 = 1 << 20;
/// The uploads on a connection hold each other up only when this many windows are stuck.
const CONNECTION_WINDOW: u32 = 256 * STREAM_WINDOW;

/// Marks a request that came over TLS.
#[derive(Clone, Copy)]
pub struct Encrypted;

pub trait Handler: Send + Sync {
    fn answer(&self, request: Request<Incoming>) -> BoxFuture<'_, Response>;
}

/// Who may speak without TLS.
#[derive(Clone, Copy, PartialEq)]
pub enum Plain {
    Anybody,
    Loopback,
    Nobody,
}

pub struct Listener {
    pub tls: TlsAcceptor,
    pub plain: Plain,
    pub handler: Arc<dyn Handler>,
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(header::CONTENT_TYPE).is_some_and(|name| name.as_bytes().starts_with(b"application/grpc"))
}

pub async fn call(router: &axum::Router, request: Request<Body>) -> Response {
    let Ok(response) = router.clone().call(request).await;
    response
}

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    // Accepted connections inherit it.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Listener {
    pub async fn serve(self, socket: TcpListener) -> Infallible {
        let listener = Arc::new(self);
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => spawn_background("a connection", listener.clone().negotiate(stream, peer)),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Tells TLS from plain HTTP by the first byte. Clients choose the scheme of a sandbox's port themselves, and they
    /// choose differently, so one port serves both.
    async fn negotiate(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let mut first = [0];
        tokio::time::timeout(IDLE_LIMIT, stream.peek(&mut first)).await??;
        if first == [TLS_HANDSHAKE] {
            let stream = tokio::time::timeout(HANDSHAKE_LIMIT, self.tls.accept(stream)).await??;
            self.serve_http(stream, Some(Encrypted), true).await;
        } else {
            let is_allowed =
                self.plain == Plain::Anybody || self.plain == Plain::Loopback && peer.ip().to_canonical().is_loopback();
            self.serve_http(stream, None, is_allowed).await;
        }
        Ok(())
    }

    async fn serve_http(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        encrypted: Option<Encrypted>,
        is_allowed: bool,
    ) {
        let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
            let listener = self.clone();
            async move {
                if !is_allowed {
                    return Ok(ApiError::new(StatusCode::FORBIDDEN, "this node wants TLS; use https").into_response());
                }
                encrypted.map(|mark| request.extensions_mut().insert(mark));
                // HTTP/2 has the host only in its URI.
                if let Some(host) = request.uri().authority().and_then(|host| HeaderValue::from_str(host.as_str()).ok())
                {
                    request.headers_mut().insert(header::HOST, host);
                }
                Ok::<_, Infallible>(listener.handler.answer(request).await)
            }
        });
        let mut http = auto::Builder::new(TokioExecutor::new());
        http.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_LIMIT)
            .keep_alive_timeout(IDLE_LIMIT)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        // Clients hang up as they please.
        let _ = http.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
    }
}
