//! Configures systemd through files in `/run`, so that the image's own files stay unchanged.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::init::BUSYBOX;

/// Appears once the default target is reached.
pub const BOOTED: &str = "/run/aenv-booted";

const MASKED_UNITS: &[&str] = &[
    // Large files in /tmp would fill the memory, and the image's would be hidden.
    "tmp.mount",
    // Nobody is at the console.
    "getty.target",
    "console-getty.service",
    "systemd-firstboot.service",
    // A SIGINT to PID 1 would start it, and so end the sandbox.
    "ctrl-alt-del.target",
    // The link, the name server and the clock are set from outside.
    "systemd-networkd.service",
    "systemd-networkd.socket",
    "systemd-networkd-wait-online.service",
    "systemd-resolved.service",
    "NetworkManager.service",
    "NetworkManager-wait-online.service",
    "networking.service",
    "systemd-timesyncd.service",
    "systemd-time-wait-sync.service",
    "chrony.service",
    "chronyd.service",
    // The devices are all there, and the root disk is mounted as it should be.
    "systemd-udevd.service",
    "systemd-udevd-control.socket",
    "systemd-udevd-kernel.socket",
    "systemd-udev-trigger.service",
    "systemd-udev-settle.service",
    "systemd-hwdb-update.service",
    "systemd-remount-fs.service",
    "e2scrub_reap.service",
    // A restore moves the clock, so these would fall due in all sandboxes at once, and take the package manager's lock.
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "unattended-upgrades.service",
    "dnf-makecache.timer",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "fstrim.timer",
    "logrotate.timer",
    "man-db.timer",
    "mlocate-updatedb.timer",
    "plocate-updatedb.timer",
    "motd-news.timer",
    "systemd-tmpfiles-clean.timer",
];

/// These generators make units for the disks and consoles of the host that built the image.
const MASKED_GENERATORS: [&str; 5] = ["cryptsetup", "fstab", "getty", "gpt-auto", "ssh"];

pub fn write() -> io::Result<()> {
    for unit in MASKED_UNITS {
        symlink("/dev/null", prepare_path(&format!("systemd/system/{unit}"))?)?;
    }
    for generator in MASKED_GENERATORS {
        symlink("/dev/null", prepare_path(&format!("systemd/system-generators/systemd-{generator}-generator"))?)?;
    }
    // Ubuntu's tmp.conf empties /tmp at each boot.
    symlink("/dev/null", prepare_path("tmpfiles.d/tmp.conf")?)?;
    // Without udev no device ever counts as plugged in.
    let manager = "[Manager]\nShowStatus=no\nDefaultDeviceTimeoutSec=1\nCtrlAltDelBurstAction=none\n";
    fs::write(prepare_path("systemd/system.conf.d/aenv.conf")?, manager)?;
    // Otherwise the end of any `su` would remove that user's shared memory from the commands that use it.
    fs::write(prepare_path("systemd/logind.conf.d/aenv.conf")?, "[Login]\nRemoveIPC=no\n")?;

    let unit = "Description=Tell the sandbox's agent that the boot is done\nAfter=default.target multi-user.target";
    let text = format!("[Unit]\nDefaultDependencies=no\n{unit}\n\n[Service]\nExecStart={BUSYBOX} touch {BOOTED}\n");
    fs::write(prepare_path("systemd/system/aenv-booted.service")?, text)?;
    symlink("../aenv-booted.service", prepare_path("systemd/system/sysinit.target.wants/aenv-booted.service")?)
}

/// Prepares a path in `/run` for a new file, by creating its folder and removing any old file.
fn prepare_path(file: &str) -> io::Result<PathBuf> {
    let path = Path::new("/run").join(file);
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    if path.symlink_metadata().is_ok() {
        fs::remove_file(&path)?;
    }
    Ok(path)
}
