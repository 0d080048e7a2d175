//! The owners and modes of the top folders of a template's disks.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rustix::fs::StatVfsMountFlags;

use crate::accounts::Accounts;
use crate::error::{Context, OsError};

/// A container's `/` is root's and open to all, whatever the image's layers or an earlier step made of it.
pub fn reset_root() -> Result<(), OsError> {
    let reset = || -> io::Result<()> {
        let root = fs::metadata("/")?;
        if (root.uid(), root.gid(), root.mode() & 0o7777) != (0, 0, 0o755) {
            chown("/", Some(0), Some(0))?;
            fs::set_permissions("/", Permissions::from_mode(0o755))?;
        }
        Ok(())
    };
    reset().context("open / to all users")
}

/// Gives each writable drive to the default user, so that it can write there. A drive whose image names an owner other
/// than root keeps that owner.
pub fn give_drives_to(user: &str, mounts: &[Option<String>]) -> Result<(), OsError> {
    // The warm-up reports a user who does not exist.
    let Ok(user) = Accounts::read()?.user(user) else { return Ok(()) };
    for path in mounts.iter().flatten() {
        let give = || -> io::Result<()> {
            let is_writable = !rustix::fs::statvfs(path)?.f_flag.contains(StatVfsMountFlags::RDONLY);
            if is_writable && fs::metadata(path)?.uid() == 0 {
                chown(path, Some(user.uid), Some(user.gid))?;
            }
            Ok(())
        };
        give().context(format_args!("give the drive on {path} to {}", user.name))?;
    }
    Ok(())
}
