//! The daemon's FUSE mount. It always serves memory images, and serves disks on hosts without ublk.
//!
//! A holder process keeps the connection's descriptor open, so a dead daemon only stalls the guests. The next daemon
//! takes the descriptor from it, and has the kernel send the unanswered requests again.

mod reads;
mod views;
mod workers;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::PidfdGetfdFlags;
use serde::{Deserialize, Serialize};

pub use views::Views;
pub use workers::Workers;

use crate::error::{Context, Result};
use crate::helper::{Job, detach};
use crate::isolation::cgroup::Cgroup;

/// The name of the holder's cgroup. It cannot clash with a VM's, because no VM id has a dash.
const HOLDER: &str = "fuse-holder";

/// Returns the connection that an earlier daemon left, if its holder process is alive.
pub fn adopt(node: &Cgroup) -> Result<Option<OwnedFd>> {
    let Some((_, holder)) = node.child(HOLDER).process() else { return Ok(None) };
    let connection = rustix::process::pidfd_getfd(holder, 0, PidfdGetfdFlags::empty());
    connection.map(Some).context(|| "take the FUSE connection from its holder")
}

pub fn mount(node: &Cgroup, at: &Path) -> Result<OwnedFd> {
    let action = || format!("mount FUSE on {}", at.display());
    fs::create_dir_all(at).context(action)?;
    let device = File::options().read(true).write(true).open("/dev/fuse").context(action)?;
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd());
    let options = CString::new(options).context(action)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
    rustix::mount::mount("aenv", at, "fuse.aenv", flags, options.as_c_str()).context(action)?;

    let holder = node.child(HOLDER);
    holder.create()?;
    HoldConnection { cgroup: holder.path().to_owned() }.run_with(device.as_fd())?;
    Ok(device.into())
}

/// Ends the connection, which fails whatever still waits on it.
pub fn disconnect(node: &Cgroup) -> Result<()> {
    node.child(HOLDER).remove()
}

/// Detaches whatever is mounted on `path`, without asking its file system anything.
pub fn unmount(path: &Path) -> Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(error) => Err(error).context(|| format!("unmount {}", path.display())),
    }
}

/// Leaves a process in `cgroup` that holds its standard input open, and does nothing else.
#[derive(Serialize, Deserialize)]
pub struct HoldConnection {
    cgroup: PathBuf,
}

impl Job for HoldConnection {
    const NAME: &str = "HoldConnection";

    fn work(self) -> Result<()> {
        if !detach(&self.cgroup, 0)? {
            return Ok(());
        }
        rustix::stdio::dup2_stderr(io::stdout()).context(|| "let go of the daemon's pipe")?;
        rustix::process::chdir("/").context(|| "leave the working directory")?;
        loop {
            std::thread::park();
        }
    }
}

/// Makes the first `statx` on a new FUSE mount. From Linux 6.6 to 6.8 that one fails, and would fail a restore.
#[derive(Serialize, Deserialize)]
pub struct FirstStatx {
    pub path: PathBuf,
}

impl Job for FirstStatx {
    const NAME: &str = "FirstStatx";

    fn work(self) -> Result<()> {
        let _ = rustix::fs::statx(rustix::fs::CWD, self.path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BTIME);
        Ok(())
    }
}
