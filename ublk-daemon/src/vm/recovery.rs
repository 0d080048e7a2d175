//! Adopts or removes what an earlier daemon left, and mounts the file systems of a fresh start.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use aenv_proto::daemon::{DIAL_SOCKET, GRPC_SOCKET, SUPPLY_SOCKET};
use aenv_service::threads;

use super::context::{VmContext, open_context};
use super::instance::{self, Vm};
use crate::error::{Context, Result, unless_absent};
use crate::frontend::fuse;
use crate::frontend::ublk::{self, Device};
use crate::ids::VmId;
use crate::isolation::jail::tmpfs;
use crate::settings::Folders;
use crate::storage::fault_domain::FaultDomain;

/// Removes every process, mount, device, udev rule and cgroup of the node. All snapshots stay on disk.
pub fn teardown(folders: &Folders) -> Result<()> {
    // The cache stays as large as it is, and nothing is read through it.
    let (context, _locks) = open_context(folders, u64::MAX, Duration::ZERO)?;
    clear(&context)?;
    context.store.store_all();
    let action = || format!("empty {}", folders.run_dir.display());
    unless_absent(fs::remove_dir_all(folders.private())).context(action)?;
    for socket in [GRPC_SOCKET, DIAL_SOCKET, SUPPLY_SOCKET] {
        unless_absent(fs::remove_file(folders.run_dir.join(socket))).context(action)?;
    }
    Ok(())
}

/// Adopts the VMs in parallel, so that their waits for chunks do not add up.
pub fn adopt_all(context: &VmContext) -> Result<Vec<Vm>> {
    let runtime = tokio::runtime::Handle::current();
    let adopt = |id: VmId| {
        let (_entered, domain) = (runtime.enter(), FaultDomain::new(context.cgroup.child(id.as_str())));
        // A VM that makes the daemon panic must not keep it from ever starting.
        let adopted = threads::catch_panic(|| Vm::adopt(context, &id, &domain).map_err(|error| error.to_string()));
        adopted.and_then(|outcome| outcome).map(Some).or_else(|error| {
            tracing::warn!("cannot adopt VM {id}: {error}");
            // The VM is killed now, or it would see its disk fail once requests are answered again.
            domain.abandon().map(|()| None)
        })
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = vm_ids(context).into_iter().map(|id| scope.spawn(|| adopt(id))).collect();
        threads.into_iter().filter_map(|thread| thread.join().expect("adopting does not panic").transpose()).collect()
    })
}

pub fn mount(context: &VmContext) -> Result<std::os::fd::OwnedFd> {
    let vms = context.folders.vms();
    let action = || format!("create {}", vms.display());
    fs::create_dir_all(context.folders.devices()).and_then(|()| fs::create_dir_all(&vms)).context(action)?;
    tmpfs::mount(&vms)?;
    fuse::mount(&context.cgroup, &context.folders.views())
}

/// Lists every VM of which anything is left. After a reboot, only its top layers are.
fn vm_ids(context: &VmContext) -> HashSet<VmId> {
    [context.folders.vms(), context.folders.tops(), context.cgroup.path().to_owned()]
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| VmId::parse(entry.file_name().to_str()?).ok())
        .collect()
}

/// Removes every VM that is not `kept`.
pub fn sweep(context: &VmContext, kept: impl Fn(&VmId) -> bool) -> Result<()> {
    let orphans: Vec<VmId> = vm_ids(context).into_iter().filter(|id| !kept(id)).collect();
    for id in &orphans {
        context.cgroup.child(id.as_str()).kill()?;
    }
    // Devices go before cgroups, because a VMM cannot exit while it waits for a device that nobody serves.
    for (mut device, vm_id) in Device::all(&context.folders) {
        if !VmId::parse(&vm_id).is_ok_and(|id| kept(&id)) {
            device.delete()?;
        }
    }
    orphans.iter().try_for_each(|id| instance::remove(context, id, &mut Vec::new()))
}

pub fn clear(context: &VmContext) -> Result<()> {
    context.cgroup.kill()?;
    fuse::disconnect(&context.cgroup)?;
    sweep(context, |_| false)?;
    fuse::unmount(&context.folders.views())?;
    fuse::unmount(&context.folders.vms())?;
    ublk::remove_udev_rule(&context.folders)?;
    context.cgroup.remove()
}
