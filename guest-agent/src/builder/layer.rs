//! Applies one OCI layer to a folder that holds the layers below it, with the result that `umoci unpack` has.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{Timespec, Timestamps};

use crate::archive::place::{self, Location};
use crate::archive::{Entry, Kind, Reader, inside, invalid};
use crate::error::{Context, OsError};
use crate::paths::{self, is_absent, is_folder};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// Links resolve as if `root` were `/`, so an image's links mean what they will mean in a sandbox.
pub fn apply(root: &Path, archive: impl BufRead) -> Result<(), OsError> {
    let mut layer = Layer { root, added: HashSet::new(), folder_times: BTreeMap::new(), parent: None };
    let mut archive = Reader::new(archive);
    while let Some(mut entry) = archive.next_entry().context("read the layer")? {
        layer.apply_entry(&mut entry, &mut archive).context(format_args!("unpack {}", entry.name.display()))?;
    }
    for (path, times) in &layer.folder_times {
        place::set_times(path, times).context(format_args!("set the times of {}", path.display()))?;
    }
    Ok(())
}

struct Layer<'a> {
    root: &'a Path,
    /// The paths that this layer has written, with all ancestors. Whiteouts hide lower layers only, wherever they are
    /// listed.
    added: HashSet<OsString>,
    /// The folders' times, which are set last because each change inside a folder moves its time. An unlisted folder
    /// keeps its own.
    folder_times: BTreeMap<PathBuf, Timestamps>,
    /// The parent of the last entry, which is usually that of the next one too.
    parent: Option<Rc<Parent>>,
}

struct Parent {
    listed: OsString,
    path: PathBuf,
    folder: File,
    has_default_acl: bool,
}

impl Layer<'_> {
    fn apply_entry(&mut self, entry: &mut Entry, archive: &mut Reader<impl BufRead>) -> io::Result<()> {
        let listed = inside(&entry.name)?;
        let (Some(folder), Some(name)) = (listed.parent(), listed.file_name()) else {
            if entry.kind != Kind::Folder {
                return Err(invalid("the root must be a folder"));
            }
            self.folder_times.insert(self.root.to_owned(), entry.times.clone());
            // A tar of a fresh temporary folder gives the root the mode 0700, but Docker still lets every user enter
            // it.
            entry.mode |= 0o755;
            return Location::new(self.root).update_folder(entry);
        };
        if name.as_bytes().starts_with(WHITEOUT) {
            return self.apply_whiteout(&paths::resolve(self.root, folder)?, name.as_bytes());
        }

        let parent = self.enter(folder)?;
        let path = parent.path.join(name);
        self.added.insert(path.clone().into());
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = self.link_target(target)?.into();
            if *target == path {
                return Ok(());
            }
        }
        let location =
            Location { path: &path, at: (parent.folder.as_fd(), name), inherits_acl: parent.has_default_acl };
        match location.create(entry, archive) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) if entry.kind == Kind::Folder && is_folder(&path) => location.update_folder(entry)?,
            // This always makes a new inode, as a lower layer's file may have other names that must keep the old
            // content.
            Err(_) => self.remove(&path).and_then(|()| location.create(entry, archive))?,
            Ok(()) => {}
        }
        if entry.kind == Kind::Folder {
            self.folder_times.insert(path, entry.times.clone());
        }
        Ok(())
    }

    /// Resolves a hard link's target. The last component is not followed, since the target may be a symbolic link.
    fn link_target(&self, target: &OsStr) -> io::Result<PathBuf> {
        let listed = inside(target)?;
        let folder = paths::resolve(self.root, listed.parent().unwrap_or(&listed))?;
        let path = folder.join(listed.file_name().unwrap_or_default());
        match path.symlink_metadata() {
            Err(error) if is_absent(&error) => Err(invalid(format!("its target {} is missing", target.display()))),
            found => found.map(|_| path),
        }
    }

    fn enter(&mut self, listed: &Path) -> io::Result<Rc<Parent>> {
        if let Some(parent) = self.parent.as_ref().filter(|parent| parent.listed == listed.as_os_str()) {
            return Ok(parent.clone());
        }
        // A folder with recorded times is a real folder, so its path contains no symbolic link.
        let mut path = self.root.join(listed);
        if !self.folder_times.contains_key(&path) {
            path = paths::resolve(self.root, listed)?;
            self.make_folder(&path)?;
        }
        // This drops the trailing slash that joining an empty path leaves.
        let path: PathBuf = path.components().collect();
        for ancestor in path.ancestors() {
            if !self.added.insert(ancestor.into()) {
                break;
            }
        }
        let folder = File::open(&path)?;
        let has_default_acl = rustix::fs::fgetxattr(&folder, c"system.posix_acl_default", &mut [0_u8; 0]).is_ok();
        let parent = Rc::new(Parent { listed: listed.into(), path, folder, has_default_acl });
        Ok(self.parent.insert(parent).clone())
    }

    fn make_folder(&mut self, path: &Path) -> io::Result<()> {
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => {
                self.keep_times(path, &found);
                return Ok(());
            }
            Ok(_) => self.remove(path)?,
            Err(error) if !is_absent(&error) => return Err(error),
            Err(error) => self.make_folder(path.parent().ok_or(error)?)?,
        }
        fs::create_dir(path)
    }

    fn keep_times(&mut self, folder: &Path, found: &Metadata) {
        self.folder_times.entry(folder.to_owned()).or_insert(Timestamps {
            last_access: Timespec { tv_sec: found.atime(), tv_nsec: found.atime_nsec() },
            last_modification: Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() },
        });
    }

    fn apply_whiteout(&mut self, folder: &Path, name: &[u8]) -> io::Result<()> {
        match &name[WHITEOUT.len()..] {
            b"" | b"." | b".." => Err(invalid("the whiteout names no file")),
            _ if !is_folder(folder) => Ok(()),
            _ if name == OPAQUE => self.hide_lower_children(folder),
            hidden => {
                self.keep_times(folder, &folder.metadata()?);
                self.hide_lower(&folder.join(OsStr::from_bytes(hidden)))
            }
        }
    }

    fn hide_lower(&mut self, path: &Path) -> io::Result<()> {
        match self.added.contains(path.as_os_str()) {
            true if is_folder(path) => self.hide_lower_children(path),
            true => Ok(()),
            false => self.remove(path),
        }
    }

    fn hide_lower_children(&mut self, folder: &Path) -> io::Result<()> {
        self.keep_times(folder, &folder.metadata()?);
        // The children are listed first, so that a deep tree does not hold a descriptor for each level.
        let children = fs::read_dir(folder)?.map(|child| Ok(child?.path())).collect::<io::Result<Vec<_>>>()?;
        children.iter().try_for_each(|child| self.hide_lower(child))
    }

    fn remove(&mut self, path: &Path) -> io::Result<()> {
        self.parent = None;
        let later = self.folder_times.range(path.to_owned()..).map(|(folder, _)| folder);
        let gone: Vec<PathBuf> = later.take_while(|folder| folder.starts_with(path)).cloned().collect();
        for folder in gone {
            self.folder_times.remove(&folder);
        }
        place::remove(path)
    }
}
