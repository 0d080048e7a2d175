//! PID 1 sets the guest up, starts the agent itself, and then only reaps orphans. The workload has its own PID 1.
//!
//! The servers run in a child process, so that waiting for any orphan here never takes an exit status that they need.

mod container_files;
mod devices;
mod mounts;
mod network;
mod standby;

use std::convert::Infallible;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use aenv_proto::guest::Role;
use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, WaitOptions};
use rustix::system::RebootCommand;

pub use self::mounts::mount_own_proc;
use crate::disk::ROOT_DISK;
use crate::error::{Context, OsError};
use crate::system::{self, run_tool};
use crate::{shell, uplink};

pub const AGENT: &str = "/.aenv/agent";
pub const BUSYBOX: &str = "/.aenv/busybox";
const MODPROBE: &str = "/.aenv/modprobe";
pub const HOSTNAME: &str = "sandbox";

/// Devices appear within milliseconds, or within seconds under emulation on a busy host.
const DEVICE_WAIT: Duration = Duration::from_secs(60);
const DEVICE_POLL: Duration = Duration::from_millis(5);
/// Most containers have this as both their soft and their hard limit.
pub const OPEN_FILES: u64 = 1 << 20;

/// Linux derives these from the size of its memory. A container has those of its host, which is far larger than a guest.
const LARGE_HOST_SETTINGS: [(&str, &str); 5] = [
    ("vm/overcommit_memory", "1"),
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_watches", "1048576"),
    ("fs/epoll/max_user_watches", "1048576"),
    ("kernel/pid_max", "4194304"),
];
/// Free pages on a CPU's own list are never reported to the host. Linux lets those lists grow to an eighth of the memory,
/// and this keeps them to a 256th.
const SHORT_PAGE_LISTS: (&str, &str) = ("vm/percpu_pagelist_high_fraction", "256");

#[derive(Debug, thiserror::Error)]
enum InitError {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error("{0} did not appear within {DEVICE_WAIT:?}; check the VM's virtio devices and the kernel's modules")]
    NoDevice(&'static str),
    #[error("the agent exited with status {0}")]
    AgentExited(i32),
    #[error("the agent was killed by signal {0}")]
    AgentKilled(i32),
}

/// The first process of a container is PID 1 too, but its root is not our initramfs.
pub fn is_first_process() -> bool {
    std::process::id() == 1 && in_initramfs()
}

/// A sandbox's agent makes a PID namespace and replaces `/proc`, so nothing but a guest's init may start one.
pub fn is_agent() -> bool {
    std::os::unix::process::parent_id() == 1 && is_installed_agent()
}

/// A builder formats a disk, so only a guest's init may start one.
pub fn is_builder() -> bool {
    std::os::unix::process::parent_id() == 1 && in_initramfs()
}

pub fn is_workload_init() -> bool {
    std::process::id() == 1 && is_installed_agent()
}

fn is_installed_agent() -> bool {
    std::env::current_exe().is_ok_and(|program| program == Path::new(AGENT))
}

fn in_initramfs() -> bool {
    Path::new(AGENT).exists() && Path::new(mounts::NEW_ROOT).is_dir()
}

pub fn run() -> ! {
    let Err(error) = boot_and_supervise();
    eprintln!("aenv init: {error}");
    // The console is a slow serial port, and a reset discards what it has not sent.
    let _ = rustix::termios::tcdrain(io::stderr());
    let _ = rustix::system::reboot(RebootCommand::Restart);
    // The kernel panics when PID 1 exits, which also ends the guest.
    std::process::exit(1)
}

fn boot_and_supervise() -> Result<Infallible, InitError> {
    rustix::process::umask(0o022.into());
    mounts::kernel_file_systems()?;
    fs::write("/proc/sys/kernel/modprobe", MODPROBE).context("tell the kernel where modprobe is")?;
    run_tool(MODPROBE, &["-a", "virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "macvlan", "tcp_diag"])?;
    wait_for(ROOT_DISK)?;
    wait_for("/sys/class/net/eth0")?;
    network::configure()?;
    shell::install_scripts()?;

    let role = if system::boots_to_standby() { crate::run(standby::wait())? } else { Role::Sandbox };
    let argument = match role {
        Role::Builder => "build",
        Role::Sandbox => {
            enter_image()?;
            "serve"
        }
    };
    reap_until_exit(start_agent(argument)?)
}

fn enter_image() -> Result<(), OsError> {
    let resolv_conf = network::ResolvConf::new()?;
    mounts::enter_root_disk()?;
    devices::make_nodes()?;
    system::set_hostname(HOSTNAME)?;
    for (setting, value) in LARGE_HOST_SETTINGS.into_iter().chain([SHORT_PAGE_LISTS]) {
        fs::write(format!("/proc/sys/{setting}"), value).context(format_args!("set {setting}"))?;
    }
    // These additions can fail, if the image has a file where they need a folder or has no space left. The guest can
    // still run commands then.
    let additions = [
        mounts::temporary_folders(),
        mounts::kernel_modules(),
        crate::additions::complete(HOSTNAME),
        container_files::add(HOSTNAME),
        resolv_conf.mount(),
    ];
    for error in additions.into_iter().filter_map(Result::err) {
        eprintln!("aenv init: {error}");
    }
    Ok(())
}

fn wait_for(device: &'static str) -> Result<(), InitError> {
    let started = Instant::now();
    while !Path::new(device).exists() {
        if started.elapsed() > DEVICE_WAIT {
            return Err(InitError::NoDevice(device));
        }
        thread::sleep(DEVICE_POLL);
    }
    Ok(())
}

fn start_agent(role: &str) -> Result<Pid, OsError> {
    let limit = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, limit).context("raise the limit on open files")?;
    let unlimited = Rlimit { current: None, maximum: None };
    rustix::process::setrlimit(Resource::Nproc, unlimited).context("lift the limit on processes")?;
    // The agent inherits this exemption, and resets it in each of its own children.
    fs::write("/proc/self/oom_score_adj", "-1000").context("exempt the agent from the OOM killer")?;
    let agent = Command::new(AGENT).arg(role).env_clear().stdin(uplink::for_child()?).spawn();
    agent.map(|agent| Pid::from_child(&agent)).context(format_args!("start {AGENT}"))
}

fn reap_until_exit(agent: Pid) -> Result<Infallible, InitError> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == agent => {
                return Err(match status.terminating_signal() {
                    Some(signal) => InitError::AgentKilled(signal),
                    None => InitError::AgentExited(status.exit_status().unwrap_or_default()),
                });
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => Err(errno).context("wait for children")?,
        }
    }
}
