//! The tun device of a guest's network slot.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

pub struct Tun(AsyncFd<OwnedFd>);

impl Tun {
    /// `device` must be non-blocking.
    pub fn new(device: OwnedFd) -> io::Result<Self> {
        // SAFETY: an owned descriptor stays open and the same for as long as its wrapper lives.
        Ok(Self(unsafe { AsyncFd::register_with_interest(device, Interest::READABLE) }?))
    }

    pub async fn readable(&self) -> io::Result<AsyncFdReadyGuard<'_, OwnedFd>> {
        self.0.readable().await
    }

    /// Sends a packet, if there is one. Like any link, the device may lose it.
    pub fn send(&self, frame: Option<impl AsRef<[u8]>>) {
        if let Some(frame) = frame {
            let _ = rustix::io::write(self.0.get_ref(), frame.as_ref());
        }
    }
}
