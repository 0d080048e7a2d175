//! What each NFS call does.

use std::ops::ControlFlow;

use super::calls::{Action, Call, Handle, New};
use super::replies::{BLOCK_BYTES, NOT_IN_SYNC, NOT_SUPPORTED, OK, TOO_SMALL, status_of};
use super::xdr::Writer;
use super::{Connection, MAX_TRANSFER_BYTES};
use crate::inode::{Caller, Change, EXECUTE, Inode, Kind, MAX_NAME_BYTES, READ, SET_GID, WRITE};
use crate::names::Location;
use crate::replies::ReplyKey;
use crate::tree::{ExclusiveCreate, MAX_ENTRIES, Tree};
use crate::{Error, Result};

const UNSTABLE: u32 = 0;
const FILE_SYNC: u32 = 2;
/// The file system has hard links, symbolic links, the same limits throughout, and times that can be set.
const PROPERTIES: u32 = 0x1b;
const MAX_LISTING_BYTES: u32 = 64 << 10;
/// The size of a client's reply cache. Linux numbers its calls in order, and has far fewer than this in flight.
const REPLY_SLOTS: u32 = 1024;
/// How much of a call's arguments is kept to recognise a repeat of it.
const REPLY_KEY_BYTES: usize = 256;
/// The rights to modify, extend and delete.
const CHANGING_RIGHTS: u32 = 0x1c;

impl Connection {
    /// Performs a call. `sent` holds the call's number and its arguments as they were received.
    pub(super) fn perform<'w>(
        &self,
        caller: &Caller,
        call: &Call,
        sent: (u32, &[u8]),
        out: &'w mut Writer,
    ) -> &'w mut Writer {
        let start = out.0.len();
        let done = self.guest.volume(call.handle.volume).and_then(|volume| {
            let status = self.guest.with(&volume, call.action.changes(), |tree| match call.action {
                // A write's reply must carry this server's verifier, and writing the same bytes again is harmless.
                Action::Write { .. } => self.act(tree, caller, call, out.u32(OK)),
                _ if call.action.changes() => self.act_once(tree, caller, call, sent, out.u32(OK)),
                _ => self.act(tree, caller, call, out.u32(OK)),
            })?;
            if matches!(call.action, Action::Commit | Action::Write { stable: true, .. }) {
                volume.sync_file(call.handle.inode)?;
            }
            Ok(status)
        });
        let status = done.unwrap_or_else(|error| status_of(self.guest.report(call.handle.volume, &error)));
        if status != OK {
            out.0.truncate(start);
            out.failure(status, &call.action);
        }
        out
    }

    fn act_once(&self, tree: &Tree, caller: &Caller, call: &Call, sent: (u32, &[u8]), out: &mut Writer) -> Result<u32> {
        let (number, arguments) = sent;
        let known_by = [&number.to_be_bytes(), &arguments[..arguments.len().min(REPLY_KEY_BYTES)]].concat();
        let reply_key = ReplyKey { client: &self.guest.client, slot: number % REPLY_SLOTS, call: &known_by };
        if let Some(reply) = tree.recall(&reply_key)? {
            out.0.extend(reply);
            return Ok(OK);
        }
        let start = out.0.len();
        let status = self.act(tree, caller, call, out)?;
        if status == OK {
            tree.remember(&reply_key, &out.0[start..])?;
        }
        Ok(status)
    }

    /// Returns an NFS status, because some refusals exist only in NFS. Those come before any change.
    fn act(&self, tree: &Tree, caller: &Caller, call: &Call, out: &mut Writer) -> Result<u32> {
        let (volume, mut inode) = (tree.volume, tree.inode(call.handle.inode)?);
        let before = inode.clone();
        let here = |name| Location { parent: before.number, name };
        let beside = |other: Handle| {
            if other.volume == call.handle.volume { tree.inode(other.inode) } else { Err(Error::OtherVolume) }
        };
        match call.action {
            Action::GetAttributes => out.attributes(volume, &inode),
            Action::SetAttributes { if_ctime: Some(ctime), .. } if ctime != inode.ctime => return Ok(NOT_IN_SYNC),
            Action::SetAttributes { ref change, .. } => {
                tree.change(caller, &mut inode, change)?;
                out.before_and_after(volume, &before, &inode)
            }
            Action::Lookup(name) => {
                let found = tree.lookup(caller, here(name))?.ok_or(Error::NotFound)?;
                out.handle(volume, found.number).after(volume, &found).after(volume, &inode)
            }
            Action::Access(asked) => {
                // This makes opening a file for writing fail, instead of closing it. A pipe stores nothing.
                let is_sealed = !self.guest.may_write(volume) && matches!(inode.kind, Kind::File | Kind::Directory);
                let withheld = if is_sealed { CHANGING_RIGHTS } else { 0 };
                out.after(volume, &inode).u32(asked & access(caller, &inode) & !withheld)
            }
            Action::ReadLink => {
                out.after(volume, &inode).bytes(inode.target.as_ref().ok_or(Error::Invalid("not a symbolic link"))?)
            }
            Action::Read { offset, count } => {
                let data = tree.read(caller, &inode, offset, count.min(MAX_TRANSFER_BYTES))?;
                let at_end = offset + data.len() as u64 >= inode.size;
                out.after(volume, &inode).u32(data.len() as u32).bool(at_end).bytes(&data)
            }
            Action::Write { offset, stable, data } => {
                tree.write(caller, &mut inode, offset, data)?;
                out.before_and_after(volume, &before, &inode).u32(data.len() as u32);
                out.u32(if stable { FILE_SYNC } else { UNSTABLE }).u64(self.server().write_verifier)
            }
            Action::Commit => out.before_and_after(volume, &before, &inode).u64(self.server().write_verifier),
            Action::Make { name, ref what, ref change } => {
                let Some(made) = self.make(tree, caller, here(name), what, change)? else { return Ok(NOT_SUPPORTED) };
                out.bool(true).handle(volume, made.number).after(volume, &made);
                out.before_and_after(volume, &before, &tree.inode(before.number)?)
            }
            Action::Remove { name, directory } => {
                tree.remove(caller, here(name), directory)?;
                out.before_and_after(volume, &before, &tree.inode(before.number)?)
            }
            Action::Rename { name, to, to_name } => {
                let to = beside(to)?;
                tree.rename(caller, here(name), Location { parent: to.number, name: to_name })?;
                out.before_and_after(volume, &before, &tree.inode(before.number)?);
                out.before_and_after(volume, &to, &tree.inode(to.number)?)
            }
            Action::Link { to, name } => {
                let to = beside(to)?;
                let linked = tree.link(caller, inode.number, Location { parent: to.number, name })?;
                out.after(volume, &linked).before_and_after(volume, &to, &tree.inode(to.number)?)
            }
            Action::List { cookie, max_bytes, plus } => {
                return list(tree, caller, &inode, cookie, max_bytes, plus, out);
            }
            Action::Usage => {
                let (bytes, entries) = tree.usage()?;
                let (bytes, entries) = (volume.max_bytes.saturating_sub(bytes), MAX_ENTRIES.saturating_sub(entries));
                out.after(volume, &inode).u64(volume.max_bytes).u64(bytes).u64(bytes);
                out.u64(MAX_ENTRIES).u64(entries).u64(entries).u32(0)
            }
            Action::Limits => {
                let transfers = [MAX_TRANSFER_BYTES, MAX_TRANSFER_BYTES, BLOCK_BYTES];
                out.after(volume, &inode).words(&transfers).words(&transfers).u32(MAX_LISTING_BYTES);
                // The reply gives the maximum file size, and a time resolution of one nanosecond.
                out.u64(i64::MAX as u64).words(&[0, 1, PROPERTIES])
            }
            // Long names are refused, only root may change a file's owner, and names are case-sensitive and keep their
            // case.
            Action::PathLimits => {
                out.after(volume, &inode).words(&[MAX_ENTRIES as u32, MAX_NAME_BYTES as u32, 1, 1, 0, 1])
            }
        };
        Ok(OK)
    }

    /// Creates a file of any type. Returns `None` for a type that a volume cannot hold.
    fn make(
        &self,
        tree: &Tree,
        caller: &Caller,
        place: Location,
        what: &New,
        change: &Change,
    ) -> Result<Option<Inode>> {
        match (what, tree.lookup(caller, place)?) {
            (New::Unchecked, Some(mut file)) if file.kind == Kind::File => {
                if change.size.is_some() {
                    caller.may(WRITE, &file).then_some(()).ok_or(Error::Denied)?;
                    tree.change(caller, &mut file, &Change { size: change.size, ..Change::default() })?;
                }
                return Ok(Some(file));
            }
            (&New::Exclusive(verifier), Some(file)) if self.repeats(tree.claim(file.number)?, verifier) => {
                return Ok(Some(file));
            }
            _ => {}
        }
        let new = |kind, mode| Inode::new(kind, change.mode.unwrap_or(mode), caller.uid, caller.gid);
        let inode = match *what {
            New::Unchecked | New::Exclusive(_) => new(Kind::File, 0o600),
            New::Plain(kind) => new(kind, 0o700),
            New::Symlink(target) => Inode::symlink(target, caller.uid, caller.gid)?,
            New::Device => return Ok(None),
        };
        let mut inode = tree.create(caller, place, inode)?;
        if inode.kind == Kind::File && !caller.is_in(inode.gid) {
            inode.mode &= !SET_GID;
        }
        let size = change.size.filter(|_| inode.kind == Kind::File);
        tree.change(caller, &mut inode, &Change { mode: None, size, ..*change })?;
        if let &New::Exclusive(verifier) = what {
            tree.set_claim(inode.number, ExclusiveCreate { verifier, connection: self.id })?;
        }
        Ok(Some(inode))
    }

    /// Returns whether an exclusive create is a retransmission. Linux makes a verifier from its clock and a process id,
    /// which can be equal in the children of a fork. A call therefore does not count as a repeat of one that came on
    /// another connection that is still open.
    fn repeats(&self, claim: Option<ExclusiveCreate>, verifier: i64) -> bool {
        let is_rival = |connection| connection != self.id && self.server().connections.lock().contains(&connection);
        claim.is_some_and(|claim| claim.verifier == verifier && !is_rival(claim.connection))
    }
}

/// The bits are read, look up, modify, extend, delete and execute.
fn access(caller: &Caller, inode: &Inode) -> u32 {
    let rights = match inode.kind {
        Kind::Directory => [(READ, 0x01), (EXECUTE, 0x02), (WRITE | EXECUTE, CHANGING_RIGHTS)],
        _ => [(READ, 0x01), (WRITE, 0x0c), (EXECUTE, 0x20)],
    };
    rights.into_iter().filter(|&(wanted, _)| caller.may(wanted, inode)).map(|(_, bits)| bits).sum()
}

fn list(
    tree: &Tree,
    caller: &Caller,
    directory: &Inode,
    cookie: u64,
    max_bytes: u32,
    plus: bool,
    out: &mut Writer,
) -> Result<u32> {
    caller.require_directory(READ, directory)?;
    let (volume, may_look) = (tree.volume, caller.may(EXECUTE, directory));
    // The limit leaves space for the two words that end the reply.
    let end = (out.0.len() + max_bytes.min(MAX_LISTING_BYTES) as usize).saturating_sub(8);
    // Cookies never go out of date, so their verifier is always the same.
    let first = out.after(volume, directory).u64(0).0.len();
    let whole = tree.list(directory, cookie, |cookie, name, inode| {
        let start = out.0.len();
        out.bool(true).u64(inode.number).bytes(name).u64(cookie);
        if plus && may_look {
            out.after(volume, inode).bool(true).handle(volume, inode.number);
        } else if plus {
            out.bool(false).bool(false);
        }
        if out.0.len() <= end {
            return ControlFlow::Continue(());
        }
        out.0.truncate(start);
        ControlFlow::Break(())
    })?;
    if !whole && out.0.len() == first {
        return Ok(TOO_SMALL);
    }
    out.bool(false).bool(whole);
    Ok(OK)
}
