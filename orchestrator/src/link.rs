//! TCP connections to a guest.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use aenv_proto::daemon::DIAL_GUEST;
use aenv_proto::guest::{CONTROL_PORT, Protocol, TUNNEL_OPEN, TUNNEL_PORT};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::cut::Cut;
use crate::daemon::{Daemon, RETRY_INTERVAL};
use crate::error::{Error, Result};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);

/// The way into one network slot.
#[derive(Clone)]
pub struct Link {
    daemon: Daemon,
    shared: Arc<Shared>,
    cut: CancellationToken,
}

struct Shared {
    first_machine: String,
    machine: Mutex<String>,
    protocol: Mutex<Protocol>,
    traffic: Notify,
    cause_of_cut: OnceLock<Cut>,
}

impl Link {
    pub fn new(daemon: Daemon, id: String) -> Self {
        let (traffic, cause_of_cut) = Default::default();
        let protocol = Protocol::CURRENT.into();
        let shared = Shared { first_machine: id.clone(), machine: id.into(), protocol, traffic, cause_of_cut };
        Self { daemon, shared: shared.into(), cut: CancellationToken::new() }
    }

    /// Stays the same for as long as its connections do.
    pub fn name(&self) -> &str {
        &self.shared.first_machine
    }

    /// To a machine that has joined the slot.
    pub fn pass_to(&self, machine: &str) {
        machine.clone_into(&mut self.shared.machine.lock());
    }

    /// For a guest that was not booted just now, and whose agent may be an earlier release's.
    pub fn set_protocol(&self, protocol: Protocol) {
        *self.shared.protocol.lock() = protocol;
    }

    /// Resolves once anybody has connected or sent something since it last did.
    pub async fn traffic(&self) {
        self.shared.traffic.notified().await;
    }

    pub async fn dial(&self, kind: u8) -> Result<OwnedFd> {
        let machine = self.shared.machine.lock().clone();
        self.daemon.dial(kind, &machine).await
    }

    /// Fails every connection. A dead guest sends no reset, so they would otherwise wait for ever.
    pub fn cut(&self) {
        self.cut.cancel();
    }

    /// The same for a guest that clients may be connected to.
    pub fn cut_by(&self, cause: Cut) {
        let _ = self.shared.cause_of_cut.set(cause);
        self.cut();
    }

    pub fn cause_of_cut(&self) -> Option<Cut> {
        self.shared.cause_of_cut.get().cloned()
    }

    pub async fn until_cut<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.cut.run_until_cancelled(work).await
    }

    pub fn is_cut(&self) -> bool {
        self.cut.is_cancelled()
    }

    /// Connects to a port of the agent's, or to one on the workload's address.
    pub async fn connect(&self, port: u16) -> Result<GuestStream> {
        let protocol = *self.shared.protocol.lock();
        self.connect_as(protocol, port).await
    }

    /// The same, supposing that the agent has this level.
    pub async fn connect_as(&self, protocol: Protocol, port: u16) -> Result<GuestStream> {
        self.shared.traffic.notify_one();
        let socket = self.cut.run_until_cancelled(self.socket()).await.ok_or(Error::Stopped)??;
        let connecting = async {
            socket.set_nodelay(true)?;
            tokio::time::timeout(CONNECT_LIMIT, socket.connect(protocol.address_of(port).into())).await?
        };
        match self.cut.run_until_cancelled(connecting).await.ok_or(Error::Stopped)? {
            Ok(stream) => {
                let cut = || Box::pin(self.cut.clone().cancelled_owned());
                Ok(GuestStream { stream, link: self.clone(), read_cut: cut(), write_cut: cut() })
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(Error::PortClosed(port)),
            Err(source) => Err(Error::Connect { port, source }),
        }
    }

    /// Waits for a daemon that is restarting, as the guest itself does.
    async fn socket(&self) -> Result<TcpSocket> {
        let began = Instant::now();
        loop {
            match self.dial(DIAL_GUEST).await {
                Err(Error::DaemonAway(_)) if began.elapsed() < CONNECT_LIMIT => {
                    tokio::time::sleep(RETRY_INTERVAL).await
                }
                outcome => return Ok(TcpSocket::from_std_stream(outcome?.into())),
            }
        }
    }

    /// Connects on behalf of a user: to any port but the agent's private ones, and perhaps on the guest's loopback.
    pub async fn connect_for_user(&self, port: u16, loopback: bool) -> Result<GuestStream> {
        if [CONTROL_PORT, TUNNEL_PORT].contains(&port) {
            return Err(Error::PortClosed(port));
        }
        match self.connect(port).await {
            Err(Error::PortClosed(_)) if loopback => {}
            outcome => return outcome,
        }
        let mut tunnel = self.connect(TUNNEL_PORT).await?;
        let opening = async {
            tunnel.write_u16(port).await?;
            tunnel.read_u8().await
        };
        match tokio::time::timeout(CONNECT_LIMIT, opening).await {
            Ok(Ok(TUNNEL_OPEN)) => Ok(tunnel),
            _ => Err(Error::PortClosed(port)),
        }
    }
}

/// A connection to a guest. It fails, rather than ends, when the guest's machine does.
pub struct GuestStream {
    stream: TcpStream,
    link: Link,
    // One each, because the two directions may be polled by different tasks.
    read_cut: Pin<Box<WaitForCancellationFutureOwned>>,
    write_cut: Pin<Box<WaitForCancellationFutureOwned>>,
}

fn unless_cut<T>(
    progress: Poll<io::Result<T>>,
    cut: &mut Pin<Box<WaitForCancellationFutureOwned>>,
    context: &mut Context<'_>,
) -> Poll<io::Result<T>> {
    match progress {
        Poll::Pending => cut.as_mut().poll(context).map(|()| {
            Err(io::Error::new(io::ErrorKind::ConnectionAborted, "the sandbox was paused, rolled back or ended"))
        }),
        ready => ready,
    }
}

impl AsyncRead for GuestStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        unless_cut(Pin::new(&mut self.stream).poll_read(context, buffer), &mut self.read_cut, context)
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.link.shared.traffic.notify_one();
        unless_cut(Pin::new(&mut self.stream).poll_write(context, data), &mut self.write_cut, context)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Drop for GuestStream {
    fn drop(&mut self) {
        // A socket that went on saying goodbye to a dead guest would keep its namespace alive for minutes.
        if self.link.is_cut() {
            let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
        }
    }
}
