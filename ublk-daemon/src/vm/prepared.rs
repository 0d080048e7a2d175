//! The parts of a machine that depend only on its sizes, and so can be made before anybody asks for it.

use std::sync::Arc;

use aenv_proto::daemon::Vmm;

use super::context::Site;
use super::instance;
use super::record::Spec;
use crate::error::Result;
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::{DiskFile, Jail, Source};
use crate::isolation::network::Slot;
use crate::platform::Platform;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::Owner;

/// Who a machine is on this host.
#[derive(Clone)]
pub struct Identity {
    pub id: VmId,
    pub uid: u32,
    pub owner: Arc<Owner>,
}

impl Identity {
    pub fn jail(&self, site: &Site) -> Jail {
        Jail::at(&site.folders.machines(), &self.id, self.uid)
    }

    /// After a failure.
    pub fn clear_away(&self, site: &Site, devices: &mut Vec<Device>) {
        if let Err(error) = self.owner.abandon().and_then(|()| instance::remove(site, &self.id, devices)) {
            tracing::error!("cleaning up after machine {}: {error}", self.id);
        }
    }
}

/// It has no record, so the next daemon removes it.
pub struct Shell {
    pub sizes: Vec<(u32, bool)>,
    pub jail: Jail,
    pub slot: Slot,
    pub console: Console,
    /// Without disks.
    pub drives: Vec<Arc<Drive>>,
    pub files: Vec<DiskFile>,
    pub devices: Vec<Device>,
    /// Whether a VMM waits in it for a snapshot.
    pub has_vmm: bool,
}

impl Shell {
    /// On failure nothing is left.
    pub fn make(site: &Site, platform: &Platform, who: &Identity, spec: &Spec, joins: Option<&Slot>) -> Result<Self> {
        let (Identity { id, uid, owner }, jail, mut devices) = (who, who.jail(site), Vec::new());
        site.views.add_owner(id, *uid, owner.clone());
        let drives: Vec<Arc<Drive>> =
            spec.disks.iter().map(|disk| Drive::empty(disk.bytes(), disk.read_only, owner.clone()).into()).collect();
        let expose = |(number, drive): (usize, &Arc<Drive>)| {
            if !platform.ublk {
                return Ok(DiskFile::View(site.views.add_disk(id, number, drive.clone())));
            }
            let device = Device::create(&site.folders, id, drive.clone(), platform.zero_copy)?;
            let file = DiskFile::Device(device.path());
            devices.push(device);
            Ok(file)
        };
        let steps = || {
            jail.create()?;
            owner.cgroup.create()?;
            owner.cgroup.limit(spec.cpu_count, spec.memory_mib)?;
            // Both spend their time in the kernel, under different locks.
            let (slot, files) = std::thread::scope(|scope| {
                let slot = scope.spawn(|| joins.map_or_else(|| Slot::create(*uid), |slot| slot.join(*uid)));
                let files: Result<Vec<_>> = drives.iter().enumerate().map(expose).collect();
                (slot.join().expect("making a slot does not panic"), files)
            });
            Ok((slot?, files?, Console::follow(&jail.console())?))
        };
        let made: Result<_> = steps();
        let (slot, files, console) = made.inspect_err(|_| who.clear_away(site, &mut devices))?;
        Ok(Self { sizes: spec.sizes(), jail, slot, console, drives, files, devices, has_vmm: false })
    }

    /// QEMU has to wait for its snapshot, since it maps the memory as it starts.
    pub fn start_vmm_early(&mut self, platform: &Platform, who: &Identity, spec: &Spec) -> Result<()> {
        if platform.vmm == Vmm::Firecracker {
            self.jail.launch(
                platform,
                &spec.vmm_config(),
                (&who.owner.cgroup, &self.slot),
                &self.files,
                Source::Later,
            )?;
            self.jail.await_api(&who.owner.cgroup)?;
            self.has_vmm = true;
        }
        Ok(())
    }
}
