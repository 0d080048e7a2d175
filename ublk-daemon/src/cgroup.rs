//! A cgroup per VMM, under one for the node and outside any service's. It is also how a VMM is found and killed, so
//! no process id is ever stored.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, unless_absent};

/// A killed VMM with gigabytes mapped takes a moment to go; one that takes this long is stuck in the kernel.
const EXIT_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn of_node(name: &str) -> Result<Self> {
        Ok(Self(aenv_host::cgroup_root()?.join(name)))
    }

    #[cfg(test)]
    pub fn for_test(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> Result<()> {
        fs::create_dir_all(&self.0).context(|| format!("create the cgroup {}", self.0.display()))
    }

    /// The process in it, if it is still there, with a descriptor that becomes readable when it exits.
    pub fn process(&self) -> Option<(Pid, OwnedFd)> {
        let members = fs::read_to_string(self.0.join("cgroup.procs")).ok()?;
        let pid = Pid::from_raw(members.lines().next()?.parse().ok()?)?;
        Some((pid, rustix::process::pidfd_open(pid, PidfdFlags::NONBLOCK).ok()?))
    }

    pub fn kill(&self) -> Result<()> {
        let written = fs::OpenOptions::new().write(true).open(self.0.join("cgroup.kill"));
        unless_absent(written.and_then(|mut file| io::Write::write_all(&mut file, b"1")))
            .context(|| format!("kill the cgroup {}", self.0.display()))
    }

    /// Kills what is in it, waits until that has gone, and removes it.
    pub fn remove(&self) -> Result<()> {
        self.kill()?;
        let started = Instant::now();
        loop {
            match unless_absent(fs::remove_dir(&self.0)) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::BUSY) && started.elapsed() < EXIT_LIMIT => {
                    std::thread::sleep(Duration::from_millis(1) + started.elapsed() / 8);
                }
                outcome => return outcome.context(|| format!("remove the cgroup {}", self.0.display())),
            }
        }
    }
}
