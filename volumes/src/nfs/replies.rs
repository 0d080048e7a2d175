//! The parts that NFS replies are made of.

use super::calls::{Action, HANDLE_FORMAT, NANOSECONDS};
use super::xdr::Writer;
use crate::{Inode, Volume};

pub const OK: u32 = 0;
pub const NOT_IN_SYNC: u32 = 10_002;
pub const NOT_SUPPORTED: u32 = 10_004;
pub const TOO_SMALL: u32 = 10_005;
pub const BLOCK_BYTES: u32 = 4096;

/// Converts a Linux error number to an NFS status. Most errors have the same number in both.
pub fn status_of(error: i32) -> u32 {
    match error {
        libc::ENAMETOOLONG => 63,
        libc::ENOTEMPTY => 66,
        libc::ESTALE => 70,
        _ => error.unsigned_abs(),
    }
}

impl Writer {
    /// Writes the status, and marks as absent each set of attributes that could follow it.
    pub fn failure(&mut self, status: u32, action: &Action) -> &mut Self {
        let absent = match action {
            Action::GetAttributes => 0,
            Action::SetAttributes { .. }
            | Action::Write { .. }
            | Action::Make { .. }
            | Action::Remove { .. }
            | Action::Commit => 2,
            Action::Link { .. } => 3,
            Action::Rename { .. } => 4,
            _ => 1,
        };
        self.u32(status).words(&[0; 4][..absent])
    }

    pub fn handle(&mut self, volume: &Volume, inode: u64) -> &mut Self {
        self.bytes(&[&[HANDLE_FORMAT][..], &inode.to_be_bytes(), volume.info().id.as_bytes()].concat())
    }

    fn time(&mut self, time: i64) -> &mut Self {
        let time = time.max(0);
        self.u32((time / NANOSECONDS) as u32).u32((time % NANOSECONDS) as u32)
    }

    pub fn attributes(&mut self, volume: &Volume, inode: &Inode) -> &mut Self {
        // A client treats two exports with the same number as one file system. Volume ids are random hexadecimal, so
        // their first 16 digits make a distinct number.
        let file_system = volume.info().id.get(..16).and_then(|id| u64::from_str_radix(id, 16).ok()).unwrap_or(0);
        self.words(&[inode.kind as u32, inode.mode, inode.links, inode.uid, inode.gid]);
        self.u64(inode.size).u64(inode.size.next_multiple_of(BLOCK_BYTES.into())).words(&[0, 0]);
        self.u64(file_system).u64(inode.number).time(inode.atime).time(inode.mtime).time(inode.ctime)
    }

    /// Writes attributes in a position where they are optional.
    pub fn after(&mut self, volume: &Volume, inode: &Inode) -> &mut Self {
        self.bool(true).attributes(volume, inode)
    }

    /// From these attributes a client knows whether anyone else has changed the inode, and so whether its cache is
    /// valid.
    pub fn before_and_after(&mut self, volume: &Volume, before: &Inode, after: &Inode) -> &mut Self {
        self.bool(true).u64(before.size).time(before.mtime).time(before.ctime).after(volume, after)
    }
}
