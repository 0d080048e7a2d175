//! Volumes, which the node serves over NFS.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use aenv_proto::guest::{VOLUMES_ADDRESS, VOLUMES_PORT, VolumeMount};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::{Context, OsError};
use crate::paths;
use crate::sandbox::lock;

/// Others change the files, so neither attributes nor names are cached. `noac` would also make each write wait.
const OPTIONS: &str =
    "vers=3,proto=tcp,mountproto=tcp,nolock,noacl,hard,noresvport,nosharecache,actimeo=0,lookupcache=none";

/// Each with the folder that its path led to. Looking again would ask a server that may have withdrawn the volume.
#[derive(Default)]
pub struct Volumes(Mutex<Vec<(VolumeMount, PathBuf)>>);

impl Volumes {
    /// Never waits.
    pub fn may_have_any(&self) -> bool {
        !self.0.try_lock().is_ok_and(|mounted| mounted.is_empty())
    }

    pub fn set(&self, mut wanted: Vec<VolumeMount>) -> Result<(), OsError> {
        let mut mounted = lock(&self.0);
        if !mounted.is_empty() {
            // The guest's root may have unmounted one.
            let table = fs::read("/proc/self/mounts").context("list the mounts")?;
            let table = String::from_utf8_lossy(&table);
            mounted.retain(|(volume, _)| table.lines().any(|line| line.split(' ').next() == Some(&source(volume))));
        }
        let present: Vec<VolumeMount> = mounted.iter().map(|(volume, _)| volume.clone()).collect();
        let changed: Vec<&VolumeMount> =
            present.iter().chain(&wanted).filter(|one| present.contains(one) != wanted.contains(one)).collect();
        // A volume inside one that comes or goes is mounted anew.
        for index in (0..mounted.len()).rev() {
            let (volume, folder) = &mounted[index];
            if changed.iter().any(|outer| Path::new(&volume.path).starts_with(&outer.path)) {
                match rustix::mount::unmount(folder, UnmountFlags::DETACH) {
                    Err(Errno::INVAL | Errno::NOENT) => {}
                    unmounted => unmounted.context(format_args!("unmount the volume on {}", volume.path))?,
                }
                mounted.remove(index);
            }
        }
        wanted.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
        for volume in wanted {
            if mounted.iter().all(|(known, _)| *known != volume) {
                let folder = mount(&volume).context(format_args!("mount a volume on {}", volume.path))?;
                mounted.push((volume, folder));
            }
        }
        Ok(())
    }
}

fn source(volume: &VolumeMount) -> String {
    format!("{VOLUMES_ADDRESS}:/{}", volume.id)
}

fn mount(volume: &VolumeMount) -> io::Result<PathBuf> {
    let folder = paths::make_folder(&volume.path, None)?;
    if !volume.path.starts_with('/') || folder == Path::new("/") {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the path must be absolute, and other than /"));
    }
    let options = format!("{OPTIONS},addr={VOLUMES_ADDRESS},port={VOLUMES_PORT},mountport={VOLUMES_PORT}");
    rustix::mount::mount(source(volume), &folder, "nfs", MountFlags::empty(), CString::new(options)?.as_c_str())?;
    Ok(folder)
}
