//! Puts one entry on disk, in as few system calls as it can: each is slow under emulation.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, lchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timestamps, XattrFlags};
use rustix::io::Errno;

use super::{Content, Entry, Kind};
use crate::paths::{is_absent, is_folder};

/// These attributes are skipped, because they describe the host that packed the archive.
const FOREIGN_XATTRS: [&str; 2] = ["security.selinux", "system.nfs4_acl"];
/// The kernel allows this much for a list of attributes, and for the value of one.
pub const MAX_XATTR_BYTES: usize = 64 << 10;

/// Where an entry goes.
pub struct Location<'a> {
    pub path: &'a Path,
    /// The same place, as a name in an open folder.
    pub at: (BorrowedFd<'a>, &'a OsStr),
    /// Whether new files in this folder inherit an ACL from it.
    pub inherits_acl: bool,
}

impl<'a> Location<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, at: (CWD, path.as_os_str()), inherits_acl: false }
    }

    /// Creates the entry. If the name is taken, it fails with `AlreadyExists` before it reads any content. It does not
    /// resolve a hard link's target. The caller sets a folder's times once it has filled the folder.
    pub fn create(&self, entry: &Entry, content: &mut impl Content) -> io::Result<()> {
        let ((folder, name), mode) = (self.at, Mode::from_raw_mode(entry.mode & 0o777));
        match &entry.kind {
            Kind::File => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(rustix::fs::openat(folder, name, flags, mode)?);
                content.write_content(&mut file)?;
                return self.describe_file(&file, entry);
            }
            Kind::Folder => {
                rustix::fs::mkdirat(folder, name, mode)?;
                return self.describe(entry, self.inherits_acl);
            }
            // A hard link shares an inode whose attributes are already set.
            Kind::HardLink(target) => return Ok(rustix::fs::linkat(CWD, target, folder, name, AtFlags::empty())?),
            Kind::Symlink(target) => rustix::fs::symlinkat(target, folder, name)?,
            Kind::Node(kind, device) => rustix::fs::mknodat(folder, name, *kind, mode, *device)?,
        }
        self.describe(entry, self.inherits_acl)?;
        Ok(rustix::fs::utimensat(folder, name, &entry.times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Gives a folder that exists the entry's attributes in place of its own.
    pub fn update_folder(&self, entry: &Entry) -> io::Result<()> {
        self.describe(entry, true)
    }

    /// The owner comes first, because changing it clears set-id bits and file capabilities.
    fn describe_file(&self, file: &File, entry: &Entry) -> io::Result<()> {
        let made = file.metadata()?;
        if (made.uid(), made.gid()) != (entry.uid, entry.gid) {
            fchown(file, Some(entry.uid), Some(entry.gid))?;
        }
        if made.mode() & 0o7777 != entry.mode {
            file.set_permissions(Permissions::from_mode(entry.mode))?;
        }
        self.set_xattrs(entry, self.inherits_acl)?;
        Ok(rustix::fs::futimens(file, &entry.times)?)
    }

    fn describe(&self, entry: &Entry, may_have_xattrs: bool) -> io::Result<()> {
        let made = rustix::fs::statat(self.at.0, self.at.1, AtFlags::SYMLINK_NOFOLLOW)?;
        if (made.st_uid, made.st_gid) != (entry.uid, entry.gid) {
            lchown(self.path, Some(entry.uid), Some(entry.gid))?;
        }
        if made.st_mode & 0o7777 != entry.mode && !matches!(entry.kind, Kind::Symlink(_)) {
            fs::set_permissions(self.path, Permissions::from_mode(entry.mode))?;
        }
        self.set_xattrs(entry, may_have_xattrs)
    }

    fn set_xattrs(&self, entry: &Entry, clear_first: bool) -> io::Result<()> {
        let is_own = |name: &OsStr| !name.is_empty() && !FOREIGN_XATTRS.iter().any(|foreign| name == *foreign);
        if clear_first {
            let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
            rustix::fs::llistxattr(self.path, rustix::buffer::spare_capacity(&mut names))?;
            for name in names.split(|byte| *byte == 0).map(OsStr::from_bytes).filter(|name| is_own(name)) {
                rustix::fs::lremovexattr(self.path, name)?;
            }
        }
        for (name, value) in entry.xattrs.iter().filter(|(name, _)| is_own(name)) {
            match rustix::fs::lsetxattr(self.path, name, value, XattrFlags::empty()) {
                // Archives made on other systems carry namespaces that Linux lacks, and `user.` ones on links.
                Err(Errno::NOTSUP) => {}
                Err(Errno::PERM) if !matches!(entry.kind, Kind::File | Kind::Folder) => {}
                Err(Errno::NOSPC) if value.len() > 2048 => {
                    let name = name.display();
                    return Err(super::invalid(format!(
                        "its attribute {name} exceeds the 4 KiB that ext4 has for all"
                    )));
                }
                set => set?,
            }
        }
        Ok(())
    }
}

pub fn remove(path: &Path) -> io::Result<()> {
    match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if is_absent(&error) => Ok(()),
        removed => removed,
    }
}

pub fn set_times(path: &Path, times: &Timestamps) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, times, AtFlags::SYMLINK_NOFOLLOW)?)
}
