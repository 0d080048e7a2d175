//! Parses the arguments of NFS calls. The server parses a whole call before it performs any part of it.

use super::xdr::{Malformed, Parsed, Reader};
use crate::inode::{Change, Kind, Time};

pub const HANDLE_FORMAT: u8 = 1;
pub const NANOSECONDS: i64 = 1_000_000_000;
const MAX_HANDLE_BYTES: usize = 64;

/// A file handle. On the wire, it has the format, the inode, and the volume's id.
#[derive(Clone, Copy)]
pub struct Handle<'a> {
    pub volume: &'a [u8],
    pub inode: u64,
}

pub struct Call<'a> {
    /// The handle with which every call begins.
    pub handle: Handle<'a>,
    pub action: Action<'a>,
}

pub enum Action<'a> {
    GetAttributes,
    SetAttributes { change: Change, if_ctime: Option<i64> },
    Lookup(&'a [u8]),
    Access(u32),
    ReadLink,
    Read { offset: u64, count: u32 },
    Write { offset: u64, stable: bool, data: &'a [u8] },
    Make { name: &'a [u8], what: New<'a>, change: Change },
    Remove { name: &'a [u8], directory: bool },
    Rename { name: &'a [u8], to: Handle<'a>, to_name: &'a [u8] },
    Link { to: Handle<'a>, name: &'a [u8] },
    List { cookie: u64, max_bytes: u32, plus: bool },
    Usage,
    Limits,
    PathLimits,
    Commit,
}

impl Action<'_> {
    pub fn changes(&self) -> bool {
        matches!(
            self,
            Self::SetAttributes { .. }
                | Self::Write { .. }
                | Self::Make { .. }
                | Self::Remove { .. }
                | Self::Rename { .. }
                | Self::Link { .. }
        )
    }
}

pub enum New<'a> {
    /// Creates a file, unless it exists.
    Unchecked,
    /// Creates a file exclusively. A repeat of this call would bring the same verifier.
    Exclusive(i64),
    Plain(Kind),
    Symlink(&'a [u8]),
    Device,
}

impl<'a> Call<'a> {
    /// Parses a call. Returns `None` for a procedure that NFS does not have.
    pub fn read(procedure: u32, input: &mut Reader<'a>) -> Parsed<Option<Self>> {
        if !(1..=21).contains(&procedure) {
            return Ok(None);
        }
        let handle = input.handle()?;
        let action = match procedure {
            1 => Action::GetAttributes,
            2 => Action::SetAttributes { change: input.change()?, if_ctime: input.optional(Reader::time)? },
            3 => Action::Lookup(input.bytes()?),
            4 => Action::Access(input.u32()?),
            5 => Action::ReadLink,
            6 => Action::Read { offset: input.u64()?, count: input.u32()? },
            7 => {
                let (offset, count, stability, data) = (input.u64()?, input.u32()?, input.u32()?, input.bytes()?);
                Action::Write { offset, stable: stability != 0, data: data.get(..count as usize).ok_or(Malformed)? }
            }
            8..=11 => {
                let (name, (what, change)) = (input.bytes()?, input.new_file(procedure)?);
                Action::Make { name, what, change }
            }
            12 | 13 => Action::Remove { name: input.bytes()?, directory: procedure == 13 },
            14 => Action::Rename { name: input.bytes()?, to: input.handle()?, to_name: input.bytes()? },
            15 => Action::Link { to: input.handle()?, name: input.bytes()? },
            16 | 17 => {
                let (cookie, _verifier, count, plus) = (input.u64()?, input.u64()?, input.u32()?, procedure == 17);
                Action::List { cookie, max_bytes: if plus { input.u32()? } else { count }, plus }
            }
            18 => Action::Usage,
            19 => Action::Limits,
            20 => Action::PathLimits,
            _ => {
                let _range = (input.u64()?, input.u32()?);
                Action::Commit
            }
        };
        Ok(Some(Self { handle, action }))
    }
}

impl<'a> Reader<'a> {
    /// Parses a handle. A handle in another format names no volume.
    fn handle(&mut self) -> Parsed<Handle<'a>> {
        let bytes = Some(self.bytes()?).filter(|bytes| bytes.len() <= MAX_HANDLE_BYTES).ok_or(Malformed)?;
        Ok(match bytes.strip_prefix(&[HANDLE_FORMAT]).and_then(<[u8]>::split_first_chunk) {
            Some((inode, volume)) => Handle { volume, inode: u64::from_be_bytes(*inode) },
            None => Handle { volume: b"", inode: 0 },
        })
    }

    fn time(&mut self) -> Parsed<i64> {
        Ok(i64::from(self.u32()?) * NANOSECONDS + i64::from(self.u32()?).min(NANOSECONDS - 1))
    }

    fn new_time(&mut self) -> Parsed<Option<Time>> {
        match self.u32()? {
            0 => Ok(None),
            1 => Ok(Some(Time::Now)),
            2 => Ok(Some(Time::At(self.time()?))),
            _ => Err(Malformed),
        }
    }

    fn change(&mut self) -> Parsed<Change> {
        Ok(Change {
            mode: self.optional(Self::u32)?,
            uid: self.optional(Self::u32)?,
            gid: self.optional(Self::u32)?,
            size: self.optional(Self::u64)?,
            atime: self.new_time()?,
            mtime: self.new_time()?,
        })
    }

    /// Parses what follows the name in CREATE, MKDIR, SYMLINK and MKNOD.
    fn new_file(&mut self, procedure: u32) -> Parsed<(New<'a>, Change)> {
        Ok(match procedure {
            8 => match self.u32()? {
                0 => (New::Unchecked, self.change()?),
                1 => (New::Plain(Kind::File), self.change()?),
                2 => (New::Exclusive(self.u64()? as i64), Change::default()),
                _ => return Err(Malformed),
            },
            9 => (New::Plain(Kind::Directory), self.change()?),
            10 => {
                let change = self.change()?;
                (New::Symlink(self.bytes()?), change)
            }
            _ => match Kind::from_number(self.u32()?) {
                Some(kind @ (Kind::Socket | Kind::Fifo)) => (New::Plain(kind), self.change()?),
                _ => (New::Device, Change::default()),
            },
        })
    }
}
