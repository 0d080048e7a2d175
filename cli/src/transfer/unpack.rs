//! Unpacks a tar that a guest made, and that may therefore be malicious.
//!
//! This module writes nothing outside the destination folder. It rejects names with `..` or a leading slash, and
//! follows no symbolic link in a path. It creates every entry as a new file, so no entry replaces or writes through an
//! earlier one.

use std::cell::Cell;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tar::{Archive, Entry, EntryType};

/// The limit on an entry's headers. The parser holds long names and extended headers in memory, at whatever size they
/// claim.
const MAX_HEADERS: u64 = 1 << 20;

/// A reader that fails once it has returned more than `allowed` bytes.
struct LimitedReader<'a, R> {
    inner: R,
    allowed: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.allowed.get().checked_sub(count as u64);
        self.allowed.set(left.ok_or_else(|| io::Error::other("the archive has over 1 MiB of headers or padding"))?);
        Ok(count)
    }
}

/// `root` is an empty folder that nothing else writes to.
pub fn unpack(reader: impl Read, root: &Path) -> io::Result<()> {
    let (root, allowed) = (root.canonicalize()?, Cell::new(MAX_HEADERS));
    let mut archive = Archive::new(LimitedReader { inner: reader, allowed: &allowed });
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        allowed.set(u64::MAX);
        create(&mut entry, &root, &name).map_err(|error| io::Error::other(format!("{name:?}: {error}")))?;
        allowed.set(MAX_HEADERS);
    }
    // The parser stops at the first of the empty blocks that end an archive, and also where its input does.
    match io::copy(&mut archive.into_inner(), &mut io::sink())? {
        0 => Err(io::Error::other("the archive is cut short")),
        _ => Ok(()),
    }
}

fn safe_path(root: &Path, name: &Path) -> io::Result<PathBuf> {
    let mut path = root.to_owned();
    for component in name.components() {
        match component {
            Component::CurDir => {}
            Component::Normal(part) => path.push(part),
            _ => return Err(io::Error::other("it leads out of the folder")),
        }
    }
    match path.parent() {
        Some(parent) if parent.canonicalize()? != parent => Err(io::Error::other("it leads through a link")),
        _ => Ok(path),
    }
}

fn create(entry: &mut Entry<impl Read>, root: &Path, name: &Path) -> io::Result<()> {
    let (path, mode) = (safe_path(root, name)?, entry.header().mode()? & 0o777);
    let link = entry.link_name()?.unwrap_or_default().into_owned();
    match entry.header().entry_type() {
        EntryType::Directory if path == root => Ok(()),
        EntryType::Directory => DirBuilder::new().mode(mode | 0o700).create(path),
        EntryType::Symlink => symlink(link, path),
        // If the target is a symbolic link, this links to the link itself and does not follow it.
        EntryType::Link => fs::hard_link(safe_path(root, &link)?, path),
        EntryType::Regular => {
            let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
            if io::copy(entry, &mut file)? != entry.size() {
                return Err(io::Error::other("it is cut short"));
            }
            let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
            modified.map_or(Ok(()), |time| file.set_modified(time))
        }
        EntryType::Fifo | EntryType::Char | EntryType::Block => Ok(()),
        other => Err(io::Error::other(format!("entries of the kind {other:?} are not supported"))),
    }
}
