//! Listening sockets, and HTTP/1.1 on them.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use aenv_proto::guest::HOST_ADDRESS;
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};

use crate::error::{Context, OsError};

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
}

impl Port {
    pub async fn bind(port: u16, peers: Peers) -> Result<Self, OsError> {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
        Ok(Self { listener: listener.context(format_args!("listen on port {port}"))?, peers })
    }

    pub async fn accept(&self) -> TcpStream {
        loop {
            match self.listener.accept().await {
                Ok((stream, peer)) if self.admits(peer) && stream.set_nodelay(true).is_ok() => return stream,
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    fn admits(&self, peer: SocketAddr) -> bool {
        self.peers == Peers::Any || peer.ip() == HOST_ADDRESS
    }

    /// Connections have no idle limit: a timer would wake an idle guest, and the host closes what it stops using.
    pub async fn serve_http(self, router: Router) {
        // This builds each route's service once instead of on every request.
        let router: Router = router.with_state(());
        loop {
            let stream = TokioIo::new(self.accept().await);
            let service = TowerToHyperService::new(router.clone());
            tokio::spawn(http1::Builder::new().auto_date_header(false).serve_connection(stream, service));
        }
    }
}
