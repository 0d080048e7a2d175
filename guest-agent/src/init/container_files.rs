//! Makes the root disk look as the same image does in a container.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::error::{Context, OsError};

/// Adds the files that a container runtime provides. It is safe to repeat, and then writes nothing.
pub fn add(hostname: &str) -> Result<(), OsError> {
    // mke2fs creates this folder. It stays if it holds anything.
    let _ = fs::remove_dir("/lost+found");
    let lacks = |path| Path::new(path).symlink_metadata().is_err();
    if lacks("/etc/mtab") {
        symlink("/proc/mounts", "/etc/mtab").context("link /etc/mtab")?;
    }
    // Installers and test suites check for this file, for example before they let root run them.
    if lacks("/.dockerenv") {
        File::create("/.dockerenv").context("create /.dockerenv")?;
    }
    // The image's own file holds the name of the host that built it.
    if !fs::read("/etc/hostname").is_ok_and(|name| name.trim_ascii() == hostname.as_bytes()) {
        fs::write("/etc/hostname", format!("{hostname}\n")).context("write /etc/hostname")?;
    }
    Ok(())
}
