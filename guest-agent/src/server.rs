//! Listening sockets, and HTTP/1.1 on them.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::HOST_ADDRESS;
use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::acks::{AckTracker, TrackedStream};
use crate::connections::{Connection, Connections};
use crate::error::{Context, OsError};
use crate::uplink;

/// The listen queue is long, because each command is a connection and a burst arrives faster than commands start. The
/// kernel may reset connections that do not fit.
const BACKLOG: u32 = 4096;
/// Accepting fails while memory or descriptors are short, and retrying at once would starve whoever frees them.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peers {
    Any,
    Host,
}

pub struct Port {
    listener: TcpListener,
    peers: Peers,
    connections: Arc<Connections>,
}

impl Port {
    /// Listens where the node reaches the port, whatever the workload does to its own network.
    pub fn bind(port: u16, peers: Peers, connections: Arc<Connections>) -> Result<Self, OsError> {
        Self::listen(uplink::within(TcpSocket::new_v4), port, peers, connections)
    }

    /// Listens where the workload's programs reach the port.
    pub fn bind_for_workload(port: u16, connections: Arc<Connections>) -> Result<Self, OsError> {
        Self::listen(TcpSocket::new_v4(), port, Peers::Any, connections)
    }

    fn listen(
        socket: io::Result<TcpSocket>,
        port: u16,
        peers: Peers,
        connections: Arc<Connections>,
    ) -> Result<Self, OsError> {
        let listen = || {
            let socket = socket?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::UNSPECIFIED, port).into())?;
            socket.listen(BACKLOG)
        };
        Ok(Self { listener: listen().context(format_args!("listen on port {port}"))?, peers, connections })
    }

    pub async fn accept(&self) -> (TcpStream, Connection) {
        loop {
            match self.listener.accept().await {
                Ok((stream, peer)) => {
                    let from_host = peer.ip() == HOST_ADDRESS;
                    if (from_host || self.peers == Peers::Any) && stream.set_nodelay(true).is_ok() {
                        return (stream, self.connections.admit(from_host));
                    }
                }
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    /// Connections have no idle limit: a timer would wake an idle guest, and the host closes what it stops using.
    /// Each request carries its [`Connection`] as an extension.
    pub async fn serve_http(self, router: Router) {
        // This builds each route's service once instead of on every request.
        let router: Router = router.with_state(());
        loop {
            let (stream, connection) = self.accept().await;
            tokio::spawn(serve_connection(stream, connection, router.clone()));
        }
    }
}

pub async fn serve_connection(stream: TcpStream, connection: Connection, router: Router) {
    let routes = TowerToHyperService::new(router);
    let serving = connection.clone().serve(stream, async move |stream| {
        let acks = AckTracker::default();
        let stream = TrackedStream::new(stream, acks.clone());
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(connection.clone());
            request.extensions_mut().insert(acks.clone());
            routes.call(request)
        });
        http1::Builder::new().auto_date_header(false).serve_connection(TokioIo::new(stream), service).await
    });
    serving.await;
}
