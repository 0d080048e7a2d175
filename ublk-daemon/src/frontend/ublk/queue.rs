//! The thread that serves one ublk device.
//!
//! It takes requests one at a time, so it needs one buffer however deep the queue is. With zero copy, large requests
//! bypass that too, unless their bytes have to be checked on the way.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use aenv_service::threads;
use libublk_rs_sys as sys;
use rustix::io::Errno;

use super::block_name;
use super::control::Layout;
use super::ring::{Request, Ring};
use crate::storage::drive::Drive;

/// io_uring hands a buffered write to another thread, which costs more than copying a request below this size.
const MIN_ZERO_COPY: u32 = 64 << 10;
/// The size of the queue's buffer. A larger request passes through it in parts.
const BUFFER_BYTES: usize = 256 << 10;

/// Returns once every tag waits for a request. The thread ends when the device is stopped.
pub fn start(layout: Layout, drive: Arc<Drive>) -> io::Result<JoinHandle<()>> {
    let ((report, ready), number) = (mpsc::channel(), layout.number);
    let thread = threads::spawn_essential(std::thread::Builder::new().name(format!("ublk{number}")), move || {
        // Memory reclaim in this thread must not wait for the writes that only this thread can finish.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let ring = match Ring::open(layout) {
            Ok(ring) => ring,
            Err(error) => return drop(report.send(Err(error))),
        };
        let _ = report.send(Ok(()));
        if let Err(error) = (Queue { number, ring, drive, buffer: vec![0; BUFFER_BYTES] }).serve() {
            // The next daemon recovers the device.
            tracing::error!("the ring of ublk device {number} failed: {error}");
            std::process::exit(1);
        }
    })?;
    ready.recv().map_err(io::Error::other)?.map(|()| thread)
}

struct Queue {
    number: u32,
    ring: Ring,
    drive: Arc<Drive>,
    buffer: Vec<u8>,
}

impl Queue {
    fn serve(mut self) -> io::Result<()> {
        while let Some(request) = self.ring.next()? {
            let result = self.handle(request).map_or_else(|errno| -errno.raw_os_error(), |moved| moved as i32);
            self.drive.was_used.store(true, Ordering::Relaxed);
            self.ring.commit(request, result)?;
        }
        Ok(())
    }

    /// Returns the number of bytes moved.
    fn handle(&mut self, request: Request) -> Result<u32, Errno> {
        let (Self { number, ring, drive, buffer }, Request { offset, length, .. }) = (self, request);
        let part = |skip: usize| (skip as u64, BUFFER_BYTES.min(length as usize - skip));
        let parts = (0..length as usize).step_by(BUFFER_BYTES).map(part);
        let bypass = request.is_registered && length >= MIN_ZERO_COPY;
        let failed = |error| drive.fail(block_name(*number), error);
        match request.operation {
            sys::UBLK_IO_OP_READ => {
                if !(bypass && drive.read_with(offset, length.into(), |file, at| ring.fill_from(request, file, at))?) {
                    for (skip, size) in parts {
                        drive.read(&mut buffer[..size], offset + skip)?;
                        ring.copy_to_request(request, skip, &buffer[..size]).map_err(failed)?;
                    }
                }
            }
            sys::UBLK_IO_OP_WRITE => {
                if !(bypass
                    && drive.write_with(offset, length.into(), |file, at| ring.empty_into(request, file, at))?)
                {
                    for (skip, size) in parts {
                        ring.copy_from_request(request, skip, &mut buffer[..size]).map_err(failed)?;
                        drive.write(&buffer[..size], offset + skip)?;
                    }
                }
            }
            sys::UBLK_IO_OP_FLUSH => return drive.flush().map(|()| 0),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => {
                return drive.discard(offset, length.into()).map(|()| 0);
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(length)
    }
}
