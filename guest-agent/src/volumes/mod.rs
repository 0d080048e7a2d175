//! Volumes, as FUSE file systems that pass each request on to the node.
//!
//! All of it runs on threads of its own, as the agent's other work uses these file systems too.

mod coalescing;
mod connections;
mod files;
mod fuse;
mod lock_table;
mod locking;
mod mapped;
mod mount;
mod processes;
mod requests;
mod sync_watch;
mod walks;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use aenv_proto::guest::VolumeMount;
use aenv_proto::volume::MAX_MOUNTS;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use self::connections::Connections;
use self::fuse::{Device, DeviceNumber};
use self::mount::Mount;
use crate::error::{Context, OsError};
use crate::paths;
use crate::sandbox::lock;

#[derive(Default)]
pub struct Volumes {
    /// The mounted volumes. Outer ones come before those inside them.
    mounted: Mutex<Vec<Mounted>>,
    connections: Arc<Connections>,
}

struct Mounted {
    volume: VolumeMount,
    /// The folder that its path led to. Resolving the path again would ask a server that may have withdrawn the volume.
    folder: PathBuf,
    mount: Arc<Mount>,
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.mount.withdraw();
    }
}

impl Volumes {
    /// Returns `false` only if no volume is mounted. It never waits.
    pub fn may_have_any(&self) -> bool {
        !self.mounted.try_lock().is_ok_and(|mounted| mounted.is_empty())
    }

    /// Returns once the node has every write that has been acknowledged.
    pub fn flush_buffered(&self) {
        lock(&self.mounted).iter().for_each(|one| one.mount.flush_buffered());
    }

    pub fn set(&self, mut wanted: Vec<VolumeMount>) -> Result<(), OsError> {
        let mut mounted = lock(&self.mounted);
        if !mounted.is_empty() {
            // The guest's root may have unmounted one.
            let present = mounted_devices().context("list the mounts")?;
            mounted.retain(|one| one.mount.is_among(&present));
        }
        let present: Vec<VolumeMount> = mounted.iter().map(|one| one.volume.clone()).collect();
        let changed: Vec<&VolumeMount> =
            present.iter().chain(&wanted).filter(|one| present.contains(one) != wanted.contains(one)).collect();
        // A volume inside one that comes or goes is mounted anew.
        let is_going =
            |one: &mut Mounted| changed.iter().any(|outer| Path::new(&one.volume.path).starts_with(&outer.path));
        let going: Vec<PathBuf> = mounted.extract_if(.., is_going).map(|one| one.folder.clone()).collect();
        for (index, folder) in going.iter().enumerate() {
            // Unmounting an outer volume also unmounts those inside it.
            if !going[..index].iter().any(|outer| folder.starts_with(outer)) {
                match rustix::mount::unmount(folder, UnmountFlags::DETACH) {
                    Err(Errno::INVAL | Errno::NOENT) => {}
                    unmounted => unmounted.context(format_args!("unmount the volume on {}", folder.display()))?,
                }
            }
        }
        mounted.iter().for_each(|one| one.mount.rejoin());

        wanted.sort_by(|a, b| Path::new(&a.path).cmp(Path::new(&b.path)));
        for volume in wanted {
            if mounted.iter().all(|one| one.volume != volume) {
                let number = (0..MAX_MOUNTS).find(|&number| mounted.iter().all(|one| one.mount.number != number));
                let new = number.ok_or(Errno::MFILE.into()).and_then(|number| self.mount(&volume, number));
                mounted.push(new.context(format_args!("mount a volume on {}", volume.path))?);
            }
        }
        Ok(())
    }

    fn mount(&self, volume: &VolumeMount, number: u8) -> io::Result<Mounted> {
        let folder = paths::make_folder(&volume.path, None)?;
        if !volume.path.starts_with('/') || folder == Path::new("/") {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the path must be absolute, and other than /"));
        }
        let device = Device::mount(&volume.name, &folder, volume.read_only)?;
        let mount = Arc::new(Mount::new(volume.id.clone(), number, device, self.connections.clone()));
        workers::start(mount.clone())?;
        Ok(Mounted { volume: volume.clone(), folder, mount })
    }
}

fn mounted_devices() -> io::Result<Vec<DeviceNumber>> {
    let device = |line: &str| {
        let (major, minor) = line.split(' ').nth(2)?.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    Ok(String::from_utf8_lossy(&fs::read("/proc/1/mountinfo")?).lines().filter_map(device).collect())
}
