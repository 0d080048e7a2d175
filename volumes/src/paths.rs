//! Access to a volume by path, for the API. It ignores file permissions, and syncs each change before returning.

use std::fmt;
use std::fs::File;
use std::ops::ControlFlow;

use crate::inode::{Caller, Change, DEFAULT_OWNER, Inode, Kind, MAX_PATH_BYTES, MODE_BITS, ROOT};
use crate::names::{Location, check_name};
use crate::tree::Tree;
use crate::{Error, Result, Volume};

/// This is the same limit as on Linux.
const MAX_LINKS_FOLLOWED: u32 = 40;
/// The number of entries is limited, because the server builds a listing in memory as one response.
const MAX_LISTED_ENTRIES: usize = 100_000;
const MAX_LISTED_BYTES: usize = 32 << 20;

/// A path from the volume's root, without `.` and `..`.
#[derive(Clone)]
pub struct VolumePath(Vec<String>);

impl VolumePath {
    pub fn parse(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::Invalid("the path is empty; the volume's root is /"));
        }
        if text.len() > MAX_PATH_BYTES {
            return Err(Error::NameTooLong);
        }
        let mut names = Vec::new();
        for name in text.split('/') {
            match name {
                "" | "." => {}
                ".." => drop(names.pop().ok_or(Error::Invalid("the path leads out of the volume"))?),
                _ => check_name(name.as_bytes()).map(|()| names.push(name.to_owned()))?,
            }
        }
        Ok(Self(names))
    }
}

impl fmt::Display for VolumePath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "/{}", self.0.join("/"))
    }
}

pub struct Entry {
    pub path: String,
    pub inode: Inode,
}

#[derive(Clone, Copy, Default)]
pub struct Ownership {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: Option<u32>,
}

impl Ownership {
    pub(crate) fn check(self) -> Result<()> {
        if self.mode.is_some_and(|mode| mode > MODE_BITS) {
            return Err(Error::Invalid("a mode is at most 0o7777, which is 4095"));
        }
        if [self.uid, self.gid].contains(&Some(u32::MAX)) {
            return Err(Error::Invalid("a uid or gid is at most 4294967294"));
        }
        Ok(())
    }

    pub(crate) fn new_inode(self, kind: Kind) -> Inode {
        let mode = self.mode.unwrap_or(if kind == Kind::Directory { 0o755 } else { 0o644 });
        Inode::new(kind, mode, self.uid.unwrap_or(DEFAULT_OWNER), self.gid.unwrap_or(DEFAULT_OWNER))
    }
}

impl Tree<'_> {
    /// Follows every link. With `make`, missing directories are made, but not those that a link names.
    fn walk(&self, names: &[String], make: Option<Ownership>) -> Result<Inode> {
        let (mut at, mut followed) = (self.inode(ROOT)?, 0);
        let mut pending: Vec<_> = names.iter().rev().map(|name| (name.as_bytes().to_vec(), make)).collect();
        while let Some((name, make)) = pending.pop() {
            if at.number == ROOT && name == b".." {
                return Err(Error::Invalid("a symbolic link leads out of the volume"));
            }
            let place = Location { parent: at.number, name: &name };
            let next = match (self.lookup(&Caller::ROOT, place)?, make) {
                (Some(next), _) => next,
                (None, Some(ownership)) => self.create_owned(place, ownership.new_inode(Kind::Directory), ownership)?,
                (None, None) => return Err(Error::NotFound),
            };
            match &next.target {
                None => at = next,
                Some(target) if target.starts_with(b"/") => {
                    return Err(Error::Invalid(
                        "a symbolic link has an absolute target, which only a guest can follow",
                    ));
                }
                Some(_) if followed == MAX_LINKS_FOLLOWED => return Err(Error::Invalid("too many symbolic links")),
                Some(target) => {
                    followed += 1;
                    let names = target.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
                    pending.extend(names.map(|name| (name.to_vec(), None)));
                }
            }
        }
        Ok(at)
    }

    /// Finds the directory in which the path's last name is, or would be.
    pub fn place<'p>(&self, path: &'p VolumePath, make: Option<Ownership>) -> Result<Location<'p>> {
        Ok(match path.0.split_last() {
            Some((name, above)) => Location { parent: self.walk(above, make)?.number, name: name.as_bytes() },
            None => Location { parent: ROOT, name: b"." },
        })
    }

    /// A group that the caller asked for wins over the one that would be inherited from the directory.
    pub fn create_owned(&self, place: Location, inode: Inode, asked: Ownership) -> Result<Inode> {
        let mut inode = self.create(&Caller::ROOT, place, inode)?;
        inode.gid = asked.gid.unwrap_or(inode.gid);
        self.save(&inode)?;
        Ok(inode)
    }

    /// Returns the inode at a path. A link at the path's end is not followed.
    fn at(&self, path: &VolumePath) -> Result<Inode> {
        self.lookup(&Caller::ROOT, self.place(path, None)?)?.ok_or(Error::NotFound)
    }
}

impl Volume {
    pub(crate) fn durably(&self, path: &VolumePath, work: impl FnOnce(&Tree) -> Result<Inode>) -> Result<Entry> {
        let inode = self.with(work)?;
        self.sync_tree()?;
        Ok(Entry { path: path.to_string(), inode })
    }

    pub fn stat(&self, path: &VolumePath) -> Result<Entry> {
        Ok(Entry { path: path.to_string(), inode: self.with(|tree| tree.at(path))? })
    }

    /// Returns the file and its size. An upload that replaces the file meanwhile does not disturb the reader.
    pub fn read(&self, path: &VolumePath) -> Result<(File, u64)> {
        self.with(|tree| {
            let inode = tree.walk(&path.0, None)?;
            inode.require_file()?;
            Ok((tree.open(&inode)?, inode.size))
        })
    }

    /// Lists entries, sorted by path. Links below `path` are listed and not followed.
    pub fn list(&self, path: &VolumePath, depth: u32) -> Result<Vec<Entry>> {
        if depth == 0 {
            return Err(Error::Invalid("the depth is at least 1"));
        }
        let (mut entries, mut bytes) = (Vec::new(), 0);
        self.with(|tree| {
            let top = tree.walk(&path.0, None)?;
            Caller::ROOT.require_directory(0, &top)?;
            let mut pending = vec![(top.number, path.to_string().trim_end_matches('/').to_owned(), depth)];
            while let Some((directory, above, depth)) = pending.pop() {
                let whole = tree.children(directory, 0, |_, name, inode| {
                    let path = format!("{above}/{}", String::from_utf8_lossy(&name));
                    bytes += path.len() + inode.target.as_ref().map_or(0, Vec::len);
                    if entries.len() == MAX_LISTED_ENTRIES || bytes > MAX_LISTED_BYTES {
                        return ControlFlow::Break(());
                    }
                    if inode.is_directory() && depth > 1 {
                        pending.push((inode.number, path.clone(), depth - 1));
                    }
                    entries.push(Entry { path, inode });
                    ControlFlow::Continue(())
                })?;
                if !whole {
                    return Err(Error::Invalid(
                        "a listing is limited to 100,000 entries and 32 MiB of paths; list less",
                    ));
                }
            }
            Ok(())
        })?;
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// Makes a directory. With `force`, it works as `mkdir -p` does.
    pub fn make_directory(&self, path: &VolumePath, ownership: Ownership, force: bool) -> Result<Entry> {
        ownership.check()?;
        self.durably(path, |tree| {
            if force {
                return Some(tree.walk(&path.0, Some(ownership))?).filter(Inode::is_directory).ok_or(Error::Exists);
            }
            tree.create_owned(tree.place(path, None)?, ownership.new_inode(Kind::Directory), ownership)
        })
    }

    pub fn set_ownership(&self, path: &VolumePath, ownership: Ownership) -> Result<Entry> {
        ownership.check()?;
        let Ownership { uid, gid, mode } = ownership;
        self.durably(path, |tree| {
            let mut inode = tree.at(path)?;
            tree.change(&Caller::ROOT, &mut inode, &Change { uid, gid, mode, ..Change::default() })?;
            Ok(inode)
        })
    }

    /// Removes a path and everything below it.
    pub fn remove(&self, path: &VolumePath) -> Result<()> {
        if path.0.is_empty() {
            return Err(Error::Invalid("the root cannot be removed; delete the volume instead"));
        }
        self.with(|tree| tree.remove_all(tree.place(path, None)?))?;
        self.sync_tree()
    }
}
