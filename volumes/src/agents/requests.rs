//! Performs each request of an agent. The guest's kernel has checked the permissions, so requests run as root.

use std::ops::ControlFlow;

use aenv_proto::volume::{
    Attributes, Change, Entry, MAX_OPEN_FILES, MAX_TRANSFER_BYTES, Name, NewInode, Reply, Request,
};

use crate::clients::Mount;
use crate::inode::{Caller, Inode, Kind, READ, WRITE};
use crate::names::Location;
use crate::tree::{MAX_ENTRIES, Tree};
use crate::{Error, Result};

const ROOT: &Caller = &Caller::ROOT;
/// This many entries fit in a frame, even with the longest names.
const MAX_LISTED: u32 = 1024;

const TYPES: [(Kind, u32); 5] = [
    (Kind::File, libc::S_IFREG),
    (Kind::Directory, libc::S_IFDIR),
    (Kind::Symlink, libc::S_IFLNK),
    (Kind::Socket, libc::S_IFSOCK),
    (Kind::Fifo, libc::S_IFIFO),
];

/// Whether the request changes the volume's content. Other requests can be repeated without harm.
pub fn changes(request: &Request) -> bool {
    match request {
        Request::Change { .. }
        | Request::Make { .. }
        | Request::Link { .. }
        | Request::Create { .. }
        | Request::Write { .. }
        | Request::Patch { .. }
        | Request::Remove { .. }
        | Request::Rename { .. } => true,
        Request::Join { .. }
        | Request::Nothing
        | Request::Lookup { .. }
        | Request::Attributes { .. }
        | Request::Open(_)
        | Request::ReadLink { .. }
        | Request::Read { .. }
        | Request::Sync { .. }
        | Request::SyncAll
        | Request::List { .. }
        | Request::Usage
        | Request::SetLocks { .. }
        | Request::TestLock { .. }
        | Request::ChangeTimes { .. } => false,
    }
}

/// The handle under which the request opens the file that its reply describes.
pub fn opens(request: &Request) -> Option<u64> {
    match *request {
        Request::Lookup { handle, .. } => handle,
        Request::Create { handle, .. } => Some(handle),
        Request::Open(file) => Some(file.handle),
        _ => None,
    }
}

pub fn perform(tree: &Tree, mount: &Mount, request: &Request, data: &[u8], read: &mut Vec<u8>) -> Result<Reply> {
    match *request {
        Request::Join { .. } | Request::Nothing | Request::Sync { .. } | Request::SyncAll => {}
        Request::Lookup { ref name, .. } => {
            return tree.lookup(ROOT, place(tree, name)?)?.ok_or(Error::NotFound).map(describe);
        }
        Request::Attributes { inode, ref names } => {
            let find = |name| Some(attributes(tree.lookup(ROOT, place(tree, name).ok()?).ok()??));
            let found = names.iter().take(MAX_LISTED as usize).map(find).collect();
            return Ok(Reply::Found(attributes(tree.inode(inode)?), found));
        }
        Request::Open(file) => return tree.inode(file.inode).map(describe),
        Request::Change { inode, ref change } => {
            let mut inode = tree.inode(inode)?;
            return tree.change(ROOT, &mut inode, change).map(|()| describe(inode));
        }
        Request::Make { ref name, new } => return make(tree, place(tree, name)?, new, data).map(describe),
        Request::Link { inode, ref name } => return tree.link(ROOT, inode, place(tree, name)?).map(describe),
        Request::Create { ref name, new, flags, .. } => {
            return create(tree, place(tree, name)?, new, flags).map(describe);
        }
        Request::ReadLink { inode } => {
            *read = tree.inode(inode)?.target.ok_or(Error::Invalid("not a symbolic link"))?
        }
        Request::Read { inode, offset, count } => {
            *read = tree.read(ROOT, &tree.inode(inode)?, offset, count.min(MAX_TRANSFER_BYTES))?;
        }
        Request::Write { inode, offset, unprivileged, .. } => {
            let mut inode = tree.inode(inode)?;
            if unprivileged {
                inode.drop_privileges();
            }
            let offset = offset.unwrap_or(inode.size);
            tree.write(ROOT, &mut inode, offset, data)?;
            if offset.saturating_add(data.len() as u64) < inode.size {
                return Ok(Reply::WrittenInside);
            }
        }
        Request::Patch { inode, offset, count } => patch(tree, tree.inode(inode)?, offset, count, data)?,
        Request::Remove { ref name, directory } => tree.remove(ROOT, place(tree, name)?, directory)?,
        Request::Rename { ref from, ref to, replace } => {
            let (from, to) = (place(tree, from)?, place(tree, to)?);
            if !replace && tree.lookup(ROOT, to)?.is_some() {
                return Err(Error::Exists);
            }
            tree.rename(ROOT, from, to)?;
        }
        Request::List { inode, after, count } => return list(tree, &tree.inode(inode)?, after, count),
        Request::Usage => {
            let ((used_bytes, used_entries), bytes) = (tree.usage()?, tree.volume.max_bytes);
            let (free_bytes, free_entries) =
                (bytes.saturating_sub(used_bytes), MAX_ENTRIES.saturating_sub(used_entries));
            return Ok(Reply::Usage { bytes, free_bytes, entries: MAX_ENTRIES, free_entries });
        }
        Request::SetLocks { inode, ref locks } => {
            // Releasing locks does not need the file to exist.
            if !locks.is_empty() || i64::try_from(inode).is_err() {
                tree.inode(inode)?;
            }
            return Ok(tree.set_locks(mount, inode, locks)?.map_or(Reply::Done, Reply::Blocked));
        }
        Request::TestLock { inode, lock } => {
            return Ok(tree.test_lock(mount, tree.inode(inode)?.number, lock)?.map_or(Reply::Done, Reply::Blocked));
        }
        Request::ChangeTimes { ref inodes } => {
            let time = |&inode| match tree.inode(inode) {
                Err(Error::Stale) => Ok(0),
                inode => Ok(inode?.ctime),
            };
            return inodes.iter().take(MAX_OPEN_FILES).map(time).collect::<Result<_>>().map(Reply::ChangeTimes);
        }
    }
    Ok(Reply::Done)
}

/// Finds the named entry's location. A directory that has been removed has no entries, and accepts none.
fn place<'n>(tree: &Tree, Name { parent, name }: &'n Name) -> Result<Location<'n>> {
    match tree.inode(*parent) {
        Err(Error::Stale) => Err(Error::NotFound),
        found => found.map(|_| Location { parent: *parent, name }),
    }
}

fn mode_of(inode: &Inode) -> u32 {
    TYPES.iter().find(|(kind, _)| *kind == inode.kind).map_or(0, |(_, bits)| *bits) | inode.mode
}

fn describe(inode: Inode) -> Reply {
    Reply::Attributes(attributes(inode))
}

fn attributes(inode: Inode) -> Attributes {
    let Inode { number, uid, gid, links, size, atime, mtime, ctime, .. } = inode;
    Attributes { inode: number, mode: mode_of(&inode), uid, gid, links, size, atime, mtime, ctime }
}

fn make(tree: &Tree, place: Location, NewInode { mode, uid, gid }: NewInode, target: &[u8]) -> Result<Inode> {
    let inode = match TYPES.iter().find(|(_, bits)| *bits == mode & libc::S_IFMT).ok_or(Error::Device)? {
        (Kind::Symlink, _) => Inode::symlink(target, uid, gid)?,
        &(kind, _) => Inode::new(kind, mode, uid, gid),
    };
    tree.create(ROOT, place, inode)
}

/// Creates a file whose name the guest's kernel did not find. If another guest has created the file since, the kernel
/// has not checked its permissions. Where the outcome is unclear, `Stale` makes the kernel look the name up again.
fn create(tree: &Tree, place: Location, new: NewInode, flags: i32) -> Result<Inode> {
    let mut file = match tree.lookup(ROOT, place)? {
        Some(file) if flags & libc::O_EXCL == 0 => file,
        _ => return tree.create(ROOT, place, Inode::new(Kind::File, new.mode, new.uid, new.gid)),
    };
    let truncates = flags & libc::O_TRUNC != 0;
    let wanted = match flags & libc::O_ACCMODE {
        libc::O_RDONLY if !truncates => READ,
        libc::O_WRONLY => WRITE,
        _ => READ | WRITE,
    };
    let caller = Caller { uid: new.uid, gid: new.gid, groups: Vec::new() };
    if file.kind != Kind::File || !caller.may(wanted, &file) {
        return Err(Error::Stale);
    }
    if truncates {
        tree.change(&caller, &mut file, &Change { size: Some(0), ..Change::default() })?;
    }
    Ok(file)
}

fn patch(tree: &Tree, mut inode: Inode, offset: u64, count: u32, data: &[u8]) -> Result<()> {
    let parts = data.split_at_checked(count as usize).filter(|(new, chosen)| chosen.len() == new.len().div_ceil(8));
    let (new, chosen) = parts.ok_or(Error::Invalid("a patch has a bit for each of its bytes"))?;
    let mut bytes = tree.read(ROOT, &inode, offset, count)?;
    for (index, byte) in bytes.iter_mut().enumerate().filter(|(index, _)| chosen[index / 8] >> (index % 8) & 1 == 1) {
        *byte = new[index];
    }
    tree.write(ROOT, &mut inode, offset, &bytes)
}

fn list(tree: &Tree, directory: &Inode, after: u64, count: u32) -> Result<Reply> {
    ROOT.require_directory(READ, directory)?;
    let mut entries = Vec::new();
    tree.list(directory, after, |position, name, inode| {
        if entries.len() == count.min(MAX_LISTED) as usize {
            return ControlFlow::Break(());
        }
        entries.push(Entry { position, inode: inode.number, mode: mode_of(inode), name: name.into() });
        ControlFlow::Continue(())
    })?;
    Ok(Reply::Entries(entries))
}
