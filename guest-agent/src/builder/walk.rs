//! Reads what the sources of a `COPY --from` name, as the entries of a tar would describe it.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, Timespec, Timestamps};

use super::pattern::Pattern;
use crate::archive::place::MAX_XATTR_BYTES;
use crate::archive::{Content, Entry, Kind, invalid};
use crate::error::{Context, OsError};
use crate::paths::{self, is_absent};

/// This pattern matches the name under which [`read`] gives each match.
pub const EACH_MATCH: &str = "*";
/// Formatting a disk and running a step leave these empty folders, which are no part of an image.
const LEFTOVERS: [&str; 2] = ["/lost+found", "/.aenv"];

/// An entry's content, if it is a file.
pub struct Opened(Option<File>);

impl Content for Opened {
    fn write_content(&mut self, file: &mut File) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), |source| io::copy(source, file).map(drop))
    }
}

/// Gives `emit` each match under its last name, and then all that it holds. It stops once `emit` returns false.
pub fn read(sources: &[String], mut emit: impl FnMut(Entry, Opened) -> bool) -> Result<(), OsError> {
    for source in sources {
        for matched in matches(source).context(format_args!("find {source} in the source of the copy"))? {
            let path =
                paths::resolve(Path::new("/"), &matched).context(format_args!("follow {}", matched.display()))?;
            let mut pending = vec![(PathBuf::from(matched.file_name().unwrap_or("root".as_ref())), path)];
            let mut linked = HashMap::new();
            while let Some((name, path)) = pending.pop() {
                let action = format!("read {}", path.display());
                let Some((entry, content)) = describe(&name, &path, &mut linked).context(&action)? else { continue };
                if entry.kind == Kind::Folder {
                    let children = names_in(&path).context(&action)?;
                    if children.is_empty() && LEFTOVERS.iter().any(|leftover| path == Path::new(leftover)) {
                        continue;
                    }
                    pending.extend(children.iter().rev().map(|child| (name.join(child), path.join(child))));
                }
                if !emit(entry, content) {
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

fn matches(source: &str) -> io::Result<Vec<PathBuf>> {
    let is_pattern = |text: &str| text.contains(['*', '?', '[']);
    let mut found = vec![PathBuf::from("/")];
    for part in source.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if !is_pattern(part) {
            found.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        // In Docker's patterns, two stars mean the same as one.
        let (pattern, mut below) = (Pattern::new(if part == "**" { "*" } else { part })?, Vec::new());
        for folder in found {
            let names =
                names_in(&folder).or_else(|error| if is_absent(&error) { Ok(Vec::new()) } else { Err(error) })?;
            let matching = names.iter().filter(|name| pattern.matched_depth(Path::new(name)).is_some());
            below.extend(matching.map(|name| folder.join(name)));
        }
        found = below;
    }
    found.retain(|path| path.exists());
    if found.is_empty() && !is_pattern(source) { Err(invalid("there is no such file or folder")) } else { Ok(found) }
}

fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    let mut names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// `linked` has the first name of each inode that has several. Returns `None` for a socket.
fn describe(name: &Path, path: &Path, linked: &mut HashMap<u64, OsString>) -> io::Result<Option<(Entry, Opened)>> {
    let (found, name) = (path.symlink_metadata()?, name.as_os_str().to_owned());
    let kind = match (FileType::from_raw_mode(found.mode()), linked.get(&found.ino())) {
        (FileType::Socket, _) => return Ok(None),
        (FileType::Directory, _) => Kind::Folder,
        (_, Some(first)) => Kind::HardLink(first.clone()),
        (FileType::Symlink, None) => Kind::Symlink(fs::read_link(path)?.into()),
        (FileType::RegularFile, None) => Kind::File,
        (other, None) => Kind::Node(other, found.rdev()),
    };
    if kind == Kind::File && found.nlink() > 1 {
        linked.insert(found.ino(), name.clone());
    }
    let content = Opened((kind == Kind::File).then(|| File::open(path)).transpose()?);
    let (uid, gid, mode) = (found.uid(), found.gid(), found.mode() & 0o7777);
    Ok(Some((Entry { name, kind, uid, gid, mode, times: times_of(&found), xattrs: xattrs_of(path)? }, content)))
}

fn times_of(found: &Metadata) -> Timestamps {
    let modified = Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() };
    Timestamps { last_access: modified, last_modification: modified }
}

fn xattrs_of(path: &Path) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    // Most files have none, and asking for the size first spares those a buffer.
    let mut names = Vec::with_capacity(rustix::fs::llistxattr(path, &mut [0_u8; 0])?);
    if names.capacity() > 0 {
        rustix::fs::llistxattr(path, spare_capacity(&mut names))?;
    }
    let with_value = |name: &[u8]| {
        let (name, mut value) = (OsStr::from_bytes(name), Vec::with_capacity(MAX_XATTR_BYTES));
        rustix::fs::lgetxattr(path, name, spare_capacity(&mut value))?;
        Ok((name.to_owned(), value))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}
