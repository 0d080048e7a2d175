//! What `RUN --mount` gives a step, and takes away again before the disk is captured.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use aenv_proto::guest::{MountSource, Ownership, StepMount};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use crate::archive::invalid;
use crate::error::{Context, OsError};
use crate::{disk, paths};

/// Sources are put here for a moment, until they are bound to their targets. It is in memory.
const STAGING: &str = "/dev/.aenv-staging";

/// What has to be undone, in the order in which it was done.
#[derive(Default)]
pub struct Mounts(Vec<Made>);

enum Made {
    Mount(PathBuf),
    Folder(PathBuf),
    File(PathBuf),
}

impl Mounts {
    pub fn make(mounts: Vec<StepMount>, workdir: &Path) -> Result<Self, OsError> {
        let (mut made, mut drives) = (Self::default(), 0);
        // A target may lie inside another, whatever their order.
        let mut numbered = Vec::from_iter(mounts.into_iter().map(|StepMount { target, source }| {
            let number = drives;
            drives += u8::from(matches!(source, MountSource::Drive { .. }));
            (workdir.join(target), source, number)
        }));
        numbered.sort_by(|(a, ..), (b, ..)| a.cmp(b));
        for (target, source, number) in numbered {
            made.add(&target, source, number).context(format_args!("mount {}", target.display()))?;
        }
        Ok(made)
    }

    fn add(&mut self, target: &Path, source: MountSource, drive: u8) -> io::Result<()> {
        let staging = Path::new(STAGING);
        fs::create_dir(staging)?;
        let in_memory = |options: String| {
            io::Result::Ok(mount(
                "tmpfs",
                staging,
                "tmpfs",
                MountFlags::NODEV,
                std::ffi::CString::new(options)?.as_c_str(),
            )?)
        };
        let (source, is_writable) = match source {
            MountSource::Drive { path, is_writable, create } => {
                disk::mount(&disk::drive(drive), staging, MountFlags::empty(), "")?;
                let source = paths::resolve(staging, Path::new(&path))?;
                match create {
                    _ if source.exists() => {}
                    Some(ownership) => fs::create_dir_all(&source).and_then(|()| give(&source, ownership))?,
                    None => return Err(invalid(format!("its source has no {path}"))),
                }
                (source, is_writable)
            }
            MountSource::Tmpfs { bytes } => {
                in_memory(bytes.map(|bytes| format!("size={bytes}")).unwrap_or_default())?;
                (staging.to_owned(), true)
            }
            MountSource::File { text, ownership } => {
                let source = staging.join("file");
                in_memory(String::new()).and_then(|()| fs::write(&source, text))?;
                give(&source, ownership).map(|()| (source, false))?
            }
        };
        let target = self.make_mount_point(target, source.is_dir())?;
        mount_bind(&source, &target)?;
        self.0.push(Made::Mount(target.clone()));
        if !is_writable {
            mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        unmount(staging, UnmountFlags::empty())?;
        fs::remove_dir(staging)
    }

    fn make_mount_point(&mut self, target: &Path, is_folder: bool) -> io::Result<PathBuf> {
        let target = paths::resolve(Path::new("/"), target)?;
        let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
        for path in missing.into_iter().rev() {
            self.0.push(match is_folder || path != target {
                true => fs::create_dir(path).map(|()| Made::Folder(path.to_owned()))?,
                false => File::create_new(path).map(|_| Made::File(path.to_owned()))?,
            });
        }
        Ok(target)
    }

    /// Call this once the step's processes are gone. A drive is then written out and clean.
    pub fn remove(self) -> io::Result<()> {
        for made in self.0.into_iter().rev() {
            match made {
                Made::Mount(path) => {
                    rustix::fs::syncfs(File::open(&path)?)?;
                    // The step may have mounted something more inside it.
                    unmount(&path, UnmountFlags::DETACH)?;
                }
                // A folder stays if the step has put something else into it.
                Made::Folder(path) => drop(fs::remove_dir(path)),
                Made::File(path) => drop(fs::remove_file(path)),
            }
        }
        Ok(())
    }
}

fn give(path: &Path, Ownership { uid, gid, mode }: Ownership) -> io::Result<()> {
    chown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
