//! How a router reaches the servers that its guest may reach.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::authority::with_defaults;

/// A guest's own keepalive probes end in its slot. These keep a silent connection in the tables of NAT gateways, and find
/// a server that has vanished, after about as long as Linux repeats unanswered data.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const KEEPALIVE_PROBES: u32 = 14;

/// This client trusts what the host trusts, or what `SSL_CERT_FILE` names.
static TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(with_defaults(ClientConfig::builder_with_provider).with_root_certificates(roots).with_no_client_auth())
        .into()
});

/// Opens the sockets that face servers. A router passes it only addresses that it has checked.
pub trait Upstream: Send + Sync {
    /// The router limits how long this may take.
    fn connect_tcp(&self, address: SocketAddrV4) -> BoxFuture<'_, io::Result<TcpStream>>;

    /// Returns a socket that is connected to `address`. This must not block.
    fn connect_udp(&self, address: SocketAddrV4) -> io::Result<UdpSocket>;

    /// Returns the TLS client that verifies the servers of intercepted connections.
    fn tls_connector(&self) -> TlsConnector {
        TLS.clone()
    }
}

/// The default upstream, which opens ordinary sockets on the host.
pub struct HostNetwork;

impl Upstream for HostNetwork {
    fn connect_tcp(&self, address: SocketAddrV4) -> BoxFuture<'_, io::Result<TcpStream>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
            sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
            sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
            Ok(stream)
        })
    }

    fn connect_udp(&self, address: SocketAddrV4) -> io::Result<UdpSocket> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect(address).map(|()| socket)
    }
}
