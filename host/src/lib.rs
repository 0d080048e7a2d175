//! Probes what a host can run. The daemon chooses its VMM and disk front end by these probes, and `aenv doctor` prints
//! them.

mod kvm;
mod ublk;

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use kvm::{kvm, kvm_features, kvm_start_speed};
pub use ublk::{UBLK_CONTROL, ublk, ublk_is_safe};

/// Where the quick start puts `firecracker` and `jailer`.
pub const FIRECRACKER_DIR: &str = "/var/lib/aenv/firecracker";
/// The cgroup controllers that limit a VMM.
pub const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// A requirement that the host does not meet.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{found} ({remedy})")]
pub struct UnmetRequirement {
    pub found: String,
    pub remedy: &'static str,
}

fn unmet(found: impl Into<String>, remedy: &'static str) -> UnmetRequirement {
    UnmetRequirement { found: found.into(), remedy }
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
    /// Parses the first word of `text` that starts like `7.2`, `v1.16.1` or `6.8.0-41-generic`.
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

fn program(path: PathBuf, oldest: Version, remedy: &'static str) -> Result<Program, UnmetRequirement> {
    let output = Command::new(&path)
        .arg("--version")
        .output()
        .map_err(|error| unmet(format!("cannot run {}: {error}", path.display()), remedy))?;
    match Version::find(&String::from_utf8_lossy(&output.stdout)) {
        Some(version) if version >= oldest => Ok(Program { path, version }),
        Some(version) => Err(unmet(format!("{} is {version}, older than {oldest}", path.display()), remedy)),
        None => Err(unmet(format!("{} does not tell its version", path.display()), remedy)),
    }
}

/// Finds Firecracker in `dir`, and checks that its jailer is there too.
pub fn firecracker(dir: &Path) -> Result<Program, UnmetRequirement> {
    let remedy =
        "run `aenv prepare --only firecracker`, or set AENV_FIRECRACKER_DIR to a folder with firecracker and jailer";
    let firecracker = program(dir.join("firecracker"), Version(1, 16, 0), remedy)?;
    program(dir.join("jailer"), firecracker.version, remedy)?;
    Ok(firecracker)
}

/// Finds the distribution's QEMU. This does not search `PATH`, because QEMU's jail holds only the host's `/usr`.
pub fn qemu() -> Result<Program, UnmetRequirement> {
    program("/usr/bin/qemu-system-x86_64".into(), Version(7, 2, 0), "install the package qemu-system-x86")
}

fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Returns the running kernel's version, and fails if it is too old.
pub fn kernel() -> Result<Version, UnmetRequirement> {
    let release = kernel_release();
    Version::find(&release)
        .filter(|version| *version >= Version(5, 15, 0))
        .ok_or_else(|| unmet(format!("the kernel is {release}"), "boot Linux 5.15 or later"))
}

/// Checks that a device can be opened. A permission error passes for an ordinary user, because it proves that the
/// device exists and the daemon runs as root.
fn device(path: &str, remedy: &'static str) -> Result<(), UnmetRequirement> {
    match OpenOptions::new().read(true).write(true).open(path) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !rustix::process::geteuid().is_root() => {
            Ok(())
        }
        Err(error) => Err(unmet(format!("cannot open {path}: {error}"), remedy)),
    }
}

pub fn fuse() -> Result<(), UnmetRequirement> {
    device("/dev/fuse", "run `modprobe fuse`; in a container, pass --privileged")
}

pub fn tun() -> Result<(), UnmetRequirement> {
    device("/dev/net/tun", "run `modprobe tun`; in a container, pass --privileged")
}

/// Returns the mount point of the cgroup v2 hierarchy, which may be mounted alone or beside those of cgroup v1.
pub fn cgroup_root() -> Result<PathBuf, UnmetRequirement> {
    const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .into_iter()
        .find(|path| rustix::fs::statfs(*path).is_ok_and(|found| found.f_type == CGROUP2_MAGIC))
        .map(PathBuf::from)
        .ok_or_else(|| unmet("no cgroup v2 hierarchy is mounted", "run `mount -t cgroup2 none /sys/fs/cgroup`"))
}

/// Checks that the kernel can resend the FUSE requests that a killed daemon had already read.
pub fn recovery() -> Result<(), UnmetRequirement> {
    let version = kernel()?;
    if version >= Version(6, 9, 0) {
        return Ok(());
    }
    let found = format!("on Linux {version} guests outlive a restart of uvm-ublk-daemon, but may hang if it is killed");
    Err(unmet(found, "boot Linux 6.9 or later"))
}

/// Checks that a node's cgroup gets all of [`CONTROLLERS`].
pub fn controllers() -> Result<(), UnmetRequirement> {
    let enabled = fs::read_to_string(cgroup_root()?.join("cgroup.subtree_control")).unwrap_or_default();
    let mut missing = CONTROLLERS.to_vec();
    missing.retain(|name| !enabled.split_whitespace().any(|one| one == *name));
    if missing.is_empty() {
        return Ok(());
    }
    Err(unmet(
        format!("no cgroup limits a VMM's {}", missing.join(", ")),
        "boot with cgroup v2 alone, and write `+cpu +memory +pids` to /sys/fs/cgroup/cgroup.subtree_control",
    ))
}

/// Checks that a tmpfs can be mounted without huge pages. With them, Firecracker's diff snapshot would seem to hold pages
/// of zeros around each page that has changed.
pub fn small_tmpfs_pages() -> Result<(), UnmetRequirement> {
    let policy = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled").unwrap_or_default();
    if !policy.contains("[force]") {
        return Ok(());
    }
    Err(unmet(
        "the host forces huge pages on every tmpfs, which would corrupt snapshots",
        "write `never` to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
    ))
}

/// Returns the host's total and available memory in MiB.
pub fn memory_mib() -> (u64, u64) {
    // Both figures are at the start. The file states no size, so reading all of it would take eight calls.
    let mut start = [0; 128];
    let length = fs::File::open("/proc/meminfo").and_then(|mut file| file.read(&mut start)).unwrap_or(0);
    let report = String::from_utf8_lossy(&start[..length]);
    let mib = |name| parse_stat(&report, name).unwrap_or(u64::MAX) >> 10;
    (mib("MemTotal:"), mib("MemAvailable:"))
}

/// Returns how many CPUs this process may use.
pub fn cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Returns the number that follows `name` at the start of a line, in a kernel file such as `/proc/meminfo`.
pub fn parse_stat(report: &str, name: &str) -> Option<u64> {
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
        let unmet = firecracker(Path::new("/nonexistent")).unwrap_err();
        assert!(unmet.found.contains("/nonexistent/firecracker"), "{unmet}");
        assert!(unmet.remedy.contains("AENV_FIRECRACKER_DIR"), "{unmet}");
    }
}
