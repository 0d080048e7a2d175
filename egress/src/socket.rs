//! A TCP socket that is reset unless it is told that all went well. A FIN would make a truncated stream look complete.

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::{Shutdown, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

const DELIVERY_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Clones share the socket, so that one can read, one write, and one decide how it ends.
#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    socket: TcpStream,
    write_failed: AtomicBool,
    /// The kernel reports a reset only once. If a write or a peek took that report, the reader would otherwise see a
    /// FIN.
    was_reset: AtomicBool,
}

impl Socket {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        Ok(Self(Arc::new(Shared { socket, write_failed: false.into(), was_reset: false.into() })))
    }

    pub fn close_orderly(&self) -> io::Result<()> {
        Ok(sockopt::set_socket_linger(&self.0.socket, None)?)
    }

    pub fn write_failed(&self) -> bool {
        self.0.write_failed.load(Relaxed)
    }

    /// Returns once the peer has sent something or hung up. It takes nothing away from the reader.
    pub async fn readable(&self) {
        if self.0.socket.peek(&mut [0]).await.is_err() {
            self.0.was_reset.store(true, Relaxed);
        }
    }

    /// Returns once the peer has acknowledged all that was written, or is gone. A reset discards what it has not.
    pub async fn delivered(&self) {
        while self.unacknowledged_bytes() > 0 && self.0.socket.peer_addr().is_ok() {
            tokio::time::sleep(DELIVERY_CHECK_INTERVAL).await;
        }
    }

    fn unacknowledged_bytes(&self) -> libc::c_int {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the socket is open, and this request writes one `int`. If it fails, the count stays 0.
        unsafe { libc::ioctl(self.0.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes
    }

    fn note_failed_write(&self, error: &io::Error) {
        self.0.write_failed.store(true, Relaxed);
        // A write gets `BrokenPipe` if the peer's orderly end came before its reset. `NotConnected` takes no report.
        if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::NotConnected) {
            self.0.was_reset.store(true, Relaxed);
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.socket.poll_read_ready(context))?;
            return Poll::Ready(match self.0.socket.try_read_buf(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Ok(0) if self.0.was_reset.load(Relaxed) => Err(ErrorKind::ConnectionReset.into()),
                read => read.map(drop),
            });
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.0.socket.poll_write_ready(context))?;
            match self.0.socket.try_write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written.inspect_err(|error| self.note_failed_write(error))),
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let ended = rustix::net::shutdown(&self.0.socket, Shutdown::Write).map_err(io::Error::from);
        Poll::Ready(ended.inspect_err(|error| self.note_failed_write(error)))
    }
}
