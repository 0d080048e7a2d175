//! What a guest's agent says to the node's volume server, on [`crate::guest::VOLUMES_PORT`].
//!
//! A connection begins with [`GREETING`] and one byte, its number among the guest's [`CONNECTIONS`]. The server answers
//! with eight random bytes, from which the agent numbers its new calls. After that each [`Call`] gets one [`Reply`]
//! before the next is sent. Both travel as a [`Lengths`], the message in postcard's encoding, and then any file data.
//!
//! A call whose reply did not come is sent again with the same number, on a connection with the same number. The server
//! stores the last reply of each connection along with the change that it reports, so no change is made twice.
//!
//! The guest's kernel checks permissions. The server checks only which volumes the guest has, and which it may change.
//!
//! Agents live on in snapshots, and postcard knows variants and fields by their position. So a variant may be added at
//! the end of [`Request`] or [`Reply`], and any other change needs a new greeting.

use serde::{Deserialize, Serialize};

/// No NFS call begins like this, as its length would be over a gigabyte.
pub const GREETING: [u8; 4] = *b"VOL1";
pub const CONNECTIONS: u8 = 8;
pub const MAX_MOUNTS: u8 = 16;
/// The most that one call reads or writes, and so the longest append that no other can come between.
pub const MAX_TRANSFER_BYTES: u32 = 1 << 20;
/// For a message and its data together.
pub const MAX_FRAME_BYTES: usize = 2 << 20;
/// For each mount. A list of them all fits in a frame.
pub const MAX_OPEN_FILES: usize = 65_536;
/// For each mount and file.
pub const MAX_LOCKS: usize = 4096;

/// The bytes of a message and of the data after it.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub message: usize,
    pub data: usize,
}

impl Lengths {
    pub const BYTES: usize = 8;

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        ((self.data as u64) << 32 | self.message as u64).to_le_bytes()
    }

    /// `None` if they exceed [`MAX_FRAME_BYTES`].
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Option<Self> {
        let both = u64::from_le_bytes(bytes);
        let (message, data) = (both as u32 as usize, (both >> 32) as usize);
        (message + data <= MAX_FRAME_BYTES).then_some(Self { message, data })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Call {
    pub number: u64,
    pub volume: String,
    /// Below [`MAX_MOUNTS`]. Two mounts of one volume are as separate as two guests.
    pub mount: u8,
    /// From [`Reply::Joined`].
    pub session: u64,
    /// Files that have been closed since the last call, which saves each a call of its own.
    pub closed: Vec<OpenFile>,
    pub request: Request,
}

/// A file that is open outlives its last name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OpenFile {
    pub inode: u64,
    /// The agent chooses it.
    pub handle: u64,
}

/// A name in a directory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub parent: u64,
    pub name: Vec<u8>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct NewInode {
    /// With the bits of its type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// Each gets [`Reply::Done`], unless it names another reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// Begins a session, and says which files the mount has open and believes it has locked. Gets [`Reply::Joined`].
    Join {
        open: Vec<OpenFile>,
        locked: Vec<u64>,
    },
    /// For the sake of [`Call::closed`].
    Nothing,
    /// With a handle, a regular file that it finds is opened too. Gets [`Reply::Attributes`].
    Lookup {
        name: Name,
        handle: Option<u64>,
    },
    /// Gets [`Reply::Found`].
    Attributes {
        inode: u64,
        names: Vec<Name>,
    },
    /// Gets [`Reply::Attributes`], as do the next four.
    Change {
        inode: u64,
        change: Change,
    },
    /// The data is a symbolic link's target.
    Make {
        name: Name,
        new: NewInode,
    },
    Link {
        inode: u64,
        name: Name,
    },
    /// Opens a regular file, which it makes if there is none. `flags` are those of `open`.
    Create {
        name: Name,
        new: NewInode,
        flags: i32,
        handle: u64,
    },
    Open(OpenFile),
    /// The reply's data is the target.
    ReadLink {
        inode: u64,
    },
    /// The reply's data is what was read.
    Read {
        inode: u64,
        offset: u64,
        count: u32,
    },
    /// Without an offset, it appends. `unprivileged` clears the set-user-id and set-group-id bits. It may get
    /// [`Reply::WrittenInside`].
    Write {
        inode: u64,
        offset: Option<u64>,
        sync: bool,
        unprivileged: bool,
    },
    /// Writes some bytes of a range, and never makes the file longer. The data is `count` bytes, and then a bit for
    /// each, lowest first, which is set if that byte is to be written.
    Patch {
        inode: u64,
        offset: u64,
        count: u32,
    },
    Sync {
        inode: u64,
    },
    Remove {
        name: Name,
        directory: bool,
    },
    Rename {
        from: Name,
        to: Name,
        replace: bool,
    },
    /// Gets [`Reply::Entries`], which is empty at the end. Position 0 is before the first.
    List {
        inode: u64,
        after: u64,
        count: u32,
    },
    /// Gets [`Reply::Usage`].
    Usage,
    /// Makes these all of the mount's locks on the file, or gets [`Reply::Blocked`] and changes nothing. Which of a
    /// guest's processes has which lock is the agent's affair.
    SetLocks {
        inode: u64,
        locks: Vec<Lock>,
    },
    /// Gets [`Reply::Blocked`] if another mount's lock is in the way.
    TestLock {
        inode: u64,
        lock: Lock,
    },
    /// Gets [`Reply::ChangeTimes`].
    ChangeTimes {
        inodes: Vec<u64>,
    },
    /// Puts all that guests have changed in the volume on the disk.
    SyncAll,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// With one of Linux's error numbers. Nothing was changed.
    Failed(i32),
    /// The session has ended with a pause, a stop, a fork, a rollback or the former server. Nothing was done.
    NotJoined,
    /// `lost` lists the files on which the mount no longer has its locks.
    Joined {
        session: u64,
        lost: Vec<u64>,
    },
    Attributes(Attributes),
    Entries(Vec<Entry>),
    Usage {
        bytes: u64,
        free_bytes: u64,
        entries: u64,
        free_entries: u64,
    },
    Blocked(Lock),
    ChangeTimes(Vec<i64>),
    /// The attributes of the inode, and of what each of the names leads to.
    Found(Attributes, Vec<Option<Attributes>>),
    /// The write is done, and the file goes on after it.
    WrittenInside,
}

/// Times are nanoseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub inode: u64,
    /// With the bits of its type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub atime: i64,
    pub mtime: i64,
    /// Rises with every change.
    pub ctime: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub position: u64,
    pub inode: u64,
    pub mode: u32,
    pub name: Vec<u8>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Change {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Time>,
    pub mtime: Option<Time>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Time {
    Now,
    At(i64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    pub exclusive: bool,
    pub first: u64,
    pub last: u64,
}

/// As on a local disk, locks of one kind know nothing of the other's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Fcntl,
    Flock,
}

impl Lock {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.kind == other.kind && self.first <= other.last && other.first <= self.last
    }

    /// If they have different owners.
    pub fn excludes(&self, other: &Self) -> bool {
        self.overlaps(other) && (self.exclusive || other.exclusive)
    }
}
