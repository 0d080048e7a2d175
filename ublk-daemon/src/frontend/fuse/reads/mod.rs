//! Reads, which are the only requests that may have to wait for a remote chunk.
//!
//! Such a read moves to a small thread of its own, so that workers stay free for local data.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_service::threads;
use fuse_backend_rs::abi::fuse_abi::{InHeader, ReadIn};
use rustix::io::Errno;

use super::Views;
use super::views::View;
use super::workers::reply;
use crate::storage::cache::{OnMiss, ReadContext};
use crate::storage::fault_domain::FaultDomain;

const STACK_BYTES: usize = 256 << 10;

pub(super) struct Read {
    connection: Arc<OwnedFd>,
    unique: u64,
    view: View,
    offset: u64,
    length: usize,
    /// The VM that reads. It is absent if the reader is a helper, or the kernel's worker for an asynchronous page
    /// fault.
    domain: Option<Arc<FaultDomain>>,
    read_context: ReadContext,
}

/// Holds a clone of `connection` for as long as the request is unanswered.
pub(super) fn answer(views: &Views, connection: &Arc<OwnedFd>, header: &InHeader, asked: &ReadIn, buffer: &mut [u8]) {
    let Ok(view) = views.view(header.nodeid) else { return reply(connection, header.unique, Err(Errno::NOENT)) };
    let length = view.size().saturating_sub(asked.offset).min(asked.size.into()) as usize;
    let Some(buffer) = buffer.get_mut(..length) else { return reply(connection, header.unique, Err(Errno::INVAL)) };
    let (domain, read_context) = match (&view, views.domain(header.uid)) {
        (View::Disk(drive), _) => (None, drive.read_context()),
        (View::Memory(_), Some(domain)) => (Some(domain.clone()), domain.read_context()),
        (View::Memory(image), None) => (None, image.read_context()),
    };
    let is_preload = header.uid == 0 && asked.flags & libc::O_NONBLOCK as u32 != 0;
    let (connection, unique) = (connection.clone(), header.unique);
    let mut read = Read { connection, unique, view, offset: asked.offset, length, domain, read_context };
    match read.attempt(buffer, if is_preload { OnMiss::Fail } else { OnMiss::Fetch }) {
        Err(Errno::AGAIN) if !is_preload => read.finish_later(buffer),
        outcome => reply(&read.connection, unique, outcome.map(|()| &*buffer)),
    }
}

impl Read {
    fn attempt(&mut self, buffer: &mut [u8], on_miss: OnMiss) -> Result<(), Errno> {
        match &self.view {
            _ if buffer.is_empty() => Ok(()),
            View::Memory(image) => {
                image.read(buffer, self.offset, (&mut self.read_context, on_miss), self.domain.as_deref())
            }
            View::Disk(drive) => drive.read_as(buffer, self.offset, (&mut self.read_context, on_miss)),
        }
    }

    fn finish(mut self, buffer: &mut [u8]) {
        let outcome = self.attempt(buffer, OnMiss::Wait);
        reply(&self.connection, self.unique, outcome.map(|()| &*buffer));
    }

    fn finish_later(self, buffer: &mut [u8]) {
        let (send, receive) = std::sync::mpsc::channel::<Self>();
        let work = move || {
            if let Ok(read) = receive.recv() {
                let length = read.length;
                read.finish(&mut vec![0; length]);
            }
        };
        let builder = std::thread::Builder::new().name("fuse-wait".to_owned()).stack_size(STACK_BYTES);
        if let Err(error) = threads::spawn_essential(builder, work) {
            tracing::warn!("a read waits in a FUSE worker, as no thread can be started for it: {error}");
        }
        if let Err(unsent) = send.send(self) {
            unsent.0.finish(buffer);
        }
    }
}

#[cfg(test)]
mod tests;
