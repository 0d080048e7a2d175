//! The connections to one node's cluster port. One HTTP/2 connection carries calls, and another carries guest traffic.
//! Each request that upgrades, such as a WebSocket, gets an HTTP/1.1 connection of its own.

use std::io;
use std::time::Duration;

use aenv_service::tasks::spawn_background;
use axum::body::Body;
use axum::http::uri::Authority;
use axum::http::{Request, Response, Uri, Version, header};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::client::TlsStream;

use crate::secret::NAME;
use crate::{Error, Result, Secret, version};

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Closing the connection ends every stream to the node, so a busy node gets time to answer a ping.
const PING_LIMIT: Duration = Duration::from_secs(15);
const STREAM_WINDOW: u32 = 1 << 20;
/// Clients that do not read hold up the others only when a thousand windows are stuck.
const CONNECTION_WINDOW: u32 = 1 << 30;

type SharedConnection = Mutex<Option<http2::SendRequest<Body>>>;

pub struct Channel {
    pub address: String,
    secret: Secret,
    calls: SharedConnection,
    /// Guests that do not read can stall this connection, which is why calls have their own.
    traffic: SharedConnection,
}

impl Channel {
    pub fn new(address: String, secret: &Secret) -> Self {
        Self { address, secret: secret.clone(), calls: Mutex::default(), traffic: Mutex::default() }
    }

    /// Sends a request over the connection for calls.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.send_over(&self.calls, request).await
    }

    /// Sends a request over the connection for guest traffic and other bulk data.
    pub async fn send_traffic(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        self.send_over(&self.traffic, request).await
    }

    async fn send_over(&self, shared: &SharedConnection, mut request: Request<Body>) -> Result<Response<Incoming>> {
        version::stamp(request.headers_mut());
        let host = request.headers_mut().remove(header::HOST);
        let host = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("https").authority(host.unwrap_or(Authority::from_static(NAME)));
        *request.uri_mut() = uri.path_and_query(path).build().map_err(|error| self.disconnected(error))?;
        *request.version_mut() = Version::HTTP_2;
        let mut connection = self.within_limit(self.open(shared)).await?;
        connection.send_request(request).await.map_err(|error| self.disconnected(error))
    }

    /// Sends a request over a new connection, which the response can upgrade.
    pub async fn send_upgrade(&self, mut request: Request<Body>) -> Result<Response<Incoming>> {
        version::stamp(request.headers_mut());
        let stream = self.within_limit(self.connect()).await?;
        let (mut connection, driver) = http1::handshake(stream).await.map_err(|error| self.disconnected(error))?;
        spawn_background("upgraded connection to a node", driver.with_upgrades());
        connection.send_request(request).await.map_err(|error| self.disconnected(error))
    }

    /// The error for a request that may have reached the node.
    pub fn disconnected(&self, cause: impl ToString) -> Error {
        Error::Disconnected(self.address.clone(), cause.to_string())
    }

    /// Every failure to connect passes through here. No request has been sent at that point.
    async fn within_limit<T>(&self, connecting: impl Future<Output = io::Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(CONNECT_LIMIT, connecting).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map_err(|error| Error::Unreachable(self.address.clone(), error))
    }

    async fn open(&self, shared: &SharedConnection) -> io::Result<http2::SendRequest<Body>> {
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
        spawn_background("connection to a node", driver);
        Ok(shared.insert(connection).clone())
    }

    async fn connect(&self) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        self.secret.connector.connect(NAME.try_into().map_err(io::Error::other)?, stream).await.map(TokioIo::new)
    }
}
