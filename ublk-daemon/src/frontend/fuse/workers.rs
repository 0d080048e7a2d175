//! The threads that answer FUSE requests.
//!
//! They share one descriptor, because closing a cloned one fails its pending requests. One thread at a time waits for
//! the next request, and hands that role on before it does the work, so a slow request delays no other.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use aenv_service::threads;
use fuse_backend_rs::abi::fuse_abi::{InHeader, Opcode, OutHeader, WriteIn};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Views, reads};
use crate::error::{Context, Result};

/// The most that the kernel reads or writes in one request.
const MAX_TRANSFER: usize = 1 << 20;
const MAX_MESSAGE: usize = MAX_TRANSFER + 4096;
/// There may be this many threads, or one for each CPU. They are started on demand, and each pins two buffers.
const MIN_THREAD_LIMIT: usize = 32;
/// How long a planned exit is put off for reads that wait for a chunk.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

pub struct Workers {
    /// The FUSE connection. Each waiting read holds a clone.
    connection: Arc<OwnedFd>,
    views: Arc<Views>,
    server: Server<Arc<Views>>,
    listener: Mutex<()>,
    /// Each worker holds this for reading from the moment it takes a request until it has answered.
    answering: RwLock<()>,
    idle: AtomicUsize,
    threads: AtomicUsize,
    thread_limit: usize,
}

/// Allocates a buffer that is locked in RAM, because serving a page fault must not cause one. The buffer still works if
/// the kernel refuses the lock.
fn locked_buffer(size: usize) -> Box<[u8]> {
    let mut buffer = vec![0; size].into_boxed_slice();
    // SAFETY: the range is one live allocation, and locking changes no byte of it.
    let _ = unsafe { rustix::mm::mlock(buffer.as_mut_ptr().cast(), size) };
    buffer
}

impl Workers {
    /// Starts serving. Every view that an adopted connection may ask for must be in `views` by now.
    pub fn start(connection: OwnedFd, views: Arc<Views>, adopted: bool) -> Result<Arc<Self>> {
        rustix::fs::fcntl_setfl(&connection, OFlags::NONBLOCK).context(|| "set up the FUSE connection")?;
        let workers = Arc::new(Self {
            connection: connection.into(),
            views: views.clone(),
            server: Server::new(views),
            listener: Mutex::default(),
            answering: RwLock::default(),
            idle: AtomicUsize::new(0),
            threads: AtomicUsize::new(0),
            thread_limit: MIN_THREAD_LIMIT.max(aenv_host::cpu_count()),
        });
        if adopted && let Err(error) = workers.ask_for_resend() {
            tracing::warn!("requests that a killed daemon had taken stay unanswered before Linux 6.9: {error}");
        }
        workers.add_thread().context(|| "start a FUSE thread")?;
        Ok(workers)
    }

    /// Answers the requests already taken, and takes no more. A read whose chunk does not come is left to the next daemon.
    pub fn finish_requests(&self) {
        std::mem::forget(self.answering.write());
        let began = Instant::now();
        while Arc::strong_count(&self.connection) > 1 && began.elapsed() < DRAIN_LIMIT {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn ask_for_resend(&self) -> std::result::Result<(), Box<dyn std::error::Error>> {
        let mut buffer = [0; 64];
        Ok(self.server.notify_resend(FuseDevWriter::<()>::new(self.connection.as_raw_fd(), &mut buffer)?)?)
    }

    fn add_thread(self: &Arc<Self>) -> std::io::Result<()> {
        let workers = self.clone();
        self.threads.fetch_add(1, Ordering::Relaxed);
        self.idle.fetch_add(1, Ordering::Relaxed);
        threads::spawn_essential(std::thread::Builder::new().name("fuse".to_owned()), move || workers.work()).map(drop)
    }

    fn work(self: Arc<Self>) {
        // Memory reclaim in this thread must not wait for the writes that only this thread can finish.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let (mut request, mut answer) = (locked_buffer(MAX_MESSAGE), locked_buffer(MAX_MESSAGE));
        loop {
            let listener = self.listener.lock();
            let _ = rustix::event::poll(&mut [PollFd::new(&self.connection, PollFlags::IN)], None);
            let _answering = self.answering.read();
            let length = match rustix::io::read(&self.connection, &mut *request) {
                Ok(length) => length,
                // ENOENT: the request was withdrawn.
                Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => continue,
                Err(error) => {
                    tracing::error!("the FUSE connection has ended, and every guest's memory with it: {error}");
                    std::process::exit(1);
                }
            };
            let was_last = self.idle.fetch_sub(1, Ordering::Relaxed) == 1;
            if was_last
                && self.threads.load(Ordering::Relaxed) < self.thread_limit
                && let Err(error) = self.add_thread()
            {
                tracing::warn!("cannot start another FUSE thread: {error}");
            }
            drop(listener);
            // A reply fails when its caller was killed meanwhile, which is routine.
            if let Err(error) = self.answer(&mut request[..length], &mut answer) {
                tracing::debug!("a FUSE request went unanswered: {error}");
            }
            self.idle.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn answer(&self, request: &mut [u8], buffer: &mut [u8]) -> std::result::Result<(), Box<dyn std::error::Error>> {
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request))?;
        let mut ahead = reader.clone();
        let header: InHeader = ahead.read_obj()?;
        if header.opcode == Opcode::Read as u32 {
            reads::answer(&self.views, &self.connection, &header, &ahead.read_obj()?, buffer);
        } else if header.opcode == Opcode::Write as u32 {
            let WriteIn { offset, size, .. } = ahead.read_obj()?;
            let start = ahead.bytes_read();
            let data = request[start..].get(..size as usize).ok_or(Errno::INVAL);
            let written = data.and_then(|data| self.views.drive(header.nodeid)?.write(data, offset));
            // `struct fuse_write_out`: the size, and padding.
            let out = [size.to_ne_bytes(), [0; 4]];
            reply(&self.connection, header.unique, written.map(|()| out.as_flattened()));
        } else {
            let writer = FuseDevWriter::new(self.connection.as_raw_fd(), buffer)?;
            self.server.handle_message(reader, writer.into(), None, None)?;
        }
        Ok(())
    }
}

pub(super) fn reply(connection: &OwnedFd, unique: u64, outcome: std::result::Result<&[u8], Errno>) {
    let (data, error) = outcome.map_or_else(|errno| (&[][..], -errno.raw_os_error()), |data| (data, 0));
    let len = (size_of::<OutHeader>() + data.len()) as u32;
    let parts = [&len.to_ne_bytes()[..], &error.to_ne_bytes(), &unique.to_ne_bytes(), data];
    // This fails when the caller was killed meanwhile, which is routine.
    if let Err(error) = rustix::io::writev(connection, &parts.map(IoSlice::new)) {
        tracing::debug!("a FUSE request went unanswered: {error}");
    }
}
