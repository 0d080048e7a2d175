//! Tells the producer of a response which of its parts the peer's TCP has acknowledged.
//!
//! After a restore, and until the guest learns of it, writes go to a peer that is gone and report no error.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::sandbox::lock;

type Action = Box<dyn FnOnce() + Send>;

/// Each request has the tracker of its connection as an extension.
#[derive(Clone, Default)]
pub struct AckTracker(Arc<Mutex<Option<Action>>>);

impl AckTracker {
    /// Runs `action` once the peer has acknowledged the next part of the body. Call it just before yielding that part.
    /// The action is dropped if the connection ends first, or if a later part's action replaces it.
    pub fn on_ack(&self, action: impl FnOnce() + Send + 'static) {
        *lock(&self.0) = Some(Box::new(action));
    }
}

pub struct TrackedStream<'a> {
    stream: &'a mut TcpStream,
    acks: AckTracker,
    written: u64,
    /// The pending actions, each with the count of bytes that must be acknowledged before it runs.
    waiting: VecDeque<(u64, Action)>,
}

impl<'a> TrackedStream<'a> {
    pub fn new(stream: &'a mut TcpStream, acks: AckTracker) -> Self {
        Self { stream, acks, written: 0, waiting: VecDeque::new() }
    }

    fn settle(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one int.
        if unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) } != 0 {
            return;
        }
        let arrived = self.written.saturating_sub(unacknowledged.unsigned_abs().into());
        let count = self.waiting.partition_point(|(end, _)| *end <= arrived);
        self.waiting.drain(..count).for_each(|(_, action)| action());
    }
}

impl Drop for TrackedStream<'_> {
    fn drop(&mut self) {
        self.settle();
        *lock(&self.acks.0) = None;
    }
}

impl AsyncRead for TrackedStream<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.settle();
        Poll::Ready(read)
    }
}

impl AsyncWrite for TrackedStream<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, slices))?;
        self.written += length as u64;
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes only once it has written all that it took from the body.
    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        let (newest, end) = (lock(&self.acks.0).take(), self.written);
        if let Some(action) = newest {
            self.settle();
            self.waiting.push_back((end, action));
        }
        Poll::Ready(Ok(()))
    }

    /// The shutdown is left to the close, which follows at once. A FIN would count as an unacknowledged byte.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
