//! Converts each of the kernel's requests into a call to the node. The kernel and the node use the same inode numbers.

use aenv_proto::volume::{Change, Lock, LockKind, Name, NewInode, OpenFile, Reply, Request, Time};
use rustix::io::{Errno, Result};

use super::coalescing::Writer;
use super::fuse::{self, Fields, Header, Message, PAGE_BYTES};
use super::lock_table::HeldLock;
use super::mount::{Mount, Requester};

const GETATTR_HAS_HANDLE: u32 = 1;
/// The bits of `fuse_setattr_in.valid`.
const SET_MODE: u32 = 1;
const SET_UID: u32 = 1 << 1;
const SET_GID: u32 = 1 << 2;
const SET_SIZE: u32 = 1 << 3;
const SET_ATIME: u32 = 1 << 4;
const SET_MTIME: u32 = 1 << 5;
const SET_BY_HANDLE: u32 = 1 << 6;
const SET_ATIME_NOW: u32 = 1 << 7;
const SET_MTIME_NOW: u32 = 1 << 8;
/// Only a read that bypasses the page cache names its process.
const READ_HAS_OWNER: u32 = 1 << 1;
const WRITE_FROM_CACHE: u32 = 1;
const WRITE_UNPRIVILEGED: u32 = 1 << 2;
const LOCK_IS_FLOCK: u32 = 1;
/// A `fuse_dirent` with the shortest name.
const MIN_ENTRY_BYTES: u32 = 32;
const MAX_NAME_BYTES: u32 = 255;

impl Mount {
    pub fn answer(&self, header: Header, mut fields: Fields) -> Result<Message> {
        let Header { opcode, inode, uid, gid, thread, .. } = header;
        let writer = Requester { file: None, writer: Some(thread) };
        let user_of = |handle| Requester { file: Some(OpenFile { inode, handle }), writer: None };
        let name_in = |parent, name: &[u8]| Name { parent, name: name.into() };
        let change = |request| self.call_for(writer, request, &[]).map(|_| Message::default());
        let add =
            |request, target: &[u8]| Ok(Message::entry(&self.call_for(writer, request, target)?.attributes()?, false));
        let make = |name, mode, target: &[u8]| {
            add(Request::Make { name: name_in(inode, name), new: NewInode { mode, uid, gid } }, target)
        };
        match opcode {
            fuse::INIT => Ok(Message::init(fuse::VOLUME_FEATURES)),
            fuse::LOOKUP => self.look_up(thread, name_in(inode, fields.text()?)),
            fuse::GETATTR => {
                let ([flags, _], [handle]) = (fields.words()?, fields.longs()?);
                let requester = if flags & GETATTR_HAS_HANDLE == 0 { Requester::default() } else { user_of(handle) };
                Ok(Message::attributes(&self.attributes(requester, thread, inode)?))
            }
            fuse::SETATTR => self.set_attributes(header, fields),
            fuse::READLINK => Ok(Message(self.call(Request::ReadLink { inode })?.data)),
            fuse::SYMLINK => make(fields.text()?, libc::S_IFLNK, fields.text()?),
            fuse::MKNOD => fields.words().and_then(|[mode, _, _, _]| make(fields.text()?, mode, &[])),
            fuse::MKDIR => fields.words().and_then(|[mode, _]| make(fields.text()?, libc::S_IFDIR | mode, &[])),
            fuse::LINK => {
                let ([linked], name) = (fields.longs()?, name_in(inode, fields.text()?));
                add(Request::Link { inode: linked, name }, &[])
            }
            fuse::UNLINK | fuse::RMDIR => {
                change(Request::Remove { name: name_in(inode, fields.text()?), directory: opcode == fuse::RMDIR })
            }
            fuse::RENAME | fuse::RENAME2 => {
                let [to] = fields.longs()?;
                let [flags, _] = if opcode == fuse::RENAME2 { fields.words()? } else { [0; 2] };
                if flags & !libc::RENAME_NOREPLACE != 0 {
                    return Err(Errno::INVAL);
                }
                let (from, to) = (name_in(inode, fields.text()?), name_in(to, fields.text()?));
                change(Request::Rename { from, to, replace: flags == 0 })
            }
            fuse::OPEN => {
                let ([flags], request) = (fields.words()?, |handle| Request::Open(OpenFile { inode, handle }));
                let (_, handle, flags) = self.open(Requester::default(), flags.cast_signed(), request)?;
                self.device.drop_attributes(inode);
                Ok(Message::default().opened(handle, flags))
            }
            fuse::CREATE => {
                let ([flags, mode, _, _], name) = (fields.words()?, name_in(inode, fields.text()?));
                let (flags, new) = (flags.cast_signed(), NewInode { mode, uid, gid });
                let (made, handle, flags) =
                    self.open(writer, flags, |handle| Request::Create { name, new, flags, handle })?;
                Ok(Message::entry(&made, false).opened(handle, flags))
            }
            fuse::READ => {
                let ([handle, offset], [count, flags]) = (fields.longs()?, fields.words()?);
                let data = self.call_for(user_of(handle), Request::Read { inode, offset, count }, &[])?.data;
                if flags & READ_HAS_OWNER == 0 {
                    self.note_read(inode, offset, count, &data);
                }
                Ok(Message(data))
            }
            fuse::WRITE => self.write_request(header, fields),
            fuse::FSYNC | fuse::FSYNCDIR => {
                let [handle] = fields.longs()?;
                self.finish_writes(OpenFile { inode, handle })?;
                self.call_for(user_of(handle), Request::Sync { inode }, &[]).map(|_| Message::default())
            }
            fuse::FLUSH => {
                let [handle, _, owner] = fields.longs()?;
                let usable = self.finish_writes(OpenFile { inode, handle }).and(self.check_lost_locks(user_of(handle)));
                self.unlock_process(inode, owner).and(usable).map(|()| Message::default())
            }
            fuse::RELEASE => {
                let file = fields.longs().map(|[handle]| OpenFile { inode, handle })?;
                self.forget_writes(file);
                let unlocked = self.unlock_file(file);
                self.state().files.close(file);
                unlocked.map(|()| Message::default())
            }
            fuse::GETLK | fuse::SETLK | fuse::SETLKW => self.lock_request(header, fields),
            // Refusing this request would make the kernel cache listings.
            fuse::OPENDIR => Ok(Message::default().opened(0, 0)),
            fuse::RELEASEDIR => Ok(Message::default()),
            fuse::READDIR => self.list(inode, fields),
            fuse::STATFS => self.usage(),
            _ => Err(Errno::NOSYS),
        }
    }

    fn set_attributes(&self, Header { inode, thread, .. }: Header, mut fields: Fields) -> Result<Message> {
        let ([valid, _], [handle, size, _, atime, mtime, _]) = (fields.words()?, fields.longs()?);
        let [atime_nanoseconds, mtime_nanoseconds, _, mode, _, uid, gid] = fields.words()?;
        let has = |bit| valid & bit != 0;
        let time = |set, now, time| has(set).then(|| if has(now) { Time::Now } else { Time::At(time) });
        let change = Change {
            mode: has(SET_MODE).then_some(mode),
            uid: has(SET_UID).then_some(uid),
            gid: has(SET_GID).then_some(gid),
            size: has(SET_SIZE).then_some(size),
            atime: time(SET_ATIME, SET_ATIME_NOW, fuse::time(atime, atime_nanoseconds)),
            mtime: time(SET_MTIME, SET_MTIME_NOW, fuse::time(mtime, mtime_nanoseconds)),
        };
        let requester =
            Requester { file: has(SET_BY_HANDLE).then_some(OpenFile { inode, handle }), writer: Some(thread) };
        Ok(Message::attributes(&self.call_for(requester, Request::Change { inode, change }, &[])?.attributes()?))
    }

    fn write_request(&self, Header { inode, thread, .. }: Header, mut fields: Fields) -> Result<Message> {
        let ([handle, offset], [count, flags, _, _, open_flags, _]) = (fields.longs()?, fields.words()?);
        let (file, open_flags) = (OpenFile { inode, handle }, open_flags.cast_signed());
        if flags & WRITE_FROM_CACHE != 0 {
            self.write_back(file, offset, fields.0)?;
        } else {
            let writer = Writer { file, thread, unprivileged: flags & WRITE_UNPRIVILEGED != 0 };
            self.write(writer, offset, open_flags, fields.0)?;
        }
        Ok(Message::default().words(&[count, 0]))
    }

    fn lock_request(&self, Header { opcode, id, inode, .. }: Header, mut fields: Fields) -> Result<Message> {
        let ([handle, owner, first, last], [sort, pid, flags]) = (fields.longs()?, fields.words()?);
        let kind = if flags & LOCK_IS_FLOCK == 0 { LockKind::Fcntl } else { LockKind::Flock };
        let lock = Lock { kind, exclusive: sort.cast_signed() == libc::F_WRLCK, first, last };
        let wanted = HeldLock { lock, owner, handle, pid, is_lost: false };
        if opcode == fuse::GETLK {
            let (lock, sort, pid) = match self.test_lock(inode, wanted)? {
                Some((lock, pid)) => (lock, if lock.exclusive { libc::F_WRLCK } else { libc::F_RDLCK }, pid),
                None => (lock, libc::F_UNLCK, 0),
            };
            return Ok(Message::default().longs(&[lock.first, lock.last]).words(&[sort.cast_unsigned(), pid]));
        }
        if sort.cast_signed() == libc::F_UNLCK {
            self.unlock(inode, wanted)?;
        } else {
            self.lock(id, inode, wanted, opcode == fuse::SETLKW)?;
        }
        Ok(Message::default())
    }

    fn list(&self, inode: u64, mut fields: Fields) -> Result<Message> {
        let ([_, after], [room]) = (fields.longs()?, fields.words()?);
        let Reply::Entries(entries) = self.call(Request::List { inode, after, count: room / MIN_ENTRY_BYTES })?.reply
        else {
            return Err(Errno::PROTO);
        };
        let mut listing = Message::default();
        for entry in entries {
            let start = listing.0.len();
            listing = listing.longs(&[entry.inode, entry.position]).words(&[entry.name.len() as u32, entry.mode >> 12]);
            listing.0.extend(entry.name);
            listing.0.resize(listing.0.len().next_multiple_of(8), 0);
            if listing.0.len() > room as usize {
                listing.0.truncate(start);
                break;
            }
        }
        Ok(listing)
    }

    fn usage(&self) -> Result<Message> {
        let Reply::Usage { bytes, free_bytes, entries, free_entries } = self.call(Request::Usage)?.reply else {
            return Err(Errno::PROTO);
        };
        let blocks = [bytes, free_bytes, free_bytes].map(|bytes| bytes / PAGE_BYTES as u64);
        let sizes = [PAGE_BYTES as u32, MAX_NAME_BYTES, PAGE_BYTES as u32];
        Ok(Message::default().longs(&blocks).longs(&[entries, free_entries]).words(&sizes).words(&[0; 7]))
    }
}
