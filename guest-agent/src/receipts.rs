//! Tells the maker of a response which of its parts the peer's TCP has acknowledged.
//!
//! What a guest writes between a restore and the news of it goes to a peer that is gone, with no error.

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

/// Each request has its connection's as an extension.
#[derive(Clone, Default)]
pub struct Receipts(Arc<Mutex<Option<Action>>>);

impl Receipts {
    /// Call it just before yielding a part of the body. `action` is dropped if the connection ends first, or in favour
    /// of that of a later part.
    pub fn on_arrival(&self, action: impl FnOnce() + Send + 'static) {
        *lock(&self.0) = Some(Box::new(action));
    }
}

pub struct Wire<'a> {
    stream: &'a mut TcpStream,
    receipts: Receipts,
    written: u64,
    /// Each with the count of bytes that must be acknowledged for it.
    waiting: VecDeque<(u64, Action)>,
}

impl<'a> Wire<'a> {
    pub fn new(stream: &'a mut TcpStream, receipts: Receipts) -> Self {
        Self { stream, receipts, written: 0, waiting: VecDeque::new() }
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

impl Drop for Wire<'_> {
    fn drop(&mut self) {
        self.settle();
        *lock(&self.receipts.0) = None;
    }
}

impl AsyncRead for Wire<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.settle();
        Poll::Ready(read)
    }
}

impl AsyncWrite for Wire<'_> {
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
        let (newest, end) = (lock(&self.receipts.0).take(), self.written);
        if let Some(action) = newest {
            self.settle();
            self.waiting.push_back((end, action));
        }
        Poll::Ready(Ok(()))
    }

    /// Left to the close, which follows at once. A FIN would count as an unacknowledged byte.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
