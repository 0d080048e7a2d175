//! Applies one OCI layer to a folder that holds the layers below it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use crate::error::{Context, OsError};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const XATTR_RECORD: &[u8] = b"SCHILY.xattr.";
const COPY_BUFFER_BYTES: usize = 1 << 20;

/// Links are followed as the kernel resolves them, so an untrusted archive needs a caller that has changed root.
pub fn apply(root: &Path, archive: impl Read) -> Result<(), OsError> {
    let mut layer =
        Layer { root, added: HashSet::new(), folder_times: BTreeMap::new(), buffer: vec![0; COPY_BUFFER_BYTES] };
    for entry in Archive::new(archive).entries().context("read the layer")? {
        let mut entry = entry.context("read the layer as an uncompressed tar archive")?;
        let path = layer.locate(&entry.path_bytes());
        layer.apply_entry(&path, &mut entry).context(format_args!("unpack {}", path.display()))?;
    }
    for (path, time) in &layer.folder_times {
        if is_folder(path) {
            set_time(path, *time).context(format_args!("set the time of {}", path.display()))?;
        }
    }
    Ok(())
}

struct Layer<'a> {
    root: &'a Path,
    /// What this layer has put down, with all ancestors. Whiteouts hide lower layers only, wherever they are listed.
    added: HashSet<PathBuf>,
    /// Set last, because each change inside a folder moves its time.
    folder_times: BTreeMap<PathBuf, Timespec>,
    buffer: Vec<u8>,
}

impl Layer<'_> {
    fn locate(&self, name: &[u8]) -> PathBuf {
        let mut inside = PathBuf::new();
        for component in Path::new(OsStr::from_bytes(name)).components() {
            match component {
                Component::Normal(part) => inside.push(part),
                Component::ParentDir => _ = inside.pop(),
                _ => {}
            }
        }
        self.root.components().chain(inside.components()).collect()
    }

    fn apply_entry(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        // Old archives mark a folder with a trailing slash only.
        let names_folder = kind.is_dir() || (kind.is_file() && entry.path_bytes().ends_with(b"/"));
        if path == self.root {
            if !names_folder {
                return Err(invalid("the root must be a folder"));
            }
        } else if let (Some(folder), Some(name)) = (path.parent(), path.file_name())
            && name.as_bytes().starts_with(WHITEOUT)
        {
            return self.apply_whiteout(folder, name.as_bytes());
        }

        self.record(path);
        let attributes = Attributes::read(entry)?;
        if names_folder {
            if !is_folder(path) {
                replace(path, || fs::create_dir(path))?;
            }
            self.folder_times.insert(path.to_owned(), attributes.modified);
            return attributes.set(path, kind);
        }
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => self.write_file(path, entry)?,
            EntryType::Symlink => {
                let target = link_target(entry)?;
                replace(path, || symlink(&target, path))?;
            }
            EntryType::Link => {
                let target = self.locate(link_target(entry)?.as_bytes());
                // The inode has its attributes already.
                return if target == path { Ok(()) } else { replace(path, || fs::hard_link(&target, path)) };
            }
            EntryType::Fifo => make_node(path, FileType::Fifo, 0)?,
            EntryType::Char => make_node(path, FileType::CharacterDevice, device_number(entry)?)?,
            EntryType::Block => make_node(path, FileType::BlockDevice, device_number(entry)?)?,
            other => return Err(invalid(format!("entries of type {other:?} are not supported"))),
        }
        attributes.set(path, kind)?;
        set_time(path, attributes.modified)
    }

    fn record(&mut self, path: &Path) {
        for ancestor in path.ancestors() {
            if !self.added.insert(ancestor.to_owned()) {
                break;
            }
        }
    }

    fn apply_whiteout(&mut self, folder: &Path, name: &[u8]) -> io::Result<()> {
        if name == OPAQUE {
            if !is_folder(folder) {
                replace(folder, || fs::create_dir(folder))?;
            }
            self.record(folder);
            return self.hide_lower(folder);
        }
        match &name[WHITEOUT.len()..] {
            b"" | b"." | b".." => Err(invalid("the whiteout names no file")),
            hidden => self.hide_lower(&folder.join(OsStr::from_bytes(hidden))),
        }
    }

    fn hide_lower(&self, path: &Path) -> io::Result<()> {
        if !self.added.contains(path) {
            return remove(path);
        }
        if is_folder(path) {
            for child in fs::read_dir(path)? {
                self.hide_lower(&child?.path())?;
            }
        }
        Ok(())
    }

    fn write_file(&mut self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        // Always a new inode: a lower layer's file may have other names, which keep the old content.
        let mut file = replace(path, || OpenOptions::new().write(true).create_new(true).open(path))?;
        let mut remaining = entry.size();
        while remaining > 0 {
            let length = usize::try_from(remaining).unwrap_or(usize::MAX).min(self.buffer.len());
            entry.read_exact(&mut self.buffer[..length])?;
            file.write_all(&self.buffer[..length])?;
            remaining -= length as u64;
        }
        Ok(())
    }
}

struct Attributes {
    uid: u32,
    gid: u32,
    mode: u32,
    modified: Timespec,
    xattrs: Vec<(OsString, Vec<u8>)>,
}

impl Attributes {
    fn read(entry: &mut Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header();
        let old = header.as_old();
        let id = |field: &[u8], id: io::Result<u64>| u32::try_from(or_blank(field, id)?).map_err(invalid);
        let mut attributes = Self {
            uid: id(&old.uid, header.uid())?,
            gid: id(&old.gid, header.gid())?,
            mode: or_blank(&old.mode, header.mode())? & 0o7777,
            modified: Timespec { tv_sec: or_blank(&old.mtime, header.mtime())?.cast_signed(), tv_nsec: 0 },
            xattrs: Vec::new(),
        };
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            let key = record.key_bytes();
            if let Some(name) = key.strip_prefix(XATTR_RECORD) {
                attributes.xattrs.push((OsStr::from_bytes(name).to_owned(), record.value_bytes().to_owned()));
            } else if key == b"mtime" {
                attributes.modified = record.value().ok().and_then(parse_time).ok_or_else(|| invalid("bad mtime"))?;
            } else if key.starts_with(b"GNU.sparse.") {
                return Err(invalid("sparse files in pax form are not supported; pack the layer without --sparse"));
            }
        }
        Ok(attributes)
    }

    /// The owner comes first, because changing it clears set-id bits and file capabilities.
    fn set(&self, path: &Path, kind: EntryType) -> io::Result<()> {
        lchown(path, Some(self.uid), Some(self.gid))?;
        if !kind.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(self.mode))?;
        }
        for (name, value) in &self.xattrs {
            match rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()) {
                // Archives made on other systems carry namespaces that Linux lacks, and `user.` ones on links.
                Err(Errno::NOTSUP) => {}
                Err(Errno::PERM) if name.as_bytes().starts_with(b"user.") && !kind.is_file() && !kind.is_dir() => {}
                set => set?,
            }
        }
        Ok(())
    }
}

/// Some writers leave a numeric field empty to mean zero.
fn or_blank<T: Default>(field: &[u8], parsed: io::Result<T>) -> io::Result<T> {
    if field.iter().all(|byte| matches!(byte, 0 | b' ')) { Ok(T::default()) } else { parsed }
}

fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanos.into() })
}

fn link_target(entry: &Entry<impl Read>) -> io::Result<OsString> {
    let target = entry.link_name_bytes().ok_or_else(|| invalid("the link has no target"))?;
    Ok(OsStr::from_bytes(&target).to_owned())
}

fn device_number(entry: &Entry<impl Read>) -> io::Result<u64> {
    let header = entry.header();
    Ok(rustix::fs::makedev(header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0)))
}

fn make_node(path: &Path, kind: FileType, device: u64) -> io::Result<()> {
    replace(path, || Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?))
}

/// Tries `create` first, since nearly every entry is new and in a folder that exists.
fn replace<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => remove(path)?,
        Err(error) if is_absent(&error) => make_parents(path)?,
        created => return created,
    }
    create()
}

fn make_parents(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) if !parent.is_dir() => replace(parent, || fs::create_dir(parent)),
        _ => Ok(()),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if is_absent(&error) => Ok(()),
        removed => removed,
    }
}

fn set_time(path: &Path, time: Timespec) -> io::Result<()> {
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn invalid(reason: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}
