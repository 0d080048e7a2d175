//! Making, moving and removing names, by POSIX's rules.

use std::ops::ControlFlow;

use rusqlite::params;

use crate::inode::{Caller, EXECUTE, Inode, Kind, MAX_NAME_BYTES, ROOT, SET_GID, STICKY, WRITE};
use crate::tree::{MAX_ENTRIES, Tree};
use crate::{Error, Result};

/// The positions 1 and 2 of a listing are those of `.` and `..`.
const DOTS: u64 = 2;

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub parent: u64,
    pub name: &'a [u8],
}

pub fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::NameTooLong);
    }
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        return Err(Error::Invalid("a name cannot be empty, . or .., or hold / or a zero byte"));
    }
    Ok(())
}

impl Tree<'_> {
    pub fn lookup(&self, caller: &Caller, Location { parent, name }: Location) -> Result<Option<Inode>> {
        let directory = self.inode(parent)?;
        caller.require_directory(EXECUTE, &directory)?;
        match name {
            b"." => Ok(Some(directory)),
            b".." => self.inode(self.parent(parent)?).map(Some),
            _ => check_name(name).and_then(|()| self.child(parent, name)),
        }
    }

    /// Like [`Self::children`], with `.` and `..` in front.
    pub fn list(
        &self,
        directory: &Inode,
        after: u64,
        mut visit: impl FnMut(u64, &[u8], &Inode) -> ControlFlow<()>,
    ) -> Result<bool> {
        Ok((after >= 1 || visit(1, b".", directory).is_continue())
            && (after >= DOTS || visit(DOTS, b"..", &self.inode(self.parent(directory.number)?)?).is_continue())
            && self.children(directory.number, after.saturating_sub(DOTS), |position, name, inode| {
                visit(position + DOTS, &name, &inode)
            })?)
    }

    /// Returns the directory, if the caller may add this name to it.
    fn vacant(&self, caller: &Caller, place: Location) -> Result<Inode> {
        if self.lookup(caller, place)?.is_some() {
            return Err(Error::Exists);
        }
        let directory = self.inode(place.parent)?;
        caller.require_directory(WRITE, &directory)?;
        Ok(directory)
    }

    /// Returns the inode that has this name, if the caller may remove the name.
    fn removable(&self, caller: &Caller, Location { parent, name }: Location) -> Result<Inode> {
        check_name(name)?;
        let directory = self.inode(parent)?;
        caller.require_directory(EXECUTE, &directory)?;
        let inode = self.child(parent, name)?.ok_or(Error::NotFound)?;
        caller.require_directory(WRITE, &directory)?;
        if directory.mode & STICKY != 0 && !caller.owns(&directory) && !caller.owns(&inode) {
            return Err(Error::NotOwner);
        }
        Ok(inode)
    }

    /// Records that `child` has been added to a directory (1) or removed from it (-1).
    fn note(&self, parent: u64, child: &Inode, step: i32) -> Result<()> {
        let mut directory = self.inode(parent)?;
        if child.is_directory() {
            directory.links = directory.links.saturating_add_signed(step);
        }
        directory.mark_modified();
        self.save(&directory)
    }

    fn attach(&self, Location { parent, name }: Location, inode: &Inode) -> Result<()> {
        if self.usage()?.1 >= MAX_ENTRIES {
            return Err(Error::Full { limit: MAX_ENTRIES, unit: "entries" });
        }
        self.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?)", params![parent, name, inode.number])?;
        self.note(parent, inode, 1)
    }

    fn detach(&self, Location { parent, name }: Location, mut inode: Inode) -> Result<()> {
        self.execute("DELETE FROM entries WHERE parent = ? AND name = ?", params![parent, name])?;
        self.note(parent, &inode, -1)?;
        if !inode.is_directory() && (inode.links > 1 || self.keep_if_open(inode.number)?) {
            inode.links -= 1;
            inode.mark_changed();
            return self.save(&inode);
        }
        if inode.kind == Kind::File {
            self.free(inode.number)?;
        }
        self.execute("DELETE FROM inodes WHERE number = ?", [inode.number])
    }

    pub fn create(&self, caller: &Caller, place: Location, mut inode: Inode) -> Result<Inode> {
        let directory = self.vacant(caller, place)?;
        if directory.mode & SET_GID != 0 {
            inode.gid = directory.gid;
            inode.mode |= if inode.is_directory() { SET_GID } else { 0 };
        }
        inode.number = self.insert(&inode)?;
        self.attach(place, &inode)?;
        Ok(inode)
    }

    pub fn link(&self, caller: &Caller, number: u64, place: Location) -> Result<Inode> {
        let mut inode = self.inode(number)?;
        if inode.is_directory() {
            return Err(Error::IsDirectory);
        }
        if inode.links == 0 {
            return Err(Error::NotFound);
        }
        self.vacant(caller, place)?;
        inode.links += 1;
        inode.mark_changed();
        self.save(&inode)?;
        self.attach(place, &inode)?;
        Ok(inode)
    }

    pub fn remove(&self, caller: &Caller, place: Location, directory: bool) -> Result<()> {
        let inode = self.removable(caller, place)?;
        match (directory, inode.is_directory()) {
            (true, false) => Err(Error::NotDirectory),
            (false, true) => Err(Error::IsDirectory),
            (true, true) if self.first_child(inode.number)?.is_some() => Err(Error::NotEmpty),
            _ => self.detach(place, inode),
        }
    }

    /// Removes an entry and everything below it. A guest chooses how deep that goes, so this does not recurse.
    pub fn remove_all(&self, place: Location) -> Result<()> {
        let mut pending = vec![(place.parent, place.name.to_vec(), self.removable(&Caller::ROOT, place)?.number)];
        while let Some((parent, name, number)) = pending.last() {
            if let Some((name, child)) = self.first_child(*number)? {
                pending.push((*number, name, child));
            } else {
                self.detach(Location { parent: *parent, name }, self.inode(*number)?)?;
                pending.pop();
            }
        }
        Ok(())
    }

    fn first_child(&self, directory: u64) -> Result<Option<(Vec<u8>, u64)>> {
        let mut first = None;
        self.children(directory, 0, |_, name, inode| {
            first = Some((name, inode.number));
            ControlFlow::Break(())
        })?;
        Ok(first)
    }

    pub fn rename(&self, caller: &Caller, from: Location, to: Location) -> Result<()> {
        let mut inode = self.removable(caller, from)?;
        check_name(to.name)?;
        if inode.is_directory() && from.parent != to.parent {
            caller.require_directory(WRITE, &inode)?;
            let mut above = self.inode(to.parent)?.number;
            while above != ROOT {
                if above == inode.number {
                    return Err(Error::Invalid("a directory cannot move into itself"));
                }
                above = self.parent(above)?;
            }
        }
        match self.lookup(caller, to)? {
            Some(former) if former.number == inode.number => return Ok(()),
            Some(_) => self.remove(caller, to, inode.is_directory())?,
            None => drop(self.vacant(caller, to)?),
        }
        self.execute(
            "UPDATE entries SET parent = ?, name = ? WHERE parent = ? AND name = ?",
            params![to.parent, to.name, from.parent, from.name],
        )?;
        self.note(from.parent, &inode, -1)?;
        self.note(to.parent, &inode, 1)?;
        inode.mark_changed();
        self.save(&inode)
    }
}
