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

use crate::daemon::{Daemon, RETRY_INTERVAL};
use crate::model::{DaemonError, Disconnect, Error, Result, VmError, VmId};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);

/// Opens connections to one guest, from its start until a pause, a rollback or its end cuts them.
#[derive(Clone)]
pub struct GuestConnector {
    daemon: Daemon,
    shared: Arc<Shared>,
    cut: CancellationToken,
}

struct Shared {
    first_vm: VmId,
    vm: Mutex<VmId>,
    protocol: Mutex<Protocol>,
    traffic: Notify,
    disconnect_reason: OnceLock<Disconnect>,
}

impl GuestConnector {
    pub(crate) fn new(daemon: Daemon, id: VmId) -> Self {
        let (traffic, disconnect_reason) = Default::default();
        let protocol = Protocol::CURRENT.into();
        let shared = Shared { first_vm: id.clone(), vm: id.into(), protocol, traffic, disconnect_reason };
        Self { daemon, shared: shared.into(), cut: CancellationToken::new() }
    }

    /// Stays the same for as long as its connections do.
    pub fn name(&self) -> &str {
        &self.shared.first_vm
    }

    /// Passes the connections to a VM that has joined the network slot.
    pub(crate) fn pass_to(&self, vm: &VmId) {
        *self.shared.vm.lock() = vm.clone();
    }

    /// Sets the protocol level of a guest that was not booted just now, and whose agent may be an earlier release's.
    pub(crate) fn set_protocol(&self, protocol: Protocol) {
        *self.shared.protocol.lock() = protocol;
    }

    /// Resolves once anybody has connected or sent something since it last did.
    pub(crate) async fn traffic(&self) {
        self.shared.traffic.notified().await;
    }

    pub(crate) async fn dial(&self, kind: u8) -> Result<OwnedFd> {
        let vm = self.shared.vm.lock().clone();
        self.daemon.dial(kind, &vm).await
    }

    /// Fails every connection. A dead guest sends no reset, so they would otherwise wait for ever.
    pub(crate) fn disconnect(&self) {
        self.cut.cancel();
    }

    /// Fails every connection, and keeps the cause for the clients that were connected.
    pub(crate) fn disconnect_for(&self, cause: Disconnect) {
        let _ = self.shared.disconnect_reason.set(cause);
        self.disconnect();
    }

    /// Waits up to `limit` for [`Self::disconnect_reason`]. A dying guest may close a connection before the node knows
    /// of its death.
    pub async fn disconnect_reason_within(&self, limit: Duration) -> Option<Disconnect> {
        self.until_disconnected(tokio::time::sleep(limit)).await;
        self.disconnect_reason()
    }

    /// `None` while the guest's connections last.
    pub fn disconnect_reason(&self) -> Option<Disconnect> {
        self.shared.disconnect_reason.get().cloned()
    }

    pub(crate) async fn until_disconnected<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.cut.run_until_cancelled(work).await
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.cut.is_cancelled()
    }

    /// Connects to a port of the agent's, or to one on the workload's address.
    pub(crate) async fn connect(&self, port: u16) -> Result<GuestStream> {
        let protocol = *self.shared.protocol.lock();
        self.connect_as(protocol, port).await
    }

    /// Connects to a port, supposing that the agent has this protocol level.
    pub(crate) async fn connect_as(&self, protocol: Protocol, port: u16) -> Result<GuestStream> {
        self.shared.traffic.notify_one();
        let socket = self.cut.run_until_cancelled(self.socket()).await.ok_or(VmError::Stopped)??;
        let connecting = async {
            socket.set_nodelay(true)?;
            tokio::time::timeout(CONNECT_LIMIT, socket.connect(protocol.address_of(port).into())).await?
        };
        match self.cut.run_until_cancelled(connecting).await.ok_or(VmError::Stopped)? {
            Ok(stream) => {
                let cut = || Box::pin(self.cut.clone().cancelled_owned());
                Ok(GuestStream { stream, connector: self.clone(), read_cut: cut(), write_cut: cut() })
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Err(VmError::PortClosed(port).into()),
            Err(source) => Err(VmError::Connect { port, source }.into()),
        }
    }

    /// Waits for a daemon that is restarting, as the guest itself does.
    async fn socket(&self) -> Result<TcpSocket> {
        let began = Instant::now();
        loop {
            match self.dial(DIAL_GUEST).await {
                Err(Error::Daemon(DaemonError::Unreachable(_))) if began.elapsed() < CONNECT_LIMIT => {
                    tokio::time::sleep(RETRY_INTERVAL).await
                }
                outcome => return Ok(TcpSocket::from_std_stream(outcome?.into())),
            }
        }
    }

    /// Connects on behalf of a user: to any port but the agent's private ones, and perhaps on the guest's loopback.
    pub(crate) async fn connect_for_user(&self, port: u16, loopback: bool) -> Result<GuestStream> {
        if [CONTROL_PORT, TUNNEL_PORT].contains(&port) {
            return Err(VmError::PortClosed(port).into());
        }
        match self.connect(port).await {
            Err(Error::Vm(VmError::PortClosed(_))) if loopback => {}
            outcome => return outcome,
        }
        let mut tunnel = self.connect(TUNNEL_PORT).await?;
        let opening = async {
            tunnel.write_u16(port).await?;
            tunnel.read_u8().await
        };
        match tokio::time::timeout(CONNECT_LIMIT, opening).await {
            Ok(Ok(TUNNEL_OPEN)) => Ok(tunnel),
            _ => Err(VmError::PortClosed(port).into()),
        }
    }
}

/// A connection to a guest. It fails, rather than ends, when the guest's VM does.
pub struct GuestStream {
    stream: TcpStream,
    connector: GuestConnector,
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
        self.connector.shared.traffic.notify_one();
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
        if self.connector.is_disconnected() {
            let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
        }
    }
}
