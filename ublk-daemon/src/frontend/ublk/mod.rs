//! Disks as ublk block devices.
//!
//! This drives io_uring with libublk's kernel bindings rather than with its device types, which refuse the flag that
//! stops partition scans and keep state in a fixed folder. Devices are made with user recovery and reissue: while no
//! daemon runs their I/O waits, and the next daemon gets it again. A device is never reused for another VM.

mod control;
mod queue;
mod ring;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use self::control::Layout;
pub use self::control::has_zero_copy;
use crate::error::{Context, Result, unless_absent};
use crate::ids::VmId;
use crate::settings::Folders;
use crate::storage::drive::Drive;

/// Firecracker writes through the host's page cache. This bounds what one guest can leave dirty there.
const MAX_DIRTY_BYTES: u64 = 32 << 20;
const UDEV_RULES: &str = "/run/udev/rules.d";

pub struct Device {
    pub number: u32,
    marker: PathBuf,
    queue: Option<JoinHandle<()>>,
}

fn block_name(number: u32) -> String {
    format!("ublkb{number}")
}

impl Device {
    pub fn create(folders: &Folders, vm: &VmId, drive: Arc<Drive>, zero_copy: bool) -> Result<Self> {
        let layout = control::add(zero_copy).context(|| "add a ublk device (is ublks_max of ublk_drv high enough?)")?;
        let mut device = Self::at(folders, layout.number);
        match device.start(vm, layout, drive) {
            Ok(()) => Ok(device),
            Err(error) => {
                device.delete()?;
                Err(error)
            }
        }
    }

    /// Takes over a device whose daemon has gone.
    pub fn recover(folders: &Folders, number: u32, drive: Arc<Drive>) -> Result<Self> {
        let action = || format!("recover {}", block_name(number));
        let mut device = Self::at(folders, number);
        control::start_recovery(number).context(action)?;
        device.queue = Some(control::layout(number).and_then(|layout| queue::start(layout, drive)).context(action)?);
        control::end_recovery(number).context(action)?;
        Ok(device)
    }

    /// Lists every device that a daemon of this node made, with its VM's id.
    pub fn all(folders: &Folders) -> Vec<(Self, String)> {
        let found = |entry: fs::DirEntry| {
            let number = entry.file_name().to_str()?.strip_prefix("ublkb")?.parse().ok()?;
            Some((Self::at(folders, number), fs::read_to_string(entry.path()).ok()?))
        };
        fs::read_dir(folders.devices()).into_iter().flatten().flatten().filter_map(found).collect()
    }

    fn at(folders: &Folders, number: u32) -> Self {
        Self { number, marker: folders.devices().join(block_name(number)), queue: None }
    }

    fn start(&mut self, vm: &VmId, layout: Layout, drive: Arc<Drive>) -> Result<()> {
        let name = block_name(self.number);
        let action = || format!("start {name}");
        fs::write(&self.marker, vm.as_str()).context(action)?;
        control::set_parameters(self.number, drive.size(), drive.is_read_only()).context(action)?;
        self.queue = Some(queue::start(layout, drive).context(action)?);
        control::start(self.number).context(action)
    }

    /// `cgroup_mib` is how much page cache the cgroup of the device's writer can hold, if that has a limit.
    ///
    /// The kernel keeps the bound as a fraction of what the whole host may leave dirty, and applies that fraction to what
    /// the writer's cgroup may. So the bound that it is given must be larger by the ratio of the two.
    pub fn limit_dirty_pages(&self, cgroup_mib: Option<u64>) {
        let scaled = cgroup_mib.map_or(0, |mib| MAX_DIRTY_BYTES * aenv_host::memory_mib().1 / mib);
        let name = block_name(self.number);
        let cache = Path::new("/sys/block").join(&name).join("bdi");
        let bounded = fs::write(cache.join("strict_limit"), "1")
            .and_then(|()| fs::write(cache.join("max_bytes"), scaled.max(MAX_DIRTY_BYTES).to_string()));
        if let Err(error) = bounded {
            // The kernel refuses a bound above its own for the whole host, which then applies.
            tracing::debug!("cannot bound the dirty cache of {name}: {error}");
        }
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(block_name(self.number))
    }

    /// Fails the device's I/O from now on.
    pub fn stop(&self) -> Result<()> {
        control::stop(self.number).context(|| format!("stop {}", block_name(self.number)))
    }

    /// Waits until nothing has the device open, so its VMM must have been killed.
    pub fn delete(&mut self) -> Result<()> {
        let action = || format!("delete {}", block_name(self.number));
        self.stop()?;
        if let Some(queue) = self.queue.take() {
            let _ = queue.join();
        }
        // The marker goes first, because the kernel may reuse the number as soon as the device is gone.
        unless_absent(fs::remove_file(&self.marker)).context(action)?;
        control::delete(self.number).context(action)
    }
}

fn udev_rule(folders: &Folders) -> PathBuf {
    Path::new(UDEV_RULES).join(format!("10-{}.rules", folders.node_name()))
}

/// Keeps udev, where it runs, from reading this node's devices: a guest decides what is on them.
pub fn hide_from_udev(folders: &Folders) -> Result<()> {
    if !Path::new("/run/udev").exists() {
        return Ok(());
    }
    let rule = format!(
        "KERNEL==\"ublkb*\", TEST==\"{}/%k\", ENV{{UDEV_DISABLE_PERSISTENT_STORAGE_RULES_FLAG}}=\"1\", \
         ENV{{UDISKS_IGNORE}}=\"1\", ENV{{SYSTEMD_READY}}=\"0\", OPTIONS:=\"nowatch\"\n",
        folders.devices().display()
    );
    fs::create_dir_all(UDEV_RULES).and_then(|()| fs::write(udev_rule(folders), rule)).context(|| "add a udev rule")
}

pub fn remove_udev_rule(folders: &Folders) -> Result<()> {
    unless_absent(fs::remove_file(udev_rule(folders))).context(|| "remove the udev rule")
}
