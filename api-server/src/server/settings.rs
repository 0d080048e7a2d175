//! Turns the command line and the configuration file into the orchestrator's settings.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use aenv_egress::{Closed, Services};
use aenv_orchestrator::{DiskRate, RegistrySettings, Settings, VmSize};

use super::StartError;
use crate::arguments::Arguments;

pub(super) fn settings(arguments: &Arguments) -> Result<Settings, StartError> {
    let Arguments { state_dir, run_dir, images_dir, cpu_count, memory_mb, disk_mb, max_sandboxes, .. } = arguments;
    let size = VmSize { cpu_count: *cpu_count, memory_mib: *memory_mb, disk_mib: *disk_mb };
    let mut settings =
        Settings::new(state_dir.clone(), run_dir.clone(), images_dir.clone(), size, (*max_sandboxes).into());
    settings.store = arguments.store.clone();
    if arguments.cluster_secret_file.is_some() {
        arguments.store.as_ref().ok_or(StartError::NoStore)?;
        settings.lease = Some(Duration::from_secs(arguments.lease_seconds.into()));
    }
    settings.step_limit = Duration::from_secs(arguments.build_step_timeout.into());
    settings.build_user = arguments.build_user;
    let closed = Closed::new([&arguments.closed[..], &arguments.host_addresses].concat());
    settings.services = Services::new(arguments.open.clone(), closed.clone())?;
    settings.registries = RegistrySettings {
        insecure: arguments.insecure_registry.clone(),
        private: arguments.private_registry.clone(),
        closed,
        mirrors: arguments.registry_mirror.clone(),
        docker_config: arguments.docker_config.clone(),
        ecr_endpoint: std::env::var("AWS_ENDPOINT_URL_ECR").ok().filter(|url| !url.is_empty()),
    };
    settings.volume_bytes = u64::from(arguments.volume_mb) << 20;
    let (cpus, (memory_mib, _)) = (aenv_host::cpu_count(), aenv_host::memory_mib());
    settings.reserve_mib = arguments.reserve_mb.map_or(default_reserve_mib(cpus, memory_mib), u64::from);
    settings.pool_size = arguments.pool_size.map_or(default_pool_size(cpus), usize::from);
    settings.pool_retention = Duration::from_secs(arguments.pool_seconds.into());
    settings.idle_after = Some(Duration::from_secs(arguments.idle_seconds.into())).filter(|time| !time.is_zero());
    let or_zero = |limit: Option<NonZeroU32>| u64::from(limit.map_or(0, NonZeroU32::get));
    settings.disk_rate =
        DiskRate { bytes: or_zero(arguments.disk_rate_mb) << 20, requests: or_zero(arguments.disk_iops) };
    settings.network_rate = NonZeroU64::new(or_zero(arguments.network_rate_mb) << 20);
    Ok(settings)
}

/// The guests on one CPU can touch about 500 MiB in the time that the node needs to notice and stop them.
fn default_reserve_mib(cpus: usize, memory_mib: u64) -> u64 {
    (500 * cpus as u64).min(memory_mib / 10)
}

fn default_pool_size(cpus: usize) -> usize {
    (4 * cpus).max(64)
}

#[test]
fn the_reserve_and_the_pool_grow_with_the_host() {
    for (cpus, memory_gib, expected) in [(2, 24, (1000, 64)), (64, 512, (32_000, 256)), (192, 384, (39_321, 768))] {
        assert_eq!((default_reserve_mib(cpus, memory_gib << 10), default_pool_size(cpus)), expected);
    }
}
