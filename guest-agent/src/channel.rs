//! The agent's end of a child's pipes and terminal.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::unix::AsyncFd;

/// How much of a child's output is read at a time.
pub const CHUNK_BYTES: usize = 32 << 10;
/// The most that a pipe holds unless root has enlarged it further.
pub const LEFTOVER_BYTES: usize = 1 << 20;

/// The agent's end of a child's pipe or terminal.
pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        // SAFETY: the `AsyncFd` owns the descriptor, and `Channel` lends it out only by shared reference.
        Ok(Self(unsafe { AsyncFd::register(fd) }?))
    }

    pub fn fd(&self) -> &OwnedFd {
        self.0.get_ref()
    }

    /// Replaces the contents of `buffer`, up to its capacity. It is left empty once the other side has closed.
    pub async fn read(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        loop {
            if let Ok(read) = self.0.readable().await?.try_io(|_| self.read_now(buffer)) {
                return read;
            }
        }
    }

    /// Like [`Self::read`], but fails with `WouldBlock` instead of waiting.
    pub fn read_now(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.clear();
        match rustix::io::read(self.fd(), rustix::buffer::spare_capacity(buffer)) {
            // A terminal returns `EIO` once the last process has closed its other end.
            Ok(_) | Err(rustix::io::Errno::IO) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Reads and discards the output in the background. Descendants may still hold the pipe, and closing it would kill
    /// them with SIGPIPE.
    pub fn discard(self: Arc<Self>) {
        tokio::spawn(async move {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            while self.read(&mut chunk).await.is_ok() && !chunk.is_empty() {
                tokio::task::yield_now().await;
            }
        });
    }

    /// Adds what it has written to `count`, even if it is cancelled.
    pub async fn write_all(&self, mut bytes: &[u8], count: &mut u64) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A terminal that has hung up stays ready for ever while refusing to take more.
            let closed = ready.ready().is_write_closed();
            match ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                Ok(written) => {
                    let written = written?;
                    (bytes, *count) = (&bytes[written..], *count + written as u64);
                }
                Err(_) if closed => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }
}
