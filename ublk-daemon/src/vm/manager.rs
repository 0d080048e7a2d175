//! The table of machines.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::Console;
use parking_lot::Mutex;

use super::context::{Site, open_site};
use super::instance::{self, Machine};
use super::prepared::{Identity, Shell};
use super::record::Spec;
use super::recovery::{adopt_all, clear, mount, sweep};
use crate::error::{Error, Result};
use crate::frontend::fuse::{self, Workers};
use crate::frontend::ublk;
use crate::helper::Job;
use crate::ids::{BlobId, VmId};
use crate::platform::Platform;
use crate::settings::Settings;
use crate::storage::fault_domain::Owner;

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
    who: Identity,
    /// What it is started from.
    blobs: Mutex<Vec<BlobId>>,
    /// Locked while the machine starts, so that a destroy which overtakes the start waits for it.
    shell: Mutex<Option<Shell>>,
    machine: std::sync::OnceLock<Arc<Machine>>,
}

impl Table {
    fn insert(&mut self, who: Identity) -> Arc<Entry> {
        let (blobs, shell, machine) = Default::default();
        let entry = Arc::new(Entry { who, blobs, shell, machine });
        self.uids.insert(entry.who.uid);
        self.entries.insert(entry.who.id.clone(), entry.clone());
        entry
    }

    fn remove(&mut self, id: &VmId) {
        if let Some(entry) = self.entries.remove(id) {
            self.uids.remove(&entry.who.uid);
        }
    }
}

impl Node {
    /// Calls `start_supply` with the server's uid as soon as the store is open, because adopting a VM may need chunks.
    pub fn open(settings: Settings, start_supply: impl FnOnce(&Site, u32) -> Result<()>) -> Result<Self> {
        let server_uid = match nix::unistd::User::from_name(&settings.server_user) {
            Ok(Some(user)) => user.uid.as_raw(),
            _ => return Err(Error::UnknownUser(settings.server_user)),
        };
        let platform = Platform::probe(&settings, ublk::has_zero_copy)?;
        let host = &platform.description;
        tracing::info!("VMM: {:?} {}, because {}", platform.vmm, host.vmm_version, host.vmm_reason);
        tracing::info!("disks: {}, because {}", host.disks, host.disks_reason);

        let (site, locks) =
            open_site(&settings.folders, settings.cache_mb << 20, Duration::from_secs(settings.fetch_timeout))?;
        start_supply(&site, server_uid)?;
        let mut table = Table::default();
        let workers = match fuse::adopt(&site.cgroup)? {
            Some(connection) => {
                for machine in adopt_all(&site)? {
                    let who =
                        Identity { id: machine.id.clone(), uid: machine.record().uid, owner: machine.owner.clone() };
                    let _ = table.insert(who).machine.set(Arc::new(machine));
                }
                tracing::info!("adopted {} machines", table.entries.len());
                let workers = Workers::start(connection, site.views.clone(), true)?;
                sweep(&site, |id| table.entries.contains_key(id))?;
                workers
            }
            None => {
                clear(&site)?;
                let workers = Workers::start(mount(&site)?, site.views.clone(), false)?;
                fuse::FirstStatx { path: site.folders.views() }.run(Stdio::null())?;
                workers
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

    pub fn prepare(&self, id: &VmId, spec: &Spec) -> Result<()> {
        self.with_new_entry(id, |entry, kept| {
            let mut shell = Shell::make(&self.site, &self.platform, &entry.who, spec, None)?;
            let started = shell.start_vmm_early(&self.platform, &entry.who, spec);
            started.inspect_err(|_| entry.who.clear_away(&self.site, &mut shell.devices))?;
            *kept = Some(shell);
            Ok(())
        })
    }

    pub fn start(&self, id: &VmId, spec: &Spec) -> Result<Arc<Machine>> {
        let fill = |entry: &Entry, shell: Option<Shell>| {
            *entry.blobs.lock() = spec.blobs();
            let predecessor = spec.predecessor.as_ref().map(|id| self.machine(id)).transpose()?;
            let make =
                || Shell::make(&self.site, &self.platform, &entry.who, spec, predecessor.as_ref().map(|it| &it.slot));
            let machine = Machine::start(&self.site, &self.platform, &entry.who, spec, shell.map_or_else(make, Ok)?)?;
            Ok(entry.machine.get_or_init(|| machine.into()).clone())
        };
        let prepared = self.table.lock().entries.get(id).cloned();
        if let Some(entry) = prepared {
            let mut kept = entry.shell.lock();
            let fits = |shell: &mut Shell| {
                shell.sizes == spec.sizes() && spec.memory().1.is_some() && spec.predecessor.is_none()
            };
            let mut shell = kept.take_if(fits).ok_or_else(|| Error::MachineExists(id.clone()))?;
            if !shell.has_vmm || entry.who.owner.cgroup.process().is_some() {
                return fill(&entry, Some(shell)).inspect_err(|_| self.table.lock().remove(id));
            }
            entry.who.clear_away(&self.site, &mut shell.devices);
            self.table.lock().remove(id);
        }
        self.with_new_entry(id, |entry, _| fill(entry, None))
    }

    /// The entry goes again if `work` fails.
    fn with_new_entry<T>(&self, id: &VmId, work: impl FnOnce(&Entry, &mut Option<Shell>) -> Result<T>) -> Result<T> {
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
        let entry = table.insert(Identity { id: id.clone(), uid: self.first_uid + offset, owner });
        let mut shell = entry.shell.lock();
        drop(table);
        work(&entry, &mut shell).inspect_err(|_| self.table.lock().remove(id))
    }

    pub fn machine(&self, id: &VmId) -> Result<Arc<Machine>> {
        let table = self.table.lock();
        let machine = table.entries.get(id).and_then(|entry| entry.machine.get());
        machine.cloned().ok_or_else(|| Error::UnknownMachine(id.clone()))
    }

    pub fn destroy(&self, id: &VmId) -> Result<Console> {
        let Some(entry) = self.table.lock().entries.get(id).cloned() else { return Ok(Console::default()) };
        // Its start may be waiting for a chunk.
        entry.who.owner.abandon()?;
        let mut kept = entry.shell.lock();
        if let Some(shell) = &mut *kept {
            instance::remove(&self.site, id, &mut shell.devices)?;
            *kept = None;
            self.table.lock().remove(id);
        }
        drop(kept);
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
                None => used.extend(entry.blobs.lock().iter().cloned()),
            }
        }
        used
    }

    /// Before a planned exit: a kernel older than 6.9 cannot send a FUSE request again.
    pub fn drain(&self) {
        self.workers.drain();
    }
}
