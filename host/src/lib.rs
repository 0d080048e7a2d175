//! What a host can really run. The daemon chooses by these probes, and `aenv doctor` prints them.

mod kvm;

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use kvm::kvm;

/// Where the quick start puts `firecracker` and `jailer`.
pub const FIRECRACKER_DIR: &str = "/var/lib/aenv/firecracker";
pub const UBLK_CONTROL: &str = "/dev/ublk-control";
/// The cgroup controllers that limit a VMM.
pub const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// A requirement that the host does not meet.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{found} ({remedy})")]
pub struct Lack {
    pub found: String,
    pub remedy: &'static str,
}

fn lack(found: impl Into<String>, remedy: &'static str) -> Lack {
    Lack { found: found.into(), remedy }
}

/// A VMM that answered `--version`.
#[derive(Debug, Clone)]
pub struct Program {
    pub path: PathBuf,
    pub version: Version,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first word of `text` that starts like `7.2`, `v1.16.1` or `6.8.0-41-generic`.
    fn find(text: &str) -> Option<Self> {
        text.split_whitespace().find_map(|word| {
            let mut numbers = word.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).map(str::parse);
            let mut next = || numbers.next()?.ok();
            Some(Self(next()?, next()?, next().unwrap_or(0)))
        })
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

fn program(path: PathBuf, oldest: Version, remedy: &'static str) -> Result<Program, Lack> {
    let output = Command::new(&path)
        .arg("--version")
        .output()
        .map_err(|error| lack(format!("cannot run {}: {error}", path.display()), remedy))?;
    match Version::find(&String::from_utf8_lossy(&output.stdout)) {
        Some(version) if version >= oldest => Ok(Program { path, version }),
        Some(version) => Err(lack(format!("{} is {version}, older than {oldest}", path.display()), remedy)),
        None => Err(lack(format!("{} does not tell its version", path.display()), remedy)),
    }
}

/// Firecracker in `dir`, if its jailer is beside it.
pub fn firecracker(dir: &Path) -> Result<Program, Lack> {
    let remedy =
        "run `aenv prepare --only firecracker`, or set AENV_FIRECRACKER_DIR to a folder with firecracker and jailer";
    let firecracker = program(dir.join("firecracker"), Version(1, 16, 0), remedy)?;
    program(dir.join("jailer"), firecracker.version, remedy)?;
    Ok(firecracker)
}

/// The distribution's QEMU. Its jail holds `/usr` and nothing else of the host, so `PATH` is not searched.
pub fn qemu() -> Result<Program, Lack> {
    program("/usr/bin/qemu-system-x86_64".into(), Version(7, 2, 0), "install the package qemu-system-x86")
}

/// The running kernel's version.
pub fn kernel() -> Result<Version, Lack> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    Version::find(&release)
        .filter(|version| *version >= Version(5, 15, 0))
        .ok_or_else(|| lack(format!("the kernel is {release}"), "boot Linux 5.15 or later"))
}

/// Being refused still proves that a device is there, and the daemon, as root, is not refused.
fn device(path: &str, remedy: &'static str) -> Result<(), Lack> {
    match OpenOptions::new().read(true).write(true).open(path) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !rustix::process::geteuid().is_root() => {
            Ok(())
        }
        Err(error) => Err(lack(format!("cannot open {path}: {error}"), remedy)),
    }
}

pub fn fuse() -> Result<(), Lack> {
    device("/dev/fuse", "run `modprobe fuse`; in a container, pass --privileged")
}

pub fn tun() -> Result<(), Lack> {
    device("/dev/net/tun", "run `modprobe tun`; in a container, pass --privileged")
}

pub fn ublk() -> Result<(), Lack> {
    let remedy = "run `modprobe ublk_drv ublks_max=4096` on Linux 6.8 or later";
    let version = kernel()?;
    if version < Version(6, 8, 0) {
        return Err(lack(format!("the kernel is {version}"), remedy));
    }
    device(UBLK_CONTROL, remedy)?;
    if fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|value| value.trim() == "2") {
        return Err(lack("io_uring is switched off", "run `sysctl kernel.io_uring_disabled=1`"));
    }
    Ok(())
}

/// Where the unified cgroup hierarchy is mounted, on its own or beside the old ones.
pub fn cgroup_root() -> Result<PathBuf, Lack> {
    const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .into_iter()
        .find(|path| rustix::fs::statfs(*path).is_ok_and(|found| found.f_type == CGROUP2_MAGIC))
        .map(PathBuf::from)
        .ok_or_else(|| lack("no cgroup v2 hierarchy is mounted", "run `mount -t cgroup2 none /sys/fs/cgroup`"))
}

/// Whether the kernel sends FUSE requests again that a killed daemon had read.
pub fn recovery() -> Result<(), Lack> {
    let version = kernel()?;
    if version >= Version(6, 9, 0) {
        return Ok(());
    }
    let found = format!("on Linux {version} guests outlive a restart of uvm-ublk-daemon, but may hang if it is killed");
    Err(lack(found, "boot Linux 6.9 or later"))
}

/// Whether a node's cgroup gets all of [`CONTROLLERS`].
pub fn controllers() -> Result<(), Lack> {
    let enabled = fs::read_to_string(cgroup_root()?.join("cgroup.subtree_control")).unwrap_or_default();
    let mut missing = CONTROLLERS.to_vec();
    missing.retain(|name| !enabled.split_whitespace().any(|one| one == *name));
    if missing.is_empty() {
        return Ok(());
    }
    Err(lack(
        format!("no cgroup limits a VMM's {}", missing.join(", ")),
        "boot with cgroup v2 alone, and write `+cpu +memory +pids` to /sys/fs/cgroup/cgroup.subtree_control",
    ))
}

/// The number after `name` at the start of a line, in one of the kernel's reports.
pub fn figure(report: &str, name: &str) -> Option<u64> {
    let mut lines = report.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(name)).then(|| words.next()?.parse().ok()))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_in_what_programs_print() {
        let qemu = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7+deb12u18)";
        assert_eq!(Version::find(qemu), Some(Version(7, 2, 22)));
        assert_eq!(Version::find("Firecracker v1.16.1\n"), Some(Version(1, 16, 1)));
        assert_eq!(Version::find("6.8.0-41-generic"), Some(Version(6, 8, 0)));
        assert_eq!(Version::find("7.3-rc1"), Some(Version(7, 3, 0)));
        assert_eq!(Version::find("usage: qemu 64"), None);
    }

    #[test]
    fn a_missing_program_is_named_with_its_remedy() {
        let lack = firecracker(Path::new("/nonexistent")).unwrap_err();
        assert!(lack.found.contains("/nonexistent/firecracker"), "{lack}");
        assert!(lack.remedy.contains("AENV_FIRECRACKER_DIR"), "{lack}");
    }
}
