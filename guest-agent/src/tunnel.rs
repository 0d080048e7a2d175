//! Lets the host reach servers that listen on the guest's loopback only.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use aenv_proto::guest::{CONTROL_PORT, TUNNEL_OPEN, TUNNEL_PORT};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;

use crate::server::Port;

const BUFFER_BYTES: usize = 64 << 10;

pub async fn serve(port: Port) {
    loop {
        let (stream, connection) = port.accept().await;
        tokio::spawn(connection.serve(stream, relay));
    }
}

async fn relay(host: &mut TcpStream) -> io::Result<()> {
    let port = host.read_u16().await?;
    if port == CONTROL_PORT || port == TUNNEL_PORT {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut server = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(server) => server,
        Err(_) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await?,
    };
    server.set_nodelay(true)?;
    host.write_u8(TUNNEL_OPEN).await?;
    let copied = copy_bidirectional_with_sizes(host, &mut server, BUFFER_BYTES, BUFFER_BYTES).await;
    if copied.is_err() {
        // The connection is reset, because after an orderly close the client could mistake a truncated reply for a
        // complete one.
        rustix::net::sockopt::set_socket_linger(host, Some(std::time::Duration::ZERO))?;
    }
    copied.map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    async fn ask_for(port: u16) -> (TcpStream, tokio::task::JoinHandle<io::Result<()>>) {
        let entrance = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let mut host = TcpStream::connect(entrance.local_addr().unwrap()).await.unwrap();
        let relay = tokio::spawn(async move { relay(&mut entrance.accept().await.unwrap().0).await });
        host.write_u16(port).await.unwrap();
        (host, relay)
    }

    #[tokio::test]
    async fn a_reply_follows_a_half_close() {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (mut host, _relay) = ask_for(server.local_addr().unwrap().port()).await;
        assert_eq!(host.read_u8().await.unwrap(), TUNNEL_OPEN);
        host.write_all(b"ping").await.unwrap();
        host.shutdown().await.unwrap();

        let (mut peer, _) = server.accept().await.unwrap();
        let mut text = String::new();
        peer.read_to_string(&mut text).await.unwrap();
        peer.write_all(b" pong").await.unwrap();
        drop(peer);
        host.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "ping pong");
    }

    #[tokio::test]
    async fn the_agents_own_ports_are_refused() {
        for port in [CONTROL_PORT, TUNNEL_PORT] {
            let (_host, relay) = ask_for(port).await;
            assert_eq!(relay.await.unwrap().unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        }
    }
}
