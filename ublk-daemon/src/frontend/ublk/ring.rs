//! One device's io_uring: taking requests from the kernel, moving their bytes, and answering them.
//!
//! No entry names memory of this process. A request's bytes are read and written through the character device, or with
//! zero copy as the ring's registered buffer that has the request's tag.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use libublk_rs_sys as sys;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::CapabilitySet;

use super::control::Layout;

/// The `user_data` that marks the completion of a data transfer. Completions of commands carry their tag instead.
const MOVE: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Request {
    tag: u16,
    pub operation: u32,
    pub offset: u64,
    pub length: u32,
    /// Whether [`Ring::fill_from`] and [`Ring::empty_into`] can reach its bytes.
    pub is_registered: bool,
}

/// The kernel's table of requests, one entry per tag.
struct Table {
    start: *mut sys::ublksrv_io_desc,
    depth: u16,
}

impl Table {
    fn map(device: &File, depth: u16) -> io::Result<Self> {
        let (size, offset) = (Self::size(depth), sys::UBLKSRV_CMD_BUF_OFFSET.into());
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), size, ProtFlags::READ, MapFlags::SHARED, device, offset)? };
        Ok(Self { start: start.cast(), depth })
    }

    fn size(depth: u16) -> usize {
        (usize::from(depth) * size_of::<sys::ublksrv_io_desc>()).next_multiple_of(4096)
    }

    fn entry(&self, tag: u16) -> sys::ublksrv_io_desc {
        assert!(tag < self.depth);
        // SAFETY: the entry is inside the table and aligned, and is plain integers.
        unsafe { self.start.add(tag.into()).read_volatile() }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and nothing refers into it.
        let _ = unsafe { rustix::mm::munmap(self.start.cast(), Self::size(self.depth)) };
    }
}

pub struct Ring {
    ring: IoUring,
    table: Table,
    device: File,
    zero_copy: bool,
    /// Tags whose requests have come, oldest first.
    arrived: VecDeque<u16>,
    /// The number of tags that the kernel has not taken back, as it does when the device stops.
    live_tags: u16,
}

impl Ring {
    /// The calling thread becomes the device's server.
    pub fn open(Layout { number, depth, zero_copy, .. }: Layout) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{number}"))?;
        // The ring has an entry for each tag, and one for a data transfer.
        let ring = IoUring::builder().setup_coop_taskrun().build(u32::from(depth) + 1)?;
        if zero_copy {
            ring.submitter().register_buffers_sparse(depth.into())?;
        }
        let (table, arrived) = (Table::map(&device, depth)?, VecDeque::with_capacity(depth.into()));
        let mut ring = Self { ring, table, device, zero_copy, arrived, live_tags: depth };

        // No kernel scans a device for partitions if its server lacks this capability, which is per thread.
        let mut capabilities = rustix::thread::capabilities(None)?;
        capabilities.effective.remove(CapabilitySet::SYS_ADMIN);
        rustix::thread::set_capabilities(None, capabilities)?;

        (0..depth).try_for_each(|tag| ring.command(sys::UBLK_U_IO_FETCH_REQ, tag, 0))?;
        ring.ring.submit()?;
        Ok(ring)
    }

    /// Waits for the next request. Returns `None` once the device has stopped.
    pub fn next(&mut self) -> io::Result<Option<Request>> {
        while self.arrived.is_empty() && self.live_tags > 0 {
            self.wait()?;
        }
        Ok(self.arrived.pop_front().map(|tag| {
            let entry = self.table.entry(tag);
            let is_registered = self.zero_copy && entry.op_flags & sys::UBLK_IO_F_NEED_REG_BUF == 0;
            let (offset, length) = (entry.start_sector << 9, entry.nr_sectors << 9);
            Request { tag, operation: entry.op_flags & 0xff, offset, length, is_registered }
        }))
    }

    /// Queues the result of a request, which reaches the kernel with the next wait.
    pub fn commit(&mut self, request: Request, result: i32) -> io::Result<()> {
        self.command(sys::UBLK_U_IO_COMMIT_AND_FETCH_REQ, request.tag, result)
    }

    /// Copies out the bytes of a write, from `skip` on.
    pub fn copy_from_request(&self, request: Request, skip: u64, data: &mut [u8]) -> io::Result<()> {
        self.device.read_exact_at(data, window(request) + skip)
    }

    /// Copies in the bytes of a read, from `skip` on.
    pub fn copy_to_request(&self, request: Request, skip: u64, data: &[u8]) -> io::Result<()> {
        self.device.write_all_at(data, window(request) + skip)
    }

    pub fn fill_from(&mut self, request: Request, file: BorrowedFd, position: u64) -> io::Result<()> {
        self.move_all(request, |done| {
            opcode::ReadFixed::new(Fd(file.as_raw_fd()), done as usize as _, request.length - done, request.tag)
                .offset(position + u64::from(done))
                .build()
        })
    }

    pub fn empty_into(&mut self, request: Request, file: BorrowedFd, position: u64) -> io::Result<()> {
        self.move_all(request, |done| {
            opcode::WriteFixed::new(Fd(file.as_raw_fd()), done as usize as _, request.length - done, request.tag)
                .offset(position + u64::from(done))
                .build()
        })
    }

    /// Transfers all bytes of a request. `rest` builds the entry for what remains after a given count. In a registered
    /// kernel buffer, an address is an offset.
    fn move_all(&mut self, request: Request, rest: impl Fn(u32) -> squeue::Entry) -> io::Result<()> {
        let mut done = 0;
        while done < request.length {
            self.push(rest(done).user_data(MOVE))?;
            let result = loop {
                if let Some(result) = self.wait()? {
                    break result;
                }
            };
            match result {
                ..0 => return Err(io::Error::from_raw_os_error(-result)),
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                moved => done += moved as u32,
            }
        }
        Ok(())
    }

    /// Submits the queued entries and takes at least one completion. Returns the result of a data transfer, if one has
    /// completed.
    fn wait(&mut self) -> io::Result<Option<i32>> {
        match self.ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let mut moved = None;
        for answer in self.ring.completion() {
            match answer.user_data() {
                MOVE => moved = Some(answer.result()),
                tag if answer.result() == sys::UBLK_IO_RES_OK as i32 => self.arrived.push_back(tag as u16),
                _ => self.live_tags -= 1,
            }
        }
        Ok(moved)
    }

    fn command(&mut self, operation: u32, tag: u16, result: i32) -> io::Result<()> {
        // `struct ublksrv_io_cmd`: queue (always 0), tag, result, and no buffer.
        let mut command = [0; 16];
        command[2..4].copy_from_slice(&tag.to_ne_bytes());
        command[4..8].copy_from_slice(&result.to_ne_bytes());
        // `struct ublk_auto_buf_reg`. Without the flag, a request that cannot be registered would fail in the guest.
        let register = self.zero_copy.then(|| u64::from(tag) | u64::from(sys::UBLK_AUTO_BUF_REG_FALLBACK) << 16);
        let entry = opcode::UringCmd16::new(Fd(self.device.as_raw_fd()), operation).cmd(command).addr(register);
        self.push(entry.build().user_data(tag.into()))
    }

    fn push(&mut self, entry: squeue::Entry) -> io::Result<()> {
        // SAFETY: no entry names memory of ours.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }
}

/// Returns the offset at which the character device shows a request's bytes.
fn window(request: Request) -> u64 {
    u64::from(sys::UBLKSRV_IO_BUF_OFFSET) + (u64::from(request.tag) << sys::UBLK_TAG_OFF)
}
