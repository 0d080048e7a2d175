//! Creates the device nodes, and sets their permissions, as udev would.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;

use crate::error::{Context, OsError};

const MISC_MAJOR: u32 = 10;
/// The nodes, with their fixed minor numbers and their modes. Opening one loads its module.
const NODES: [(&str, u32, u32); 4] = [
    ("/dev/fuse", 229, 0o666),
    ("/dev/net/tun", 200, 0o666),
    ("/dev/loop-control", 237, 0o660),
    ("/dev/mapper/control", 236, 0o600),
];

pub fn make_nodes() -> Result<(), OsError> {
    NODES.into_iter().try_for_each(|(path, minor, mode)| {
        make_node(Path::new(path), minor, mode).context(format_args!("create {path}"))
    })
}

fn make_node(path: &Path, minor: u32, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let number = rustix::fs::makedev(MISC_MAJOR, minor);
    match rustix::fs::mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number) {
        Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, Permissions::from_mode(mode)),
        Err(errno) => Err(errno.into()),
    }
}
