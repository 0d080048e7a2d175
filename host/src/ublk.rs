//! Checks whether the kernel has ublk, and whether it survives a device being added.

use std::fs;

use crate::{UnmetRequirement, Version, device, kernel, kernel_release, unmet};

pub const UBLK_CONTROL: &str = "/dev/ublk-control";

pub fn ublk() -> Result<(), UnmetRequirement> {
    let version = kernel()?;
    if version < Version(6, 8, 0) {
        return Err(unmet(format!("the kernel is {version}"), "boot Linux 6.8 or later"));
    }
    let remedy = "run `modprobe ublk_drv ublks_max=4096`; on Ubuntu, first install linux-modules-extra-$(uname -r)";
    device(UBLK_CONTROL, remedy)?;
    if fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|value| value.trim() == "2") {
        return Err(unmet("io_uring is switched off", "run `sysctl kernel.io_uring_disabled=1`"));
    }
    Ok(())
}

/// Goes by the kernel's release, because a trial would crash such a kernel too.
pub fn ublk_is_safe() -> Result<(), UnmetRequirement> {
    let release = kernel_release();
    if !may_crash(&release) {
        return Ok(());
    }
    Err(unmet(
        format!("Linux {release} may crash when a ublk device is added"),
        "boot another kernel, or set `disks` to `ublk` if this one has the fix from Linux 6.18.6",
    ))
}

/// These kernels allocate a device's queues by a map of CPUs that does not exist yet. Ubuntu took that change into
/// its 6.17 kernels, whose releases all look like `6.17.0-1017-aws`, and do not show whether they have the fix.
fn may_crash(release: &str) -> bool {
    let is_ubuntus = |rest: &str| rest.split_once('-').is_some_and(|(number, _)| number.parse::<u32>().is_ok());
    matches!(Version::find(release), Some(Version(6, 18, 4 | 5)))
        || release.strip_prefix("6.17.0-").is_some_and(is_ubuntus)
}

#[test]
fn only_the_kernels_with_the_faulty_change_are_refused() {
    for release in ["6.18.4", "6.18.4-arch1-1", "6.18.5+deb14-amd64", "6.17.0-1015-azure", "6.17.0-1017-aws"] {
        assert!(may_crash(release), "{release}");
    }
    for release in
        ["6.18.3", "6.18.6", "6.18.45", "6.8.0-1052-azure", "6.17.0", "6.17.13+deb13-amd64", "7.0.0-1006-aws"]
    {
        assert!(!may_crash(release), "{release}");
    }
}
