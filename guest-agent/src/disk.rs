//! The ext4 file systems on the guest's disks.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::mount::{MountFlags, mount_remount};

use crate::error::{Context, OsError};
use crate::paths;

pub const ROOT_DISK: &str = "/dev/vda";

/// The options turn off ext4's background initialization and prefetching. Both would touch every block group of a disk
/// that is fetched on demand.
const OPTIONS: &str = "nodiscard,noinit_itable,no_prefetch_block_bitmaps";
/// `mke2fs` may leave the end of a device unused, up to one block group.
const GROUP_BYTES: u64 = 128 << 20;

/// From `linux/fs.h` and `linux/ext4.h`.
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

struct Superblock {
    block_bytes: u64,
    blocks: u64,
    needs_recovery: bool,
}

impl Superblock {
    fn read(device: &File) -> io::Result<Self> {
        let mut bytes = [0; 1024];
        device.read_exact_at(&mut bytes, 1024)?;
        let word = |at: usize| u64::from(u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]));
        let (magic, block_shift, incompatible) = (word(0x38) & 0xffff, word(0x18), word(0x60));
        if magic != 0xef53 || block_shift > 6 {
            return Err(io::Error::other("it holds no ext4 file system"));
        }
        let high = if incompatible & 0x80 == 0 { 0 } else { word(0x150) };
        Ok(Self {
            block_bytes: 1024 << block_shift,
            blocks: high << 32 | word(4),
            needs_recovery: incompatible & 4 != 0,
        })
    }
}

/// Mounts a device, read-only if the device is. On a writable device, it also grows the file system to fill it.
pub fn mount(device: &str, target: &Path, flags: MountFlags, extra_options: &str) -> io::Result<()> {
    let mut file = File::open(device)?;
    let superblock = Superblock::read(&file)?;
    let blocks = file.seek(SeekFrom::End(0))? / superblock.block_bytes;
    if blocks < superblock.blocks {
        let mib = (superblock.blocks.saturating_mul(superblock.block_bytes)).div_ceil(1 << 20);
        return Err(io::Error::other(format!("its file system takes {mib} MiB; ask for a disk of at least that size")));
    }
    let read_only = fs::read_to_string(device.replace("/dev/", "/sys/block/") + "/ro")?.trim() == "1";
    if read_only && superblock.needs_recovery {
        return Err(io::Error::other(
            "its journal needs recovery, which a read-only drive cannot have; make the drive writable, or use an \
             image of a cleanly unmounted file system",
        ));
    }

    let flags = flags | MountFlags::NOATIME | if read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    let options = std::ffi::CString::new(format!("{OPTIONS},{extra_options}"))?;
    rustix::mount::mount(device, target, "ext4", flags, options.as_c_str())?;
    if read_only || blocks == superblock.blocks {
        return Ok(());
    }
    match grow(target, flags, blocks) {
        Err(error) if (blocks - superblock.blocks) * superblock.block_bytes >= GROUP_BYTES => {
            rustix::mount::unmount(target, rustix::mount::UnmountFlags::empty())?;
            let reason = format!("its file system cannot grow to fill the disk ({error}); keep the image's own size");
            Err(io::Error::new(error.kind(), reason))
        }
        _ => Ok(()),
    }
}

/// Grows the file system. Under `noinit_itable` the kernel would zero all new inode tables at once, so this remounts
/// without that option. The kernel then leaves them to a thread, which sleeps for the given multiple of each table's
/// time, and which the second remount stops.
fn grow(target: &Path, flags: MountFlags, mut blocks: u64) -> io::Result<()> {
    mount_remount(target, flags, "init_itable=100000")?;
    let grown = control(target, EXT4_IOC_RESIZE_FS, &mut blocks);
    mount_remount(target, flags, "noinit_itable")?;
    grown
}

/// Returns the device of the drive with this number, from 0.
pub fn drive(number: u8) -> String {
    format!("/dev/vd{}", char::from(b'b' + number))
}

/// Mounts the drives that [`aenv_proto::guest::ImageSettings`] lists. A drive that is already mounted costs no write.
pub fn mount_drives(mounts: &[Option<String>]) -> Result<(), OsError> {
    let mut drives: Vec<(&Path, String)> =
        mounts.iter().zip(0..).filter_map(|(path, number)| Some((Path::new(path.as_ref()?), drive(number)))).collect();
    // A drive may be mounted inside another.
    drives.sort();
    for (path, device) in drives {
        mount_drive(&device, path).context(format_args!("mount the drive {device} on {}", path.display()))?;
    }
    Ok(())
}

fn mount_drive(device: &str, path: &Path) -> io::Result<()> {
    if !path.is_absolute() || paths::resolve(Path::new("/"), path)? == Path::new("/") {
        return Err(io::Error::other("the path must be absolute, and other than /"));
    }
    let number = fs::metadata(device)?.rdev();
    if fs::metadata(path).is_ok_and(|folder| folder.dev() == number) {
        return Ok(());
    }
    thaw().map_err(io::Error::other)?;
    mount(device, &paths::make_folder(path, None)?, MountFlags::empty(), "")
}

/// Freezes the root disk. Writers wait, and the disk is as clean as after an unmount.
pub fn freeze() -> Result<(), OsError> {
    match control(Path::new("/"), FIFREEZE, &mut 0) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
        frozen => frozen.context("freeze the root disk"),
    }
}

pub fn thaw() -> Result<(), OsError> {
    match control(Path::new("/"), FITHAW, &mut 0) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        thawed => thawed.context("thaw the root disk"),
    }
}

fn control(mounted: &Path, request: libc::Ioctl, argument: &mut u64) -> io::Result<()> {
    let folder = File::open(mounted)?;
    // SAFETY: none of this file's requests reads or writes more than the eight bytes of `argument`.
    match unsafe { libc::ioctl(folder.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
