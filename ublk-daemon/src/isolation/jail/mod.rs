//! A VMM's jail: the folder that becomes its root, and what is put in it.
//!
//! Once a VMM runs, it owns that folder and may have been taken over by its guest. From then on the daemon follows no
//! link in there and trusts no file's type.

mod launch;
mod qemu;
pub mod tmpfs;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_proto::daemon::{Vmm, jail};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use launch::{Bind, Confine};
pub use launch::{BindMemory, Launch};

use crate::error::{Context, Error, Result};
use crate::helper::Job;
use crate::ids::VmId;
use crate::isolation::cgroup::Cgroup;
use crate::isolation::network::Slot;
use crate::platform::Platform;

/// QEMU reads its device state from a pipe, and this is the most that one holds. Real states are 10 to 100 KiB.
pub const MAX_STATE_BYTES: u64 = 1 << 20;
/// This is long enough for a burst of starts on a host whose own CPU is emulated.
pub const VMM_START_LIMIT: Duration = Duration::from_secs(120);

/// The part of a VM's specification that decides how its VMM is started.
pub struct VmmConfig {
    pub cpu_count: u32,
    pub memory_mib: u32,
    /// Whether each disk is read-only, starting with the root disk.
    pub read_only_disks: Vec<bool>,
    /// Whether a guest that boots waits before it mounts a disk.
    pub standby: bool,
}

/// How a disk reaches its VMM.
pub enum DiskFile {
    Device(PathBuf),
    View(PathBuf),
}

/// The snapshot from which a VM is restored.
pub struct Restore {
    pub memory_view: PathBuf,
    pub device_state: Vec<u8>,
}

pub enum Source<'a> {
    Kernel,
    Snapshot(&'a Restore),
    /// The VMM waits for the snapshot that [`Jail::attach_snapshot`] provides.
    Later,
}

pub struct Jail {
    id: VmId,
    /// The folder that holds the root, and the files that the VMM must not reach.
    pub folder: PathBuf,
    root: PathBuf,
    uid: u32,
}

impl Jail {
    pub fn at(vms: &Path, id: &VmId, uid: u32) -> Self {
        let folder = vms.join(id.as_str());
        // Firecracker's jailer requires this layout. QEMU uses it too, so that there is only one.
        let root = folder.join("firecracker").join(id.as_str()).join("root");
        Self { id: id.clone(), folder, root, uid }
    }

    pub fn console(&self) -> PathBuf {
        self.folder.join("console")
    }

    pub fn create(&self) -> Result<()> {
        let action = || format!("create the jail {}", self.folder.display());
        fs::create_dir_all(&self.root).context(action)?;
        self.chown_to_vmm(&self.root).context(action)?;
        rustix::fs::mkfifoat(CWD, self.console(), Mode::RUSR | Mode::WUSR).context(action)
    }

    /// Fills the jail and starts the VMM in it.
    pub fn launch(
        &self,
        platform: &Platform,
        config: &VmmConfig,
        (cgroup, slot): (&Cgroup, &Slot),
        disks: &[DiskFile],
        source: Source,
    ) -> Result<()> {
        let action = || format!("fill the jail {}", self.folder.display());
        let mut binds = Vec::new();
        let mut bind = |source: PathBuf, name: &str, writable: bool| {
            File::create(self.root.join(name)).context(action)?;
            binds.push(Bind { source, name: name.to_owned(), writable });
            Ok::<_, Error>(())
        };
        for (number, (file, read_only)) in disks.iter().zip(&config.read_only_disks).enumerate() {
            match file {
                DiskFile::Device(path) => self.copy_device(path, &jail::disk(number)).context(action)?,
                DiskFile::View(path) => bind(path.clone(), &jail::disk(number), !read_only)?,
            }
        }
        match source {
            Source::Kernel => {
                [jail::KERNEL, jail::INITRD]
                    .iter()
                    .try_for_each(|name| bind(platform.guest_dir.join(name), name, false))?;
            }
            Source::Snapshot(restore) => {
                let writable = platform.vmm != Vmm::Firecracker && qemu::opens_memory_for_writing(platform);
                bind(restore.memory_view.clone(), jail::MEMORY, writable)?;
                self.put_state(restore).context(action)?;
            }
            Source::Later => drop(File::create(self.root.join(jail::MEMORY)).context(action)?),
        }

        let (program, arguments, confine) = if platform.vmm == Vmm::Firecracker {
            (platform.program.path.with_file_name("jailer"), self.jailer_arguments(platform), None)
        } else {
            binds.push(qemu::populate(self, platform).context(action)?);
            let confine = Confine { uid: self.uid, pipe_in_state: matches!(source, Source::Snapshot(_)) };
            (
                platform.program.path.clone(),
                qemu::arguments(platform, config, &source, disks, slot.tap()),
                Some(confine),
            )
        };
        let launch = Launch {
            cgroup: cgroup.path().to_owned(),
            network: slot.path(),
            console: self.console(),
            root: self.root.clone(),
            binds,
            confine,
            program,
            arguments,
        };
        launch.run()
    }

    /// Waits for the VMM's API socket. Once that exists, the jailer has finished with the mounts.
    pub fn await_api(&self, cgroup: &Cgroup) -> Result<()> {
        let began = Instant::now();
        while self.pin(jail::API_SOCKET, FileType::Socket).is_err() {
            if cgroup.process().is_none() || began.elapsed() > VMM_START_LIMIT {
                return Err(Error::VmmExited(self.id.clone()));
            }
            std::thread::sleep(Duration::from_millis(1) + began.elapsed() / 8);
        }
        Ok(())
    }

    /// Puts a snapshot into the jail of a running VMM. That VMM must not have run a guest yet, so that it can be
    /// trusted.
    pub fn attach_snapshot(&self, cgroup: &Cgroup, restore: &Restore) -> Result<()> {
        self.put_state(restore).context(|| format!("fill the jail {}", self.folder.display()))?;
        BindMemory { cgroup: cgroup.clone(), view: restore.memory_view.clone() }.run()
    }

    fn put_state(&self, restore: &Restore) -> io::Result<()> {
        let state = self.root.join(jail::STATE);
        fs::write(&state, &restore.device_state).and_then(|()| self.chown_to_vmm(&state))
    }

    fn jailer_arguments(&self, platform: &Platform) -> Vec<String> {
        let uid = self.uid.to_string();
        [
            ["--id", self.id.as_str()],
            ["--exec-file", &platform.program.path.to_string_lossy()],
            ["--uid", &uid],
            ["--gid", &uid],
            ["--chroot-base-dir", &self.folder.to_string_lossy()],
        ]
        .concat()
        .into_iter()
        .chain(["--", "--api-sock", jail::API_SOCKET, "--level", "Warning"])
        .map(str::to_owned)
        .collect()
    }

    fn chown_to_vmm(&self, path: &Path) -> io::Result<()> {
        chown(path, Some(self.uid), Some(self.uid))
    }

    fn copy_device(&self, device: &Path, name: &str) -> io::Result<()> {
        let (original, copy) = (fs::metadata(device)?, self.root.join(name));
        let kind = FileType::from_raw_mode(original.mode());
        rustix::fs::mknodat(CWD, &copy, kind, Mode::RUSR | Mode::WUSR, original.rdev())?;
        self.chown_to_vmm(&copy)
    }

    /// Pins what the VMM left under `name`, if it is of the expected kind, and gives a path that leads only there.
    pub fn pin(&self, name: &str, kind: FileType) -> io::Result<(OwnedFd, PathBuf)> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let pinned = rustix::fs::open(self.root.join(name), flags, Mode::empty())?;
        if FileType::from_raw_mode(rustix::fs::fstat(&pinned)?.st_mode) != kind {
            return Err(io::Error::other("the VMM left something else in its place"));
        }
        let path = format!("/proc/self/fd/{}", pinned.as_raw_fd()).into();
        Ok((pinned, path))
    }

    pub fn open_saved(&self, name: &str) -> Result<File> {
        self.pin(name, FileType::RegularFile)
            .and_then(|(_pinned, path)| File::open(path))
            .context(|| format!("open the {name} file that the VMM of {} saved", self.id))
    }

    pub fn has_saved(&self, name: &str) -> bool {
        !fs::symlink_metadata(self.root.join(name)).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub fn remove_saved(&self, name: &str) -> Result<()> {
        fs::remove_file(self.root.join(name)).context(|| format!("remove the {name} file of {}", self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_pipes_that_a_vmm_leaves_are_not_opened() {
        let dir = tempfile::tempdir().unwrap();
        let jail = Jail::at(dir.path(), &VmId::parse("a").unwrap(), 0);
        fs::create_dir_all(&jail.root).unwrap();
        fs::write(dir.path().join("outside"), "secret").unwrap();
        std::os::unix::fs::symlink(dir.path().join("outside"), jail.root.join("link")).unwrap();
        rustix::fs::mkfifoat(CWD, jail.root.join("pipe"), Mode::RUSR).unwrap();
        fs::write(jail.root.join("file"), "saved").unwrap();

        assert!(jail.open_saved("link").is_err());
        assert!(jail.open_saved("pipe").is_err());
        assert_eq!(io::read_to_string(jail.open_saved("file").unwrap()).unwrap(), "saved");
    }

    #[test]
    fn the_names_in_a_jail_do_not_change() {
        let jail = Jail::at(Path::new("/all"), &VmId::parse("abc").unwrap(), 0);
        assert_eq!(
            [jail.console(), jail.root],
            ["/all/abc/console", "/all/abc/firecracker/abc/root"].map(PathBuf::from)
        );
    }
}
