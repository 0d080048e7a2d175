//! The thread that serves one ublk device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use io_uring::{IoUring, opcode, types};
use libublk_rs_sys as sys;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::CapabilitySet;

use super::{MAX_TRANSFER, QUEUE_DEPTH};
use crate::drive::Drive;

/// Returns once every tag waits for a request. The thread ends when the device is stopped.
pub fn start(number: u32, drive: Arc<Drive>) -> io::Result<JoinHandle<()>> {
    let (report, ready) = mpsc::channel();
    let thread = std::thread::Builder::new().name(format!("ublk{number}")).spawn(move || {
        let mut queue = match Queue::open(number) {
            Ok(queue) => queue,
            Err(error) => return drop(report.send(Err(error))),
        };
        let _ = report.send(Ok(()));
        if let Err(error) = queue.serve(&drive) {
            // The kernel may still hold the buffers' addresses. The next daemon recovers the device.
            tracing::error!("the ring of ublk device {number} failed: {error}");
            std::process::exit(1);
        }
    })?;
    ready.recv().map_err(io::Error::other)?.map(|()| thread)
}

/// A mapping, removed on drop.
struct Mapping(NonNull<u8>, usize);

impl Mapping {
    /// The kernel's table of requests, one entry per tag.
    fn requests(device: &File) -> io::Result<Self> {
        let size = (usize::from(QUEUE_DEPTH) * size_of::<sys::ublksrv_io_desc>()).next_multiple_of(4096);
        let offset = sys::UBLKSRV_CMD_BUF_OFFSET.into();
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), size, ProtFlags::READ, MapFlags::SHARED, device, offset)? };
        Ok(Self(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, size))
    }

    /// A buffer per tag. Pages are made when first used, so an idle device costs none.
    fn buffers() -> io::Result<Self> {
        let size = usize::from(QUEUE_DEPTH) * MAX_TRANSFER as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: as above.
        let start = unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE)? };
        Ok(Self(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, size))
    }

    fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.1);
        self.0.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and no reference into it outlives `Queue::handle`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), self.1) };
    }
}

struct Queue {
    ring: IoUring,
    requests: Mapping,
    buffers: Mapping,
    device: File,
}

impl Queue {
    fn open(number: u32) -> io::Result<Self> {
        // Memory reclaim in this thread must not wait for the writes that only this thread can finish.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{number}"))?;
        let ring = IoUring::builder().setup_coop_taskrun().build(QUEUE_DEPTH.into())?;
        let mut queue = Self { ring, requests: Mapping::requests(&device)?, buffers: Mapping::buffers()?, device };

        // No kernel scans a device for partitions if its server lacks this capability, which is per thread.
        let mut capabilities = rustix::thread::capabilities(None)?;
        capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
        rustix::thread::set_capabilities(None, capabilities)?;

        for tag in 0..QUEUE_DEPTH {
            queue.push(sys::UBLK_U_IO_FETCH_REQ, tag, 0)?;
        }
        queue.ring.submit()?;
        Ok(queue)
    }

    fn buffer(&self, tag: u16) -> *mut u8 {
        self.buffers.at(usize::from(tag) * MAX_TRANSFER as usize)
    }

    fn push(&mut self, operation: u32, tag: u16, result: i32) -> io::Result<()> {
        // `struct ublksrv_io_cmd`: queue (always 0), tag, result, buffer.
        let mut command = [0; 16];
        command[2..4].copy_from_slice(&tag.to_ne_bytes());
        command[4..8].copy_from_slice(&result.to_ne_bytes());
        command[8..].copy_from_slice(&(self.buffer(tag) as u64).to_ne_bytes());
        let entry = opcode::UringCmd16::new(types::Fd(self.device.as_raw_fd()), operation).cmd(command);
        // SAFETY: the buffer stays mapped until `serve` has seen the last answer for every tag.
        unsafe { self.ring.submission().push(&entry.build().user_data(tag.into())) }.map_err(io::Error::other)
    }

    fn serve(&mut self, drive: &Drive) -> io::Result<()> {
        let mut live_tags = QUEUE_DEPTH;
        while live_tags > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            loop {
                let Some(answer) = self.ring.completion().next() else { break };
                let tag = answer.user_data() as u16;
                if answer.result() == sys::UBLK_IO_RES_OK as i32 {
                    let result = self.handle(drive, tag).unwrap_or_else(|errno| -errno.raw_os_error());
                    self.push(sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ, tag, result)?;
                } else {
                    live_tags -= 1;
                }
            }
        }
        Ok(())
    }

    /// Carries out the request on `tag`, and returns the number of bytes moved.
    fn handle(&mut self, drive: &Drive, tag: u16) -> Result<i32, Errno> {
        let entry = self.requests.at(usize::from(tag) * size_of::<sys::ublksrv_io_desc>());
        // SAFETY: the entry is inside the table and aligned, and the kernel leaves it alone until we commit the tag.
        let request = unsafe { entry.cast::<sys::ublksrv_io_desc>().read_volatile() };
        // SAFETY: this is the tag's own part of the mapping, which is likewise ours until we commit the tag.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.buffer(tag), MAX_TRANSFER as usize) };
        let (offset, length) = (request.start_sector << 9, u64::from(request.nr_sectors) << 9);
        let data = buffer.get_mut(..length as usize).ok_or(Errno::INVAL);
        match request.op_flags & 0xff {
            sys::UBLK_IO_OP_READ => drive.read(data?, offset).map(|()| length as i32),
            sys::UBLK_IO_OP_WRITE => drive.write(data?, offset).map(|()| length as i32),
            sys::UBLK_IO_OP_FLUSH => drive.flush().map(|()| 0),
            sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => drive.discard(offset, length).map(|()| 0),
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
