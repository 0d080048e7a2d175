//! A file's attributes, and the permission checks on them.

pub use aenv_proto::volume::{Change, Time};

use crate::{Error, Result};

pub const ROOT: u64 = 1;
pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_PATH_BYTES: usize = 4096;
/// The owner of files that the API creates. It is an image's first ordinary account, and so most sandboxes' default
/// user.
pub const DEFAULT_OWNER: u32 = 1000;

pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;
pub const SET_UID: u32 = 0o4000;
pub const SET_GID: u32 = 0o2000;
pub const STICKY: u32 = 0o1000;
pub const MODE_BITS: u32 = 0o7777;

/// A file's type. The numbers are those of NFS, and are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File = 1,
    Directory = 2,
    Symlink = 5,
    Socket = 6,
    Fifo = 7,
}

impl Kind {
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        [Self::File, Self::Directory, Self::Symlink, Self::Socket, Self::Fifo].into_iter().find(|&k| k as u32 == number)
    }
}

/// A file's attributes. Times are nanoseconds since 1970.
#[derive(Clone, Debug)]
pub struct Inode {
    /// A number is never reused, so the handle of a deleted file cannot come to mean another file.
    pub number: u64,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub atime: i64,
    pub mtime: i64,
    pub ctime: i64,
    pub target: Option<Vec<u8>>,
}

impl Inode {
    pub(crate) fn new(kind: Kind, mode: u32, uid: u32, gid: u32) -> Self {
        let (now, mode, links) = (now(), mode & MODE_BITS, if kind == Kind::Directory { 2 } else { 1 });
        Self { number: 0, kind, mode, uid, gid, links, size: 0, atime: now, mtime: now, ctime: now, target: None }
    }

    pub(crate) fn symlink(target: &[u8], uid: u32, gid: u32) -> Result<Self> {
        if target.len() >= MAX_PATH_BYTES {
            return Err(Error::NameTooLong);
        }
        if target.is_empty() || target.contains(&0) {
            return Err(Error::Invalid("a link's target cannot be empty or hold a zero byte"));
        }
        Ok(Self { size: target.len() as u64, target: Some(target.into()), ..Self::new(Kind::Symlink, 0o777, uid, gid) })
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    pub(crate) fn require_file(&self) -> Result<()> {
        match self.kind {
            Kind::File => Ok(()),
            Kind::Directory => Err(Error::IsDirectory),
            _ => Err(Error::Invalid("not a regular file")),
        }
    }

    /// Guests keep their cached data while the change time stays the same, so it must increase even if the clock does
    /// not.
    pub(crate) fn mark_changed(&mut self) {
        self.ctime = now().max(self.ctime + 1);
    }

    pub(crate) fn mark_modified(&mut self) {
        self.mark_changed();
        self.mtime = self.ctime;
    }

    pub(crate) fn drop_privileges(&mut self) {
        self.mode &= !(SET_UID | if self.mode & 0o010 == 0 { 0 } else { SET_GID });
    }
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond().try_into().unwrap_or_default()
}

/// The user on whose behalf a guest calls. Over NFS, the guest's kernel leaves permission checks to the server. They
/// separate a guest's users as a local disk would, but are no defence against its root, who can claim to be anyone.
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Caller {
    pub const ROOT: Self = Self { uid: 0, gid: 0, groups: Vec::new() };

    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    pub fn owns(&self, inode: &Inode) -> bool {
        self.is_root() || self.uid == inode.uid
    }

    pub fn is_in(&self, group: u32) -> bool {
        self.is_root() || self.gid == group || self.groups.contains(&group)
    }

    pub fn may(&self, wanted: u32, inode: &Inode) -> bool {
        if self.is_root() {
            return wanted & EXECUTE == 0 || inode.is_directory() || inode.mode & 0o111 != 0;
        }
        let shift = match (self.uid == inode.uid, self.is_in(inode.gid)) {
            (true, _) => 6,
            (false, true) => 3,
            (false, false) => 0,
        };
        (inode.mode >> shift) & wanted == wanted
    }

    pub fn require_directory(&self, wanted: u32, inode: &Inode) -> Result<()> {
        if !inode.is_directory() {
            return Err(Error::NotDirectory);
        }
        self.may(wanted, inode).then_some(()).ok_or(Error::Denied)
    }

    /// Checks access to a file's data. NFS has no open files, so the owner passes whatever the mode is: git writes to
    /// files that it has made read-only. Execute permission allows reading, because a guest must read a program to run
    /// it.
    pub fn require_data(&self, wanted: u32, inode: &Inode) -> Result<()> {
        inode.require_file()?;
        let allowed = self.owns(inode) || self.may(wanted, inode) || (wanted == READ && self.may(EXECUTE, inode));
        allowed.then_some(()).ok_or(Error::Denied)
    }

    pub fn require_change(&self, change: &Change, inode: &Inode) -> Result<()> {
        let times = [change.atime, change.mtime];
        let for_owner = change.mode.is_some() || times.iter().any(|time| matches!(time, Some(Time::At(_))));
        if (for_owner && !self.owns(inode))
            || change.uid.is_some_and(|uid| uid != inode.uid && !self.is_root())
            || change.gid.is_some_and(|gid| gid != inode.gid && !(self.owns(inode) && self.is_in(gid)))
        {
            return Err(Error::NotOwner);
        }
        if times.iter().any(Option::is_some) && !self.owns(inode) && !self.may(WRITE, inode) {
            return Err(Error::Denied);
        }
        change.size.map_or(Ok(()), |_| self.require_data(WRITE, inode))
    }

    /// Applies every part of the change except the size.
    pub fn apply(&self, change: &Change, inode: &mut Inode) {
        inode.mark_changed();
        let new_owner = change.uid.is_some() || change.gid.is_some();
        if inode.kind == Kind::File && (new_owner || (change.size.is_some() && !self.is_root())) {
            inode.drop_privileges();
        }
        (inode.uid, inode.gid) = (change.uid.unwrap_or(inode.uid), change.gid.unwrap_or(inode.gid));
        if let Some(mode) = change.mode {
            inode.mode = mode & MODE_BITS & !(if self.is_in(inode.gid) { 0 } else { SET_GID });
        }
        for (time, field) in [(change.atime, &mut inode.atime), (change.mtime, &mut inode.mtime)] {
            match time {
                Some(Time::Now) => *field = inode.ctime,
                Some(Time::At(time)) => *field = time,
                None => {}
            }
        }
    }
}
