//! The parts of a VM that depend only on its sizes, and so can be made before anybody asks for it.

use std::sync::Arc;

use aenv_proto::daemon::Vmm;

use super::context::VmContext;
use super::instance;
use super::record::Spec;
use crate::error::Result;
use crate::frontend::ublk::Device;
use crate::ids::VmId;
use crate::isolation::console::Console;
use crate::isolation::jail::{DiskFile, Jail, Source, tmpfs};
use crate::isolation::network::Slot;
use crate::platform::Platform;
use crate::storage::drive::Drive;
use crate::storage::fault_domain::FaultDomain;

/// The id, uid and fault domain that a VM has on this host.
#[derive(Clone)]
pub struct HostIdentity {
    pub id: VmId,
    pub uid: u32,
    pub domain: Arc<FaultDomain>,
}

impl HostIdentity {
    pub fn jail(&self, context: &VmContext) -> Jail {
        Jail::at(&context.folders.vms(), &self.id, self.uid)
    }

    /// Removes all parts of the VM after a failure, and logs what cannot be removed.
    pub fn clean_up(&self, context: &VmContext, devices: &mut Vec<Device>) {
        if let Err(error) = self.domain.abandon().and_then(|()| instance::remove(context, &self.id, devices)) {
            tracing::error!("cannot clean up after VM {}: {error}", self.id);
        }
    }
}

/// A VM that has no snapshot or disks yet. It has no record, so the next daemon removes it.
pub struct PreparedVm {
    pub sizes: Vec<(u32, bool)>,
    pub jail: Jail,
    pub slot: Slot,
    pub console: Console,
    /// The drives, which have no disks yet.
    pub drives: Vec<Arc<Drive>>,
    pub files: Vec<DiskFile>,
    pub devices: Vec<Device>,
    /// Whether a VMM is already running and waits for a snapshot.
    pub has_vmm: bool,
}

impl PreparedVm {
    /// Creates the jail, cgroup, network slot and drives. A failure leaves nothing behind.
    pub fn make(
        context: &VmContext,
        platform: &Platform,
        identity: &HostIdentity,
        spec: &Spec,
        joins: Option<&Slot>,
    ) -> Result<Self> {
        let (HostIdentity { id, uid, domain }, jail, mut devices) = (identity, identity.jail(context), Vec::new());
        context.views.add_domain(id, *uid, domain.clone());
        let drives: Vec<Arc<Drive>> =
            spec.disks.iter().map(|disk| Drive::empty(disk.bytes(), disk.read_only, domain.clone()).into()).collect();
        let expose = |(number, drive): (usize, &Arc<Drive>)| {
            if !platform.ublk {
                return Ok(DiskFile::View(context.views.add_disk(id, number, drive.clone())));
            }
            let device = Device::create(&context.folders, id, drive.clone(), platform.zero_copy)?;
            let file = DiskFile::Device(device.path());
            device.limit_dirty_pages(domain.cgroup.page_cache_mib(spec.memory_mib));
            devices.push(device);
            Ok(file)
        };
        let steps = || {
            if platform.vmm == Vmm::Firecracker {
                tmpfs::make_space_for_jail(&context.folders.vms())?;
            }
            jail.create()?;
            domain.cgroup.create()?;
            domain.cgroup.limit(spec.cpu_count, spec.memory_mib)?;
            let make_slot = || joins.map_or_else(|| Slot::create(*uid), |slot| slot.join(*uid));
            let (slot, files) = std::thread::scope(|scope| {
                // The slot and ublk devices are made in parallel, as they spend their time under different kernel locks.
                let thread = platform.ublk.then(|| scope.spawn(make_slot));
                let files: Result<Vec<_>> = drives.iter().enumerate().map(expose).collect();
                (thread.map_or_else(make_slot, |thread| thread.join().expect("making a slot does not panic")), files)
            });
            Ok((slot?, files?, Console::follow(&jail.console())?))
        };
        let made: Result<_> = steps();
        let (slot, files, console) = made.inspect_err(|_| identity.clean_up(context, &mut devices))?;
        Ok(Self { sizes: spec.sizes(), jail, slot, console, drives, files, devices, has_vmm: false })
    }

    /// Starts Firecracker ahead of its snapshot. QEMU has to wait for the snapshot, since it maps the memory as it
    /// starts.
    pub fn start_vmm_early(&mut self, platform: &Platform, identity: &HostIdentity, spec: &Spec) -> Result<()> {
        if platform.vmm == Vmm::Firecracker {
            self.jail.launch(
                platform,
                &spec.vmm_config(),
                (&identity.domain.cgroup, &self.slot),
                &self.files,
                Source::Later,
            )?;
            self.jail.await_api(&identity.domain.cgroup)?;
            self.has_vmm = true;
        }
        Ok(())
    }
}
