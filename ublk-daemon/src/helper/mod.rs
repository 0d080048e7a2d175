//! Work that runs in a process of its own, which the [fork server](fork_server) makes.
//!
//! Starting a VMM needs a fork, which is safe only in a process with one thread. And a thread that waits for I/O on
//! one of the daemon's own devices cannot be killed: it would keep a dead daemon's descriptors open, and with that
//! keep the next daemon from serving the very request that it waits for.

pub mod fork_server;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Result};

/// A helper reports this on its standard error if its job has succeeded, and otherwise the reason.
const SUCCESS: &str = "\0";

/// A piece of work for a helper process. Each job is defined beside its caller, and must be listed in `jobs.rs`.
pub trait Job: Serialize + DeserializeOwned {
    /// The name by which the helper finds the job's type.
    const NAME: &str;

    /// Does the work. Only the helper process calls this, while it has one thread.
    fn work(self) -> Result<()>;

    /// Runs the job in a helper process, and waits for it.
    fn run(&self) -> Result<()> {
        finish(start(self, None)?)
    }

    /// Does the same, with this as the helper's standard input.
    fn run_with(&self, stdin: BorrowedFd) -> Result<()> {
        finish(start(self, Some(stdin))?)
    }

    /// Runs the job in a helper process, whose standard input is what `produce` writes.
    fn feed(&self, produce: impl FnOnce(&mut dyn io::Write) -> Result<()>) -> Result<()> {
        let (output, mut input) = io::pipe().context(|| "make a pipe")?;
        // A larger pipe only saves wake-ups, so a failure does not matter.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, 1 << 20);
        let report = start(self, Some(output.as_fd()))?;
        drop(output);
        let produced = produce(&mut input);
        drop(input);
        finish(report).and(produced)
    }
}

/// Returns the helper's standard error.
fn start<J: Job>(job: &J, stdin: Option<BorrowedFd>) -> Result<PipeReader> {
    let job = serde_json::to_vec(&HashMap::from([(J::NAME, job)])).context(|| "describe a helper's job")?;
    let (report, stderr) = io::pipe().context(|| "make a pipe")?;
    fork_server::submit(&job, stderr.as_fd(), stdin).context(|| "start a helper process")?;
    Ok(report)
}

/// The report ends when the helper has let go of all that it had open.
fn finish(mut report: PipeReader) -> Result<()> {
    let mut bytes = Vec::new();
    report.read_to_end(&mut bytes).context(|| "wait for a helper process")?;
    match &*String::from_utf8_lossy(&bytes) {
        SUCCESS => Ok(()),
        "" => Err(Error::Helper("it was killed".to_owned())),
        reason => Err(Error::Helper(reason.replace(SUCCESS, "").trim().to_owned())),
    }
}

/// Forks into `cgroup` and a session of its own, and tells whether this is the child. Being born there avoids the
/// RCU grace period that moving a process between cgroups costs. Call it only from [`Job::work`], where the process has one thread.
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
