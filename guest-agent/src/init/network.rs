//! The guest's links, its route out and its name server.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use aenv_proto::guest::{
    AGENT_ADDRESS, AGENT_MAC, DNS_ADDRESS, GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, HOST_MAC, PREFIX_LENGTH,
};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::BUSYBOX;
use crate::error::{Context, OsError};
use crate::system::run_tool;
use crate::uplink;

/// The real network device.
const DEVICE: &str = "uplink";
const RESOLV_CONF: &str = "/etc/resolv.conf";

/// Moves the real device into the [`uplink`] namespace. The workload's `eth0` is a macvlan device on top of it.
pub fn configure() -> Result<(), OsError> {
    ip(&format!("link set eth0 address {AGENT_MAC}"))?;
    ip(&format!("link set eth0 name {DEVICE}"))?;
    ip(&format!("link add link {DEVICE} name eth0 address {GUEST_MAC} type macvlan"))?;
    uplink::create()?;
    configure_uplink()?;

    turn_ipv6_off("eth0")?;
    // As under Docker, any user may ping and listen on any port.
    for (setting, value) in [("ping_group_range", "0 2147483647"), ("ip_unprivileged_port_start", "0")] {
        fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).context(format_args!("set {setting}"))?;
    }
    ip("link set lo up")?;
    ip(&format!("addr add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0"))?;
    ip("link set eth0 up")?;
    ip(&format!("route add default via {HOST_ADDRESS}"))
}

fn configure_uplink() -> Result<(), OsError> {
    let workload = File::open("/proc/self/ns/net").context("open the workload's network namespace")?;
    // Busybox must run where the device is, and can name the device's new namespace only by a process in it.
    let fetch_device = || {
        uplink::enter(&workload).context("enter the workload's network namespace")?;
        ip(&format!("link set {DEVICE} netns {}", std::process::id()))
    };
    let configure = || {
        thread::scope(|scope| scope.spawn(fetch_device).join()).unwrap_or_else(|panic| resume_unwind(panic))?;
        turn_ipv6_off(DEVICE)?;
        ip("link set lo up")?;
        ip(&format!("addr add {AGENT_ADDRESS}/32 dev {DEVICE}"))?;
        ip(&format!("link set {DEVICE} up"))?;
        // All namespaces share one limit on the neighbours that they learn, and the workload may use that up.
        run_tool(BUSYBOX, &["arp", "-i", DEVICE, "-s", &HOST_ADDRESS.to_string(), HOST_MAC])?;
        ip(&format!("route add {HOST_ADDRESS} dev {DEVICE}"))?;
        ip(&format!("route add default via {HOST_ADDRESS}"))
    };
    uplink::within(|| Ok(configure())).context("enter the agent's network namespace")?
}

fn ip(arguments: &str) -> Result<(), OsError> {
    run_tool(BUSYBOX, &Vec::from_iter(["ip"].into_iter().chain(arguments.split(' '))))
}

fn turn_ipv6_off(device: &str) -> Result<(), OsError> {
    match fs::write(format!("/proc/sys/net/ipv6/conf/{device}/disable_ipv6"), "1") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        written => written.context(format_args!("turn IPv6 off on {device}")),
    }
}

/// A `resolv.conf` in memory. As in a container it is mounted over the image's, so a package cannot swap it for a link.
pub struct ResolvConf(OwnedFd);

impl ResolvConf {
    /// Call this before entering the root disk, because it writes into the initramfs.
    pub fn new() -> Result<Self, OsError> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        fs::write(RESOLV_CONF, format!("nameserver {DNS_ADDRESS}\n"))
            .and_then(|()| Ok(Self(open_tree(CWD, RESOLV_CONF, flags)?)))
            .context("make a resolv.conf")
    }

    /// Unlike `mount`, this system call mounts over a symbolic link itself and does not follow it.
    pub fn mount(self) -> Result<(), OsError> {
        if Path::new(RESOLV_CONF).symlink_metadata().is_err() {
            File::create(RESOLV_CONF).context(format_args!("create {RESOLV_CONF}"))?;
        }
        move_mount(&self.0, "", CWD, RESOLV_CONF, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .context(format_args!("mount over {RESOLV_CONF}"))
    }
}
