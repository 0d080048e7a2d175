//! The guest's mount table.

use std::ffi::CStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_move, mount_remount, unmount};

use crate::disk::{self, ROOT_DISK};
use crate::error::{Context, OsError};
use crate::paths::make_folder;

pub const NEW_ROOT: &str = "/newroot";
const TOOLS: &str = "/.aenv";

const NO_PRIVILEGE: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);
const INERT: MountFlags = NO_PRIVILEGE.union(MountFlags::NOEXEC);

pub fn kernel_file_systems() -> Result<(), OsError> {
    mount("proc", "/proc", "proc", INERT, c"")?;
    mount("sysfs", "/sys", "sysfs", INERT, c"")?;
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")
}

/// Replaces `/proc` with one that shows the caller's PID namespace.
pub fn mount_own_proc() -> Result<(), OsError> {
    unmount("/proc", UnmountFlags::DETACH).context("unmount /proc")?;
    mount("proc", "/proc", "proc", INERT, c"")
}

/// Makes the root disk `/`. The initramfs stays beneath it, because the agent and the kernel's modules live there.
pub fn enter_root_disk() -> Result<(), OsError> {
    disk::mount(ROOT_DISK, Path::new(NEW_ROOT), MountFlags::empty(), "").context("mount the root disk")?;
    bind_read_only(TOOLS, &format!("{NEW_ROOT}{TOOLS}"))?;
    for old in ["/dev", "/sys", "/proc"] {
        unmount(old, UnmountFlags::DETACH).context(format_args!("unmount {old} from the initramfs"))?;
    }
    // `pivot_root` refuses to move an initramfs.
    std::env::set_current_dir(NEW_ROOT).context("enter the root disk")?;
    mount_move(".", "/").context("move the root disk to /")?;
    chroot(".").and_then(|()| std::env::set_current_dir("/")).context("change root to the root disk")?;

    // From here on the image's own links, such as /lib to /usr/lib, resolve inside the image.
    kernel_file_systems()?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", NO_PRIVILEGE, c"mode=1777")?;
    mount("mqueue", "/dev/mqueue", "mqueue", INERT, c"")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", INERT, c"")?;
    for (link, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{link}")).context(format_args!("link /dev/{link}"))?;
    }
    Ok(())
}

/// As in a container, `/run` is the image's own, since packages leave folders there that they need.
pub fn temporary_folders() -> Result<(), OsError> {
    make_folder("/run", None).context("create /run")?;
    // A folder that the image already has keeps its mode.
    if Path::new("/tmp").is_dir() {
        return Ok(());
    }
    let made = make_folder("/tmp", None);
    made.and_then(|folder| fs::set_permissions(folder, Permissions::from_mode(0o1777))).context("create /tmp")
}

pub fn kernel_modules() -> Result<(), OsError> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    bind_read_only(&format!("{TOOLS}/modules/{release}"), &format!("/lib/modules/{release}"))
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<(), OsError> {
    make_folder(target, None)
        .and_then(|_| Ok(rustix::mount::mount(source, target, kind, flags, options)?))
        .context(format_args!("mount {source} on {target}"))
}

/// A bind mount ignores flags until it is remounted. `BIND` keeps the remount from reaching the whole initramfs.
fn bind_read_only(source: &str, target: &str) -> Result<(), OsError> {
    make_folder(target, None)
        .and_then(|_| Ok(mount_bind(source, target)?))
        .and_then(|()| Ok(mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?))
        .context(format_args!("bind {source} read-only on {target}"))
}
