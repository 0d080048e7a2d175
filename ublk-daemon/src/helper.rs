//! Work that runs in a fresh copy of this program.
//!
//! Starting a VMM needs a fork, which is safe only in a process with one thread. And a thread that waits for I/O on
//! one of the daemon's own devices cannot be killed: it would keep a dead daemon's descriptors open, and with that
//! keep the next daemon from serving the very request that it waits for.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{AtFlags, StatxFlags};
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::jail::{self, Launch};
use crate::memory::{self, Mapped};

/// A job travels as one argument, of at most 128 KiB.
const FORGET_BATCH: usize = 256;

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Starts a VMM that is nobody's child.
    Launch(Launch),
    /// Brings a view into the jail of the VMM in `cgroup`.
    BindMemory { cgroup: Cgroup, view: PathBuf },
    /// Leaves a process in `cgroup` that holds its standard input open, and does nothing else.
    Hold { cgroup: PathBuf },
    /// Makes the first `statx` on a new FUSE mount. From Linux 6.6 to 6.8 that one fails, and would fail a restore.
    FirstStatx { path: PathBuf },
    /// Brings the ranges on its standard input of a view into the page cache, as far as that needs no fetch.
    ReadIn { path: PathBuf },
    /// Writes the pages on its standard input into the VMM in `cgroup`, where that has mapped a view.
    Patch { cgroup: Cgroup, uid: u32, inode: u64, size: u64 },
    /// Drops these files from the page cache.
    Forget { paths: Vec<PathBuf> },
    /// Passes a block device's dirty pages to its server, and reports a failed write. It asks for no sync.
    WriteOut { path: PathBuf },
}

impl Job {
    pub fn run(&self, stdin: Stdio) -> Result<()> {
        finish(self.start(stdin)?)
    }

    /// Runs it on what `produce` writes.
    pub fn feed(&self, produce: impl FnOnce(&mut dyn io::Write) -> Result<()>) -> Result<()> {
        let (output, mut input) = io::pipe().context(|| "make a pipe")?;
        // Only to spare both sides some waking.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, 1 << 20);
        let helper = self.start(output.into())?;
        let produced = produce(&mut input);
        drop(input);
        finish(helper).and(produced)
    }

    fn start(&self, stdin: Stdio) -> Result<Child> {
        let job = serde_json::to_string(self).context(|| "describe a helper's job")?;
        Command::new("/proc/self/exe")
            .arg0("uvm-ublk-daemon")
            .args(["helper", &job])
            .env_clear()
            .stdin(stdin)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .context(|| "start a helper process")
    }
}

/// Drops these views or devices from the page cache. Failing that, the kernel does when it needs the room.
pub fn forget_all(paths: &[PathBuf]) {
    for batch in paths.chunks(FORGET_BATCH) {
        if let Err(error) = (Job::Forget { paths: batch.to_vec() }).run(Stdio::null()) {
            tracing::debug!("{error}");
        }
    }
}

fn finish(helper: Child) -> Result<()> {
    let output = helper.wait_with_output().context(|| "wait for a helper process")?;
    if output.status.success() {
        return Ok(());
    }
    Err(Error::Helper(format!("{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status)))
}

pub fn main(job: &str) -> Result<()> {
    // Whatever the daemon's own parent left open must reach neither a VMM nor the holder.
    // SAFETY: this process has opened nothing yet, so no descriptor above the standard three has an owner in it.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) } != 0 {
        return Err(io::Error::last_os_error()).context(|| "close inherited descriptors");
    }
    match serde_json::from_str(job).context(|| "read the helper's job")? {
        Job::Launch(launch) => launch.run(),
        Job::BindMemory { cgroup, view } => jail::bind_memory(&cgroup, &view).context(|| "bind a guest's memory"),
        Job::Hold { cgroup } => hold(&cgroup),
        Job::FirstStatx { path } => {
            let _ = rustix::fs::statx(rustix::fs::CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BTIME);
            Ok(())
        }
        Job::ReadIn { path } => read_in(&path).context(|| format!("read {}", path.display())),
        Job::Patch { cgroup, uid, inode, size } => {
            memory::receive_patch(&Mapped::find(&cgroup, inode, size)?, uid, io::stdin().lock())
                .context(|| "patch a guest's memory")
        }
        Job::Forget { paths } => {
            paths.iter().map(|path| forget(path)).fold(Ok(()), io::Result::and).context(|| "drop cached pages")
        }
        Job::WriteOut { path } => write_out(&path).context(|| format!("flush {}", path.display())),
    }
}

/// Forks into `cgroup` and a session of its own, and tells whether this is the child. Being born there avoids the
/// RCU grace period that moving a process between cgroups costs. Call it only from [`main`], which has one thread.
pub fn detach(cgroup: &Path, namespaces: libc::c_int) -> Result<bool> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let folder = File::open(cgroup).context(|| format!("open {}", cgroup.display()))?;
    // `struct clone_args`: the flags, exit_signal at index 4 and the cgroup at index 10.
    let mut arguments = [0u64; 11];
    arguments[0] = CLONE_INTO_CGROUP | namespaces as u64;
    arguments[4] = libc::SIGCHLD as u64;
    arguments[10] = folder.as_raw_fd() as u64;
    // SAFETY: without CLONE_VM and a stack this is a fork, and no other thread exists that could hold a lock.
    match unsafe { libc::syscall(libc::SYS_clone3, arguments.as_mut_ptr(), size_of_val(&arguments)) } {
        -1 => Err(io::Error::last_os_error()).context(|| format!("start a process in {}", cgroup.display())),
        0 => rustix::process::setsid().map(|_| true).context(|| "start a session"),
        _ => Ok(false),
    }
}

fn hold(cgroup: &Path) -> Result<()> {
    if !detach(cgroup, 0)? {
        return Ok(());
    }
    rustix::stdio::dup2_stderr(io::stdout()).context(|| "let go of the daemon's pipe")?;
    rustix::process::chdir("/").context(|| "leave the working directory")?;
    loop {
        std::thread::park();
    }
}

fn read_in(path: &Path) -> io::Result<()> {
    const STEP: usize = 1 << 20;
    let ranges: Vec<Range<u64>> = serde_json::from_reader(io::stdin().lock())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // The kernel's read-ahead would run into what is remote, and fail the whole request.
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
    let mut buffer = vec![0; STEP];
    for range in ranges {
        for offset in range.clone().step_by(STEP) {
            match file.read_exact_at(&mut buffer[..STEP.min((range.end - offset) as usize)], offset) {
                // A chunk was evicted since the ranges were listed.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

fn forget(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
}

fn write_out(path: &Path) -> io::Result<()> {
    let device = File::open(path)?;
    let all = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    match unsafe { libc::sync_file_range(device.as_raw_fd(), 0, 0, all) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
