//! The tmpfs that holds all jails.
//!
//! Firecracker saves a guest's changed pages there, and nothing tells beforehand how many those are. The tmpfs is
//! therefore kept as large as the host's memory allows, so that a save which does not fit fails and kills nothing.

use std::path::Path;

use rustix::mount::MountFlags;

use crate::error::{Context, Result};

/// With huge pages, `SEEK_DATA` would find pages of zeros in a file of saved pages.
const NO_HUGE_PAGES: &str = "huge=never";
/// The host keeps this much of its available memory, or half if that is less.
const MARGIN: u64 = 128 << 20;
/// This is enough for a burst of jails, each with its copy of Firecracker.
const SPACE_FOR_JAILS: u64 = 1 << 30;

pub fn mount(path: &Path) -> Result<()> {
    let action = || format!("mount a tmpfs on {}", path.display());
    let options = std::ffi::CString::new(format!("mode=0700,{NO_HUGE_PAGES}")).context(action)?;
    rustix::mount::mount("aenv", path, "tmpfs", MountFlags::NOSUID, options.as_c_str()).context(action)
}

/// Returns how many more bytes the host's memory lets the tmpfs take.
pub fn spare_bytes() -> u64 {
    let available = aenv_host::memory_mib().1 << 20;
    available - MARGIN.min(available / 2)
}

/// Lets the tmpfs take [`spare_bytes`] more, and returns that number. The mount may be that of an earlier release, so this
/// also turns its huge pages off.
pub fn resize(path: &Path) -> Result<u64> {
    let (spare, (used, _)) = (spare_bytes(), usage(path)?);
    let options = format!("size={},{NO_HUGE_PAGES}", used + spare);
    rustix::mount::mount_remount(path, MountFlags::NOSUID, options).context(|| format!("resize {}", path.display()))?;
    Ok(spare)
}

/// Grows a tmpfs that was last sized while the host was short of memory.
pub fn make_space_for_jail(path: &Path) -> Result<()> {
    if usage(path)?.1 < SPACE_FOR_JAILS { resize(path).map(drop) } else { Ok(()) }
}

/// Returns the used and the free bytes.
fn usage(path: &Path) -> Result<(u64, u64)> {
    let space = rustix::fs::statvfs(path).context(|| format!("look at {}", path.display()))?;
    Ok(((space.f_blocks - space.f_bfree) * space.f_frsize, space.f_bfree * space.f_frsize))
}
