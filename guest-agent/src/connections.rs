//! Tracks the order in which connections arrived, on all ports together.
//!
//! A restored guest holds connections whose peers are gone. No packet would ever tell it so, and the agent must close
//! them itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;

#[derive(Default)]
pub struct Connections {
    accepted: AtomicU64,
    oldest_alive: watch::Sender<u64>,
}

impl Connections {
    pub fn admit(self: &Arc<Self>, from_host: bool) -> Connection {
        Connection { all: self.clone(), serial: self.accepted.fetch_add(1, Ordering::Relaxed), from_host }
    }
}

#[derive(Clone)]
pub struct Connection {
    all: Arc<Connections>,
    serial: u64,
    /// A peer inside the guest is restored along with the agent, so its connection is never stale.
    from_host: bool,
}

impl Connection {
    /// Ends the host's older connections. It only wakes their tasks, so the caller's answer goes out first.
    pub fn end_older(&self) {
        self.all.oldest_alive.send_modify(|oldest| *oldest = self.serial.max(*oldest));
    }

    /// Runs `work` until it is done or a newer connection ends this one.
    pub async fn serve<T>(self, mut stream: TcpStream, work: impl AsyncFnOnce(&mut TcpStream) -> T) {
        let mut oldest_alive = self.all.oldest_alive.subscribe();
        tokio::select! {
            biased;
            _ = oldest_alive.wait_for(|oldest| *oldest > self.serial), if self.from_host => {}
            _ = work(&mut stream) => return,
        }
        // The connection is reset, because after an orderly close the kernel would keep the socket and retransmit to a
        // peer that is gone.
        let _ = rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, ErrorKind};
    use std::net::Ipv4Addr;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    async fn open_echo(all: &Arc<Connections>, from_host: bool) -> (Connection, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (stream, connection) = (listener.accept().await.unwrap().0, all.admit(from_host));
        tokio::spawn(connection.clone().serve(stream, async |stream| {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await
        }));
        (connection, peer)
    }

    async fn echo(peer: &mut TcpStream) -> io::Result<u8> {
        peer.write_u8(7).await?;
        peer.read_u8().await
    }

    #[tokio::test]
    async fn only_the_hosts_older_connections_are_reset() {
        let all = Arc::default();
        let (_, mut older) = open_echo(&all, true).await;
        let (_, mut local) = open_echo(&all, false).await;
        let (connection, mut own) = open_echo(&all, true).await;
        let (_, mut newer) = open_echo(&all, true).await;
        assert_eq!(echo(&mut older).await.unwrap(), 7);

        connection.end_older();
        assert_eq!(older.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        for peer in [&mut local, &mut own, &mut newer] {
            assert_eq!(echo(peer).await.unwrap(), 7);
        }
    }
}
