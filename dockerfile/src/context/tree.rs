//! The files of a context. A client has them in a folder, and a node in the tar that it was sent.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Cursor, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use aenv_oci::{Fetched, Member, MemberKind};

use super::{Error, Result, reading};

/// This is enough for 300,000 files.
const MAX_HEADER_BYTES: u64 = 512 << 20;
const MAX_NAME_BYTES: usize = 4096;
const MAX_DEPTH: usize = 128;
const MAX_NODES: usize = 1_000_000;

#[derive(Clone)]
pub struct Node {
    pub kind: Kind,
    pub mode: u32,
    /// The time since 1970.
    pub modified: Duration,
}

#[derive(Clone)]
pub enum Kind {
    Folder,
    Link(PathBuf),
    File(Content),
}

#[derive(Clone)]
pub enum Content {
    /// A file, with the size that it had when it was listed.
    Local(PathBuf, u64),
    Fetched(Fetched),
    Text(String),
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Local(_, size) => *size,
            Self::Fetched(fetched) => fetched.size(),
            Self::Text(text) => text.len() as u64,
        }
    }

    pub fn open(&self) -> Result<Box<dyn Read + '_>> {
        Ok(match self {
            Self::Local(path, _) => Box::new(File::open(path).map_err(reading(path))?),
            Self::Fetched(fetched) => Box::new(fetched.raw()),
            Self::Text(text) => Box::new(Cursor::new(text)),
        })
    }
}

/// Paths are relative to the root, which has the empty path. They lead through no link.
pub enum Tree {
    Folder(PathBuf),
    Archive(BTreeMap<PathBuf, Node>),
}

fn implied_folder() -> Node {
    Node { kind: Kind::Folder, mode: 0o755, modified: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
}

fn inside(name: &Path) -> Result<PathBuf> {
    let parts = name.components().filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
    if name.as_os_str().len() > MAX_NAME_BYTES || parts.clone().count() > MAX_DEPTH {
        return Err(Error::Archive("a path has more than 4,096 bytes or 128 parts".to_owned()));
    }
    if parts.clone().any(|part| part == Component::ParentDir) {
        return Err(Error::Outside(name.to_owned()));
    }
    Ok(parts.collect())
}

impl Tree {
    /// Reads the list of an uncompressed tar. Nothing is unpacked.
    pub fn of_archive(tar: Option<&Fetched>) -> Result<Self> {
        let members = tar.map_or(Ok(Vec::new()), |tar| tar.members(MAX_HEADER_BYTES));
        let mut nodes = BTreeMap::from([(PathBuf::new(), implied_folder())]);
        for Member { name, kind, mode, modified } in members.map_err(|error| Error::Archive(error.to_string()))? {
            let path = inside(&name)?;
            let kind = match kind {
                MemberKind::Folder => Kind::Folder,
                _ if path.as_os_str().is_empty() => return Err(Error::Archive("its root is no folder".to_owned())),
                MemberKind::File(content) => Kind::File(Content::Fetched(content)),
                MemberKind::Symlink(target) => Kind::Link(target),
                MemberKind::HardLink(target) => {
                    nodes.get(&inside(&target)?).ok_or(Error::NotFound(target))?.kind.clone()
                }
            };
            for parent in path.ancestors().skip(1) {
                if nodes.contains_key(parent) {
                    break;
                }
                nodes.insert(parent.to_owned(), implied_folder());
            }
            nodes.insert(path, Node { kind, mode, modified });
            if nodes.len() > MAX_NODES {
                return Err(Error::Archive("it has more than a million files and folders".to_owned()));
            }
        }
        Ok(Self::Archive(nodes))
    }

    /// Sockets, pipes and devices count as missing.
    pub fn node(&self, path: &Path) -> Result<Option<Node>> {
        let path = match self {
            Self::Folder(root) => root.join(path),
            Self::Archive(nodes) => return Ok(nodes.get(path).cloned()),
        };
        let found = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found.map_err(reading(&path))?,
        };
        let kind = match found.file_type() {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_symlink() => Kind::Link(fs::read_link(&path).map_err(reading(&path))?),
            kind if kind.is_file() => Kind::File(Content::Local(path, found.len())),
            _ => return Ok(None),
        };
        let modified = Duration::new(found.mtime().try_into().unwrap_or(0), found.mtime_nsec() as u32);
        Ok(Some(Node { kind, mode: found.mode() & 0o7777, modified }))
    }

    /// Returns the names in ascending order.
    pub fn names_in(&self, folder: &Path) -> Result<Vec<OsString>> {
        match self {
            Self::Folder(root) => {
                let folder = root.join(folder);
                let names: io::Result<Vec<_>> =
                    fs::read_dir(&folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
                let mut names = names.map_err(reading(&folder))?;
                names.sort();
                Ok(names)
            }
            Self::Archive(nodes) => {
                let below = nodes.range(folder.to_owned()..).map(|(path, _)| path);
                let below = below.take_while(|path| path.starts_with(folder));
                let children = below.filter(|path| path.parent() == Some(folder));
                Ok(children.filter_map(|path| path.file_name().map(OsString::from)).collect())
            }
        }
    }
}
