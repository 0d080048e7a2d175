//! What an operator has chosen for a node.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use aenv_egress::Services;

use crate::model::VmSize;
use crate::storage::RegistrySettings;
use crate::templates::BuildUser;
use crate::vm::DiskRate;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Must exist. It gets the catalog.
    pub state_dir: PathBuf,
    /// The daemon's.
    pub run_dir: PathBuf,
    /// Each folder in it is an OCI image layout, and becomes the template of that name.
    pub images_dir: PathBuf,
    pub size: VmSize,
    pub max_sandboxes: usize,
    /// A bucket's URL or a folder. By default, one in the state folder.
    pub store: Option<String>,
    pub registries: RegistrySettings,
    /// The time limit for a build's step, if the build names none.
    pub step_limit: Duration,
    pub build_user: BuildUser,
    /// What guests may reach beside public addresses.
    pub services: Services,
    /// The most that one volume may hold.
    pub volume_bytes: u64,
    /// No sandbox starts while the host has less memory available.
    pub reserve_mib: u64,
    /// The rate limit on each disk of a sandbox.
    pub disk_rate: DiskRate,
    /// Bytes a second on the connections that a guest opens.
    pub network_rate: Option<NonZeroU64>,
    /// The most VMs that are made ahead of creates.
    pub pool_size: usize,
    /// How long the pool is kept ready for a burst like the last one.
    pub pool_retention: Duration,
    /// When an idle sandbox gives its memory back. Without this it does so only while the host is short of it.
    pub idle_after: Option<Duration>,
    /// Makes it one of a cluster, whose other nodes take it for dead after so long without a sign in the store.
    pub lease: Option<Duration>,
}

impl Settings {
    pub fn new(state_dir: PathBuf, run_dir: PathBuf, images_dir: PathBuf, size: VmSize, max_sandboxes: usize) -> Self {
        let (store, registries, services) = Default::default();
        let step_limit = Duration::from_secs(1800);
        Self {
            state_dir,
            run_dir,
            images_dir,
            size,
            max_sandboxes,
            store,
            registries,
            step_limit,
            build_user: BuildUser::default(),
            services,
            volume_bytes: 100 << 30,
            reserve_mib: 0,
            disk_rate: DiskRate::default(),
            network_rate: None,
            pool_size: 0,
            pool_retention: Duration::ZERO,
            idle_after: None,
            lease: None,
        }
    }
}
