//! Adopts or removes what an earlier daemon left, and mounts the file systems of a fresh start.

use std::collections::HashSet;
use std::fs;

use std::time::Duration;

use aenv_proto::daemon::{DIAL_SOCKET, GRPC_SOCKET, SUPPLY_SOCKET};
use rustix::mount::MountFlags;

use super::context::{Site, open_site};
use super::instance::{self, Machine};
use crate::error::{Context, Result, unless_absent};
use crate::frontend::fuse;
use crate::frontend::ublk::{self, Device};
use crate::ids::VmId;
use crate::settings::Folders;
use crate::storage::fault_domain::Owner;

/// Leaves no process, mount, device, rule or cgroup, and all snapshots on disk.
pub fn teardown(folders: &Folders) -> Result<()> {
    // The cache stays as large as it is, and nothing is read through it.
    let (site, _locks) = open_site(folders, u64::MAX, Duration::ZERO)?;
    clear(&site)?;
    site.store.store_all();
    let action = || format!("empty {}", folders.run_dir.display());
    unless_absent(fs::remove_dir_all(folders.private())).context(action)?;
    for socket in [GRPC_SOCKET, DIAL_SOCKET, SUPPLY_SOCKET] {
        unless_absent(fs::remove_file(folders.run_dir.join(socket))).context(action)?;
    }
    Ok(())
}

/// Side by side, so that their waits for chunks do not add up.
pub fn adopt_all(site: &Site) -> Result<Vec<Machine>> {
    let runtime = tokio::runtime::Handle::current();
    let adopt = |id: VmId| {
        let (_entered, owner) = (runtime.enter(), Owner::new(site.cgroup.child(id.as_str())));
        Machine::adopt(site, &id, &owner).map(Some).or_else(|error| {
            tracing::warn!("giving up machine {id}: {error}");
            // Now, or it would see its disk fail once requests are answered again.
            owner.abandon().map(|()| None)
        })
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = machine_ids(site).into_iter().map(|id| scope.spawn(|| adopt(id))).collect();
        threads.into_iter().filter_map(|thread| thread.join().expect("adopting does not panic").transpose()).collect()
    })
}

pub fn mount(site: &Site) -> Result<std::os::fd::OwnedFd> {
    let machines = site.folders.machines();
    let action = || format!("mount a tmpfs on {}", machines.display());
    fs::create_dir_all(site.folders.devices()).and_then(|()| fs::create_dir_all(&machines)).context(action)?;
    // Huge pages, off unless asked for, would make SEEK_DATA on a saved memory image coarse.
    rustix::mount::mount("aenv", &machines, "tmpfs", MountFlags::NOSUID, c"mode=0700").context(action)?;
    fuse::mount(&site.cgroup, &site.folders.views())
}

/// Every machine of which anything is left. After a reboot that is only its top.
fn machine_ids(site: &Site) -> HashSet<VmId> {
    [site.folders.machines(), site.folders.tops(), site.cgroup.path().to_owned()]
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .filter_map(|entry| VmId::parse(entry.file_name().to_str()?).ok())
        .collect()
}

/// Removes every machine that is not `kept`.
pub fn sweep(site: &Site, kept: impl Fn(&VmId) -> bool) -> Result<()> {
    let strays: Vec<VmId> = machine_ids(site).into_iter().filter(|id| !kept(id)).collect();
    for id in &strays {
        site.cgroup.child(id.as_str()).kill()?;
    }
    // Devices before cgroups: a VMM cannot exit while it waits for a device that nobody serves.
    for (mut device, owner) in Device::all(&site.folders) {
        if !VmId::parse(&owner).is_ok_and(|id| kept(&id)) {
            device.delete()?;
        }
    }
    strays.iter().try_for_each(|id| instance::remove(site, id, &mut Vec::new()))
}

pub fn clear(site: &Site) -> Result<()> {
    site.cgroup.kill()?;
    fuse::disconnect(&site.cgroup)?;
    sweep(site, |_| false)?;
    fuse::unmount(&site.folders.views())?;
    fuse::unmount(&site.folders.machines())?;
    ublk::remove_udev_rule(&site.folders)?;
    site.cgroup.remove()
}
