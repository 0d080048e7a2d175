//! The kernel's FUSE protocol, as `linux/fuse.h` lays it out.
//!
//! The FUSE crates pass on neither the interruption of a request nor whether a lock is `flock`'s, and locks need both.

use std::ffi::{CStr, CString};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use aenv_proto::volume::{Attributes, MAX_TRANSFER_BYTES};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags};

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const FLUSH: u32 = 25;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const RELEASEDIR: u32 = 29;
pub const FSYNCDIR: u32 = 30;
pub const GETLK: u32 = 31;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
pub const CREATE: u32 = 35;
pub const INTERRUPT: u32 = 36;
pub const BATCH_FORGET: u32 = 42;
pub const RENAME2: u32 = 45;

/// The requests that change a file system.
pub const CHANGES: [u32; 11] = [WRITE, SETATTR, CREATE, MKNOD, MKDIR, SYMLINK, LINK, UNLINK, RMDIR, RENAME, RENAME2];

/// Flags of an open file.
pub const DIRECT_IO: u32 = 1;
pub const KEEP_CACHE: u32 = 2;

const VERSION: [u32; 2] = [7, 39];
const ASYNC_READ: u64 = 1;
const POSIX_LOCKS: u64 = 1 << 1;
const FLOCK_LOCKS: u64 = 1 << 10;
/// Each `read` through the page cache first asks whether the file has changed.
const AUTO_INVAL_DATA: u64 = 1 << 12;
pub const WRITEBACK_CACHE: u64 = 1 << 16;
const PARALLEL_DIROPS: u64 = 1 << 18;
const MAX_PAGES: u64 = 1 << 22;
const CACHE_SYMLINKS: u64 = 1 << 23;
const INIT_EXT: u64 = 1 << 30;
const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
pub const VOLUME_FEATURES: u64 = ASYNC_READ
    | POSIX_LOCKS
    | FLOCK_LOCKS
    | AUTO_INVAL_DATA
    | PARALLEL_DIROPS
    | MAX_PAGES
    | CACHE_SYMLINKS
    | INIT_EXT
    | DIRECT_IO_ALLOW_MMAP;
const NOTIFY_INVAL_INODE: i32 = 2;

pub const PAGE_BYTES: usize = 4096;
pub const MAX_REQUEST_BYTES: usize = MAX_TRANSFER_BYTES as usize + PAGE_BYTES;
/// Programs size their buffers by this.
const PREFERRED_TRANSFER_BYTES: u32 = 512 << 10;
const READ_AHEAD_BYTES: u32 = 1 << 20;
const NANOSECONDS: i64 = 1_000_000_000;

/// A major and a minor number.
pub type DeviceNumber = (u32, u32);

/// The agent's end of one mount.
pub struct Device {
    fd: OwnedFd,
    pub number: DeviceNumber,
}

fn open() -> Result<OwnedFd> {
    rustix::fs::open(c"/dev/fuse", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
}

impl Device {
    /// Mounts a file system that is attached to no path, and returns it with a descriptor of its root.
    pub fn mount_detached() -> io::Result<(Self, OwnedFd)> {
        let (fd, context) = (open()?, rustix::mount::fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?);
        let number = fd.as_raw_fd().to_string();
        for (key, value) in [("fd", number.as_str()), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")] {
            rustix::mount::fsconfig_set_string(&context, key, value)?;
        }
        rustix::mount::fsconfig_create(&context)?;
        let root = rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let status = rustix::fs::statx(&root, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        Ok((Self { fd, number: (status.stx_dev_major, status.stx_dev_minor) }, root))
    }

    pub fn mount(source: &str, folder: &Path, read_only: bool) -> io::Result<Self> {
        let fd = open()?;
        let options =
            format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", fd.as_raw_fd());
        let flags = if read_only { MountFlags::RDONLY } else { MountFlags::empty() };
        rustix::mount::mount(source, folder, "fuse.aenv", flags, CString::new(options)?.as_c_str())?;
        let root = rustix::fs::statx(CWD, folder, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
        let (major, minor) = (root.stx_dev_major, root.stx_dev_minor);
        // The protocol can only lower the read-ahead. If the guest has unmounted `/sys`, reading is merely slower.
        let _ = std::fs::write(
            format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"),
            (READ_AHEAD_BYTES >> 10).to_string(),
        );
        Ok(Self { fd, number: (major, minor) })
    }

    /// Waits for the next request. It fails once the file system is unmounted and no longer in use.
    pub fn receive(&self, buffer: &mut Vec<u8>) -> Result<()> {
        loop {
            buffer.clear();
            match rustix::io::read(&self.fd, rustix::buffer::spare_capacity(buffer)) {
                Err(Errno::INTR | Errno::NOENT) => {}
                read => return read.map(drop),
            }
        }
    }

    pub fn reply(&self, request: u64, outcome: Result<Message>) {
        match outcome {
            Ok(Message(body)) => self.send(request, 0, &body),
            Err(errno) => self.send(request, -errno.raw_os_error(), &[]),
        }
    }

    /// Makes the kernel ask for a file's attributes when it next needs them.
    pub fn drop_attributes(&self, inode: u64) {
        self.send(0, NOTIFY_INVAL_INODE, &Message::default().longs(&[inode, u64::MAX, 0]).0);
    }

    /// Makes the kernel drop a file's pages. Dirty ones are written first, which other threads must be free to serve.
    pub fn drop_pages(&self, inode: u64) {
        self.send(0, NOTIFY_INVAL_INODE, &Message::default().longs(&[inode, 0, 0]).0);
    }

    /// Makes the kernel drop a range of a file's pages.
    pub fn drop_range(&self, inode: u64, bytes: Range<u64>) {
        self.send(0, NOTIFY_INVAL_INODE, &Message::default().longs(&[inode, bytes.start, bytes.end - bytes.start]).0);
    }

    fn send(&self, request: u64, status: i32, body: &[u8]) {
        let header = Message::default().words(&[16 + body.len() as u32, status.cast_unsigned()]).longs(&[request]);
        // This fails if the kernel no longer has that request or inode.
        let _ = rustix::io::writev(&self.fd, &[IoSlice::new(&header.0), IoSlice::new(body)]);
    }
}

#[derive(Clone, Copy)]
pub struct Header {
    pub opcode: u32,
    pub id: u64,
    pub inode: u64,
    pub uid: u32,
    pub gid: u32,
    /// The calling thread's id in the agent's namespace, or zero.
    pub thread: u32,
}

/// The unread rest of a request.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn header(&mut self) -> Result<Header> {
        let ([_length, opcode], [id, inode], [uid, gid, thread, _]) = (self.words()?, self.longs()?, self.words()?);
        Ok(Header { opcode, id, inode, uid, gid, thread })
    }

    fn numbers<T: Copy + Default, const N: usize, const BYTES: usize>(
        &mut self,
        from_bytes: fn([u8; BYTES]) -> T,
    ) -> Result<[T; N]> {
        let mut numbers = [T::default(); N];
        for number in &mut numbers {
            let (bytes, rest) = self.0.split_first_chunk().ok_or(Errno::PROTO)?;
            (*number, self.0) = (from_bytes(*bytes), rest);
        }
        Ok(numbers)
    }

    pub fn words<const N: usize>(&mut self) -> Result<[u32; N]> {
        self.numbers(u32::from_ne_bytes)
    }

    pub fn longs<const N: usize>(&mut self) -> Result<[u64; N]> {
        self.numbers(u64::from_ne_bytes)
    }

    pub fn text(&mut self) -> Result<&'a [u8]> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::PROTO)?.to_bytes();
        self.0 = &self.0[text.len() + 1..];
        Ok(text)
    }
}

/// The body of a reply.
#[derive(Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    pub fn words(mut self, words: &[u32]) -> Self {
        words.iter().for_each(|word| self.0.extend_from_slice(&word.to_ne_bytes()));
        self
    }

    pub fn longs(mut self, longs: &[u64]) -> Self {
        longs.iter().for_each(|long| self.0.extend_from_slice(&long.to_ne_bytes()));
        self
    }

    /// `fuse_init_out`.
    pub fn init(features: u64) -> Self {
        let (background_requests, time_granularity, max_pages) = (0, 1, MAX_TRANSFER_BYTES / PAGE_BYTES as u32);
        let start = Self::default().words(&VERSION).words(&[READ_AHEAD_BYTES, features as u32, background_requests]);
        start.words(&[MAX_TRANSFER_BYTES, time_granularity, max_pages, (features >> 32) as u32]).words(&[0; 7])
    }

    /// Returns a `fuse_entry_out`. The kernel does not cache the name. With `briefly`, it caches the attributes for up
    /// to two clock ticks, which saves a second request in the same system call.
    pub fn entry(of: &Attributes, briefly: bool) -> Self {
        Self(Vec::with_capacity(144)).longs(&[of.inode, 0, 0, 0]).words(&[0, briefly.into()]).with(of)
    }

    /// Returns a `fuse_attr_out`. The attributes are not cached.
    pub fn attributes(of: &Attributes) -> Self {
        Self(Vec::with_capacity(104)).longs(&[0, 0]).with(of)
    }

    fn with(self, of: &Attributes) -> Self {
        let times = [of.atime, of.mtime, of.ctime];
        self.longs(&[of.inode, of.size, of.size.next_multiple_of(PAGE_BYTES as u64) / 512])
            .longs(&times.map(|time| time.div_euclid(NANOSECONDS).cast_unsigned()))
            .words(&times.map(|time| time.rem_euclid(NANOSECONDS) as u32))
            .words(&[of.mode, of.links, of.uid, of.gid, 0, PREFERRED_TRANSFER_BYTES, 0])
    }

    /// Adds a `fuse_open_out`.
    pub fn opened(self, handle: u64, flags: u32) -> Self {
        self.longs(&[handle]).words(&[flags, 0])
    }
}

/// Converts a time to nanoseconds since 1970, and saturates outside their range.
pub fn time(seconds: u64, nanoseconds: u32) -> i64 {
    seconds.cast_signed().saturating_mul(NANOSECONDS).saturating_add(nanoseconds.into())
}
