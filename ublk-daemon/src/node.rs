//! The table of machines, and taking over or clearing away what an earlier daemon left.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::{Console, DIAL_SOCKET, GRPC_SOCKET, SUPPLY_SOCKET};
use parking_lot::Mutex;
use rustix::mount::MountFlags;

use crate::cache::Cache;
use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result, unless_absent};
use crate::fuse::{self, Views, Workers};
use crate::machine::{self, Machine, Site};
use crate::names::{BlobId, VmId};
use crate::owner::Owner;
use crate::platform::Platform;
use crate::record::Spec;
use crate::settings::{Folders, Settings};
use crate::store::Store;
use crate::supply;
use crate::ublk::{self, Device};

const UID_COUNT: u32 = 1 << 16;

pub struct Node {
    pub site: Site,
    pub platform: Platform,
    pub server_uid: u32,
    /// Held by a merge until machines have its result, and by a deletion, so that this is never taken for garbage.
    pub tidying: Mutex<()>,
    first_uid: u32,
    table: Mutex<Table>,
    workers: Arc<Workers>,
    _locks: [File; 2],
}

#[derive(Default)]
struct Table {
    entries: HashMap<VmId, Arc<Entry>>,
    uids: HashSet<u32>,
    next_uid: u32,
}

struct Entry {
    uid: u32,
    owner: Arc<Owner>,
    /// What it is started from.
    blobs: Vec<BlobId>,
    /// Locked while the machine starts, so that a destroy which overtakes the start waits for it.
    starting: Mutex<()>,
    machine: std::sync::OnceLock<Arc<Machine>>,
}

impl Table {
    fn insert(&mut self, id: &VmId, uid: u32, owner: Arc<Owner>, blobs: Vec<BlobId>) -> Arc<Entry> {
        let entry = Arc::new(Entry { uid, owner, blobs, starting: Mutex::default(), machine: Default::default() });
        self.uids.insert(uid);
        self.entries.insert(id.clone(), entry.clone());
        entry
    }

    fn remove(&mut self, id: &VmId) {
        if let Some(entry) = self.entries.remove(id) {
            self.uids.remove(&entry.uid);
        }
    }
}

impl Node {
    pub fn open(settings: Settings) -> Result<Self> {
        let server_uid = match nix::unistd::User::from_name(&settings.server_user) {
            Ok(Some(user)) => user.uid.as_raw(),
            _ => return Err(Error::UnknownUser(settings.server_user)),
        };
        let platform = Platform::probe(&settings)?;
        let host = &platform.description;
        tracing::info!("VMM: {:?} {}, because {}", platform.vmm, host.vmm_version, host.vmm_reason);
        tracing::info!("disks: {}, because {}", host.disks, host.disks_reason);

        let (site, locks) =
            open_site(&settings.folders, settings.cache_mb << 20, Duration::from_secs(settings.fetch_timeout))?;
        // Adopting a machine may need chunks.
        supply::start(site.store.clone(), &site.folders, server_uid)?;
        let mut table = Table::default();
        let workers = match fuse::adopt(&site.cgroup)? {
            Some(connection) => {
                for machine in adopt_all(&site)? {
                    let entry = table.insert(&machine.id, machine.record().uid, machine.owner.clone(), Vec::new());
                    let _ = entry.machine.set(Arc::new(machine));
                }
                tracing::info!("adopted {} machines", table.entries.len());
                let workers = Workers::start(connection, site.views.clone(), true)?;
                sweep(&site, |id| table.entries.contains_key(id))?;
                workers
            }
            None => {
                clear(&site)?;
                Workers::start(mount(&site)?, site.views.clone(), false)?
            }
        };
        site.cgroup.delegate()?;
        if platform.ublk {
            ublk::hide_from_udev(&site.folders)?;
        }
        Ok(Self {
            site,
            platform,
            server_uid,
            tidying: Mutex::default(),
            first_uid: settings.first_uid,
            table: table.into(),
            workers,
            _locks: locks,
        })
    }

    pub fn start(&self, id: &VmId, spec: &Spec) -> Result<Arc<Machine>> {
        let mut table = self.table.lock();
        if table.entries.contains_key(id) {
            return Err(Error::MachineExists(id.clone()));
        }
        // In rotation, so that a uid rests for as long as possible between two tenants.
        let offset = (0..UID_COUNT)
            .map(|step| (table.next_uid + step) % UID_COUNT)
            .find(|offset| !table.uids.contains(&(self.first_uid + offset)))
            .ok_or(Error::NoFreeUid)?;
        table.next_uid = offset + 1;
        let owner = Owner::new(self.site.cgroup.child(id.as_str()));
        let entry = table.insert(id, self.first_uid + offset, owner, spec.blobs());
        let _starting = entry.starting.lock();
        drop(table);

        let machine = Machine::start(&self.site, &self.platform, id, spec, (entry.uid, &entry.owner));
        let machine = machine.inspect_err(|_| self.table.lock().remove(id))?;
        Ok(entry.machine.get_or_init(|| machine.into()).clone())
    }

    pub fn machine(&self, id: &VmId) -> Result<Arc<Machine>> {
        let table = self.table.lock();
        let machine = table.entries.get(id).and_then(|entry| entry.machine.get());
        machine.cloned().ok_or_else(|| Error::UnknownMachine(id.clone()))
    }

    pub fn destroy(&self, id: &VmId) -> Result<Console> {
        let Some(entry) = self.table.lock().entries.get(id).cloned() else { return Ok(Console::default()) };
        // Its start may be waiting for a chunk.
        entry.owner.abandon()?;
        drop(entry.starting.lock());
        let Some(machine) = entry.machine.get() else { return Ok(Console::default()) };
        machine.destroy(&self.site)?;
        self.table.lock().remove(id);
        Ok(machine.last_words())
    }

    pub fn ids(&self) -> Vec<String> {
        self.table.lock().entries.keys().map(VmId::to_string).collect()
    }

    /// Those that have started.
    pub fn machines(&self) -> Vec<Arc<Machine>> {
        self.table.lock().entries.values().filter_map(|entry| entry.machine.get().cloned()).collect()
    }

    /// The stacks of all machines, also of those that are still starting.
    pub fn blobs_in_use(&self) -> HashSet<BlobId> {
        let mut used = HashSet::new();
        for entry in self.table.lock().entries.values() {
            match entry.machine.get() {
                Some(machine) => used.extend(machine.record().stacks().flatten().cloned()),
                None => used.extend(entry.blobs.iter().cloned()),
            }
        }
        used
    }

    /// Before a planned exit: a kernel older than 6.9 cannot send a FUSE request again.
    pub fn drain(&self) {
        self.workers.drain();
    }
}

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
fn adopt_all(site: &Site) -> Result<Vec<Machine>> {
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

fn open_site(folders: &Folders, cache_bytes: u64, fetch_timeout: Duration) -> Result<(Site, [File; 2])> {
    for (folder, mode) in [(&folders.run_dir, 0o755), (&folders.private(), 0o700), (&folders.tops(), 0o700)] {
        let created = DirBuilder::new().recursive(true).mode(mode).create(folder);
        created.context(|| format!("create {}", folder.display()))?;
    }
    let locks = [lock(&folders.run_dir)?, lock(&folders.state_dir)?];
    let site = Site {
        folders: folders.clone(),
        cgroup: Cgroup::of_node(&folders.node_name())?,
        store: Store::open(&folders.store(), Cache::open(&folders.cache(), cache_bytes, fetch_timeout)?)?.into(),
        views: Arc::new(Views::new(folders.views())),
    };
    Ok((site, locks))
}

fn lock(folder: &Path) -> Result<File> {
    let action = || format!("lock {}", folder.display());
    let file = File::open(folder).context(action)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(folder.to_owned())),
        Err(TryLockError::Error(error)) => Err(error).context(action),
    }
}

fn mount(site: &Site) -> Result<std::os::fd::OwnedFd> {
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
fn sweep(site: &Site, kept: impl Fn(&VmId) -> bool) -> Result<()> {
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
    strays.iter().try_for_each(|id| machine::remove(site, id, &mut Vec::new()))
}

fn clear(site: &Site) -> Result<()> {
    site.cgroup.kill()?;
    fuse::disconnect(&site.cgroup)?;
    sweep(site, |_| false)?;
    fuse::unmount(&site.folders.views())?;
    fuse::unmount(&site.folders.machines())?;
    ublk::remove_udev_rule(&site.folders)?;
    site.cgroup.remove()
}
