//! The way to one node's cluster port: an HTTP/2 connection for calls, another for what passes to guests, and one of HTTP/1.1 for each upgrade.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::uri::Authority;
use axum::http::{Method, Request, Response, Uri, Version, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::client::TlsStream;

use crate::secret::NAME;
use crate::wire::{INTERNAL_HEADER, PREFIX};
use crate::{Error, Result, Secret};

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A cut ends every stream to the node, so a busy one gets time.
const PING_LIMIT: Duration = Duration::from_secs(15);
const STREAM_WINDOW: u32 = 1 << 20;
/// Clients that do not read hold up the others only when a thousand windows are stuck.
const CONNECTION_WINDOW: u32 = 1 << 30;

type Shared = Mutex<Option<http2::SendRequest<Body>>>;

pub struct Channel {
    pub address: String,
    secret: Secret,
    calls: Shared,
    /// Guests that do not read can stall this one.
    traffic: Shared,
}

impl Channel {
    pub fn new(address: String, secret: &Secret) -> Self {
        Self { address, secret: secret.clone(), calls: Mutex::default(), traffic: Mutex::default() }
    }

    /// A call that only members may make.
    pub async fn call(&self, name: &str, body: Body) -> Result<Response<Incoming>> {
        let request = Request::builder().method(Method::POST).uri(format!("{PREFIX}/{name}"));
        let request = request.header(INTERNAL_HEADER, "1").header(header::CONTENT_TYPE, "application/json");
        self.send(request.body(body).expect("the names of calls are constants")).await
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.send_over(&self.calls, request).await
    }

    pub async fn send_traffic(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.send_over(&self.traffic, request).await
    }

    async fn send_over(&self, shared: &Shared, mut request: Request<Body>) -> Result<Response<Incoming>> {
        let host = request.headers_mut().remove(header::HOST);
        let host = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("https").authority(host.unwrap_or(Authority::from_static(NAME)));
        *request.uri_mut() = uri.path_and_query(path).build().map_err(|error| self.cut(error))?;
        *request.version_mut() = Version::HTTP_2;
        let mut connection = self.in_time(self.open(shared)).await?;
        connection.send_request(request).await.map_err(|error| self.cut(error))
    }

    /// The answer can be upgraded.
    pub async fn send_alone(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let stream = self.in_time(self.connect()).await?;
        let (mut connection, driver) = http1::handshake(stream).await.map_err(|error| self.cut(error))?;
        tokio::spawn(driver.with_upgrades());
        connection.send_request(request).await.map_err(|error| self.cut(error))
    }

    pub fn cut(&self, cause: impl ToString) -> Error {
        Error::Cut(self.address.clone(), cause.to_string())
    }

    async fn in_time<T>(&self, connecting: impl Future<Output = io::Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(CONNECT_LIMIT, connecting).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| Error::Unreachable(self.address.clone(), error))
    }

    async fn open(&self, shared: &Shared) -> io::Result<http2::SendRequest<Body>> {
        let mut shared = shared.lock().await;
        if let Some(connection) = shared.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(connection.clone());
        }
        let mut options = http2::Builder::new(TokioExecutor::new());
        options
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_LIMIT)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let (connection, driver) = options.handshake(self.connect().await?).await.map_err(io::Error::other)?;
        tokio::spawn(driver);
        Ok(shared.insert(connection).clone())
    }

    async fn connect(&self) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        self.secret.connector.connect(NAME.try_into().map_err(io::Error::other)?, stream).await.map(TokioIo::new)
    }
}
