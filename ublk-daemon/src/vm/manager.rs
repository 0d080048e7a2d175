//! The table of VMs, through which each is prepared, started, found and destroyed.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon::Console;
use parking_lot::Mutex;

use super::context::{VmContext, open_context};
use super::instance::{self, Vm};
use super::prepared::{HostIdentity, PreparedVm};
use super::record::Spec;
use super::recovery::{adopt_all, clear, mount, sweep};
use crate::error::{Error, Result};
use crate::frontend::fuse::{self, Workers};
use crate::frontend::ublk;
use crate::helper::Job;
use crate::ids::{BlobId, VmId};
use crate::isolation::console;
use crate::platform::Platform;
use crate::settings::Settings;
use crate::storage::fault_domain::FaultDomain;

const UID_COUNT: u32 = 1 << 16;

pub struct VmManager {
    pub context: VmContext,
    pub platform: Platform,
    pub server_uid: u32,
    /// A merge holds this until the VMs use its result, and a deletion holds it too, so that the result is not deleted
    /// as garbage.
    pub maintenance_lock: Mutex<()>,
    first_uid: u32,
    console_dir: Option<PathBuf>,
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
    identity: HostIdentity,
    /// The blobs from which the VM is being started.
    blobs: Mutex<Vec<BlobId>>,
    /// This is locked while the VM starts, so that a destroy which overtakes the start waits for it.
    prepared: Mutex<Option<PreparedVm>>,
    vm: std::sync::OnceLock<Arc<Vm>>,
}

impl Table {
    fn insert(&mut self, identity: HostIdentity) -> Arc<Entry> {
        let (blobs, prepared, vm) = Default::default();
        let entry = Arc::new(Entry { identity, blobs, prepared, vm });
        self.uids.insert(entry.identity.uid);
        self.entries.insert(entry.identity.id.clone(), entry.clone());
        entry
    }

    fn remove(&mut self, id: &VmId) {
        if let Some(entry) = self.entries.remove(id) {
            self.uids.remove(&entry.identity.uid);
        }
    }
}

impl VmManager {
    /// Calls `start_supply` with the server's uid as soon as the store is open, because adopting a VM may need chunks.
    pub fn open(settings: Settings, start_supply: impl FnOnce(&VmContext, u32) -> Result<()>) -> Result<Self> {
        let server_uid = match nix::unistd::User::from_name(&settings.server_user) {
            Ok(Some(user)) => user.uid.as_raw(),
            _ => return Err(Error::UnknownUser(settings.server_user)),
        };
        let platform = Platform::probe(&settings, ublk::has_zero_copy)?;
        let host = &platform.description;
        tracing::info!("VMM: {:?} {}, because {}", platform.vmm, host.vmm_version, host.vmm_reason);
        tracing::info!("disks: {}, because {}", host.disks, host.disks_reason);

        let (context, locks) =
            open_context(&settings.folders, settings.cache_mb << 20, Duration::from_secs(settings.fetch_timeout))?;
        start_supply(&context, server_uid)?;
        let mut table = Table::default();
        let workers = match fuse::adopt(&context.cgroup)? {
            Some(connection) => {
                for vm in adopt_all(&context)? {
                    let identity = HostIdentity { id: vm.id.clone(), uid: vm.record().uid, domain: vm.domain.clone() };
                    let _ = table.insert(identity).vm.set(Arc::new(vm));
                }
                tracing::info!("adopted {} VMs", table.entries.len());
                let workers = Workers::start(connection, context.views.clone(), true)?;
                sweep(&context, |id| table.entries.contains_key(id))?;
                workers
            }
            None => {
                clear(&context)?;
                let workers = Workers::start(mount(&context)?, context.views.clone(), false)?;
                fuse::FirstStatx { path: context.folders.views() }.run()?;
                workers
            }
        };
        context.cgroup.delegate()?;
        if platform.ublk {
            ublk::hide_from_udev(&context.folders)?;
        }
        Ok(Self {
            context,
            platform,
            server_uid,
            maintenance_lock: Mutex::default(),
            first_uid: settings.first_uid,
            console_dir: settings.console_dir,
            table: table.into(),
            workers,
            _locks: locks,
        })
    }

    pub fn prepare(&self, id: &VmId, spec: &Spec) -> Result<()> {
        self.with_new_entry(id, |entry, guard| {
            let mut prepared = PreparedVm::make(&self.context, &self.platform, &entry.identity, spec, None)?;
            let started = prepared.start_vmm_early(&self.platform, &entry.identity, spec);
            started.inspect_err(|_| entry.identity.clean_up(&self.context, &mut prepared.devices))?;
            *guard = Some(prepared);
            Ok(())
        })
    }

    pub fn start(&self, id: &VmId, spec: &Spec) -> Result<Arc<Vm>> {
        let fill = |entry: &Entry, prepared: Option<PreparedVm>| {
            *entry.blobs.lock() = spec.blobs();
            let predecessor = spec.predecessor.as_ref().map(|id| self.vm(id)).transpose()?;
            let make = || {
                PreparedVm::make(
                    &self.context,
                    &self.platform,
                    &entry.identity,
                    spec,
                    predecessor.as_ref().map(|it| &it.slot),
                )
            };
            let vm = Vm::start(&self.context, &self.platform, &entry.identity, spec, prepared.map_or_else(make, Ok)?)?;
            Ok(entry.vm.get_or_init(|| vm.into()).clone())
        };
        let existing = self.table.lock().entries.get(id).cloned();
        if let Some(entry) = existing {
            let mut guard = entry.prepared.lock();
            let fits = |prepared: &mut PreparedVm| {
                prepared.sizes == spec.sizes() && spec.memory().1.is_some() && spec.predecessor.is_none()
            };
            let mut prepared = guard.take_if(fits).ok_or_else(|| Error::VmExists(id.clone()))?;
            if !prepared.has_vmm || entry.identity.domain.cgroup.process().is_some() {
                return fill(&entry, Some(prepared)).inspect_err(|_| self.table.lock().remove(id));
            }
            entry.identity.clean_up(&self.context, &mut prepared.devices);
            self.table.lock().remove(id);
        }
        self.with_new_entry(id, |entry, _| fill(entry, None))
    }

    /// Adds an entry and runs `work` on it. The entry is removed again if `work` fails.
    fn with_new_entry<T>(
        &self,
        id: &VmId,
        work: impl FnOnce(&Entry, &mut Option<PreparedVm>) -> Result<T>,
    ) -> Result<T> {
        let mut table = self.table.lock();
        if table.entries.contains_key(id) {
            return Err(Error::VmExists(id.clone()));
        }
        // Uids are taken in rotation, so that each stays unused for as long as possible between two tenants.
        let offset = (0..UID_COUNT)
            .map(|step| (table.next_uid + step) % UID_COUNT)
            .find(|offset| !table.uids.contains(&(self.first_uid + offset)))
            .ok_or(Error::NoFreeUid)?;
        table.next_uid = offset + 1;
        let domain = FaultDomain::new(self.context.cgroup.child(id.as_str()));
        let entry = table.insert(HostIdentity { id: id.clone(), uid: self.first_uid + offset, domain });
        let mut prepared = entry.prepared.lock();
        drop(table);
        work(&entry, &mut prepared).inspect_err(|_| self.table.lock().remove(id))
    }

    pub fn vm(&self, id: &VmId) -> Result<Arc<Vm>> {
        let table = self.table.lock();
        let vm = table.entries.get(id).and_then(|entry| entry.vm.get());
        vm.cloned().ok_or_else(|| Error::UnknownVm(id.clone()))
    }

    pub fn destroy(&self, id: &VmId) -> Result<Console> {
        let Some(entry) = self.table.lock().entries.get(id).cloned() else { return Ok(Console::default()) };
        let ended_unasked = self.console_dir.is_some() && entry.identity.domain.cgroup.process().is_none();
        // The VM's start may be waiting for a chunk.
        entry.identity.domain.abandon()?;
        let mut guard = entry.prepared.lock();
        if let Some(prepared) = &mut *guard {
            instance::remove(&self.context, id, &mut prepared.devices)?;
            *guard = None;
            self.table.lock().remove(id);
        }
        drop(guard);
        let Some(vm) = entry.vm.get() else { return Ok(Console::default()) };
        vm.destroy(&self.context)?;
        self.table.lock().remove(id);
        let report = vm.exit_report();
        if let Some(folder) = self.console_dir.as_ref().filter(|_| ended_unasked || report != Console::default())
            && let Err(error) = console::save(folder, id, &report, ended_unasked)
        {
            tracing::warn!("cannot keep the console of VM {id} in {}: {error}", folder.display());
        }
        Ok(report)
    }

    pub fn ids(&self) -> Vec<String> {
        self.table.lock().entries.keys().map(VmId::to_string).collect()
    }

    /// Returns the VMs that have started.
    pub fn vms(&self) -> Vec<Arc<Vm>> {
        self.table.lock().entries.values().filter_map(|entry| entry.vm.get().cloned()).collect()
    }

    /// Returns the blobs in the stacks of all VMs, including those that are still starting.
    pub fn blobs_in_use(&self) -> HashSet<BlobId> {
        let mut used = HashSet::new();
        for entry in self.table.lock().entries.values() {
            match entry.vm.get() {
                Some(vm) => used.extend(vm.record().stacks().flatten().cloned()),
                None => used.extend(entry.blobs.lock().iter().cloned()),
            }
        }
        used
    }

    /// Answers the pending FUSE requests before a planned exit, because a kernel older than 6.9 cannot resend them.
    pub fn finish_requests(&self) {
        self.workers.finish_requests();
    }
}
