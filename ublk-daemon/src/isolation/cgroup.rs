//! Each VMM has a cgroup, below one for the node and outside that of any service. The cgroup is also how a VMM is found
//! and killed, so no process id is ever stored.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_proto::daemon::Load;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, unless_absent};

/// A killed VMM with gigabytes mapped takes a moment to go; one that takes this long is stuck in the kernel.
const EXIT_LIMIT: Duration = Duration::from_secs(60);
const PERIOD_MICROS: u32 = 100_000;
/// The allowance for a VMM's program, its emulator's code cache and the dirty pages of its disks.
const OVERHEAD_MIB: u64 = 640;
/// This covers 32 vCPUs and QEMU's pool of 64 I/O threads.
pub const MAX_THREADS: u64 = 256;

/// The guest's memory counts twice, as a capture may copy all of it to the jail's tmpfs.
fn memory_limit_mib(guest_mib: u32) -> u64 {
    2 * u64::from(guest_mib) + OVERHEAD_MIB
}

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

    /// Enables for the children the controllers that the host offers. The daemon changes no cgroup above the node's
    /// own.
    pub fn delegate(&self) -> Result<()> {
        let action = || format!("enable the controllers of {}", self.0.display());
        let offered = fs::read_to_string(self.0.join("cgroup.controllers")).context(action)?;
        for name in offered.split_whitespace().filter(|name| aenv_host::CONTROLLERS.contains(name)) {
            fs::write(self.0.join("cgroup.subtree_control"), format!("+{name}")).context(action)?;
        }
        Ok(())
    }

    /// Sets each limit whose controller is available. The VM's size already limits a guest; these limit a VMM that its
    /// guest has compromised.
    pub fn limit(&self, cpu_count: u32, memory_mib: u32) -> Result<()> {
        for (name, value) in [
            // One more CPU is allowed for the emulated devices.
            ("cpu.max", format!("{} {PERIOD_MICROS}", (cpu_count + 1) * PERIOD_MICROS)),
            ("cpu.weight", (100 * cpu_count).to_string()),
            ("memory.max", format!("{}M", memory_limit_mib(memory_mib))),
            ("pids.max", MAX_THREADS.to_string()),
        ] {
            self.set(name, &value).context(|| format!("set {name} of {}", self.0.display()))?;
        }
        Ok(())
    }

    /// Returns what the limit leaves for the page cache once the guest has used all its memory, if there is a limit.
    pub fn page_cache_mib(&self, guest_mib: u32) -> Option<u64> {
        self.0.join("memory.max").exists().then(|| memory_limit_mib(guest_mib) - u64::from(guest_mib))
    }

    pub fn has_met_oom_killer(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        aenv_host::parse_stat(&events, "oom_kill").is_some_and(|count| count != 0)
    }

    /// Measures the process in this cgroup, if it is still there. This needs no controller.
    pub fn load(&self) -> Option<Load> {
        let read = |path: PathBuf| fs::read_to_string(path).ok();
        let members = read(self.0.join("cgroup.procs"))?;
        let status = read(format!("/proc/{}/status", members.lines().next()?).into())?;
        // The first total is that of the line `some`.
        let pressure = read(self.0.join("cpu.pressure")).unwrap_or_default();
        let starved = pressure.split_whitespace().find_map(|word| word.strip_prefix("total=")?.parse().ok());
        Some(Load {
            starved_micros: starved.unwrap_or(0),
            cpu_micros: aenv_host::parse_stat(&read(self.0.join("cpu.stat"))?, "usage_usec")?,
            private_bytes: (aenv_host::parse_stat(&status, "RssAnon:")? + aenv_host::parse_stat(&status, "RssShmem:")?)
                << 10,
            peak_bytes: aenv_host::parse_stat(&status, "VmHWM:")? << 10,
        })
    }

    /// Writes a control file, and does nothing if there is no such file.
    fn set(&self, name: &str, value: &str) -> io::Result<()> {
        let file = fs::OpenOptions::new().write(true).open(self.0.join(name));
        unless_absent(file.and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes())))
    }

    /// Returns the process in this cgroup, if there is one, with a descriptor that becomes readable when it exits.
    pub fn process(&self) -> Option<(Pid, OwnedFd)> {
        let members = fs::read_to_string(self.0.join("cgroup.procs")).ok()?;
        let pid = Pid::from_raw(members.lines().next()?.parse().ok()?)?;
        Some((pid, rustix::process::pidfd_open(pid, PidfdFlags::NONBLOCK).ok()?))
    }

    pub fn kill(&self) -> Result<()> {
        self.set("cgroup.kill", "1").context(|| format!("kill the cgroup {}", self.0.display()))
    }

    /// Kills the cgroup's processes, waits until they have exited, and removes the cgroup.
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
