//! The guest's link, its route out and its name server.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;

use aenv_proto::guest::{DNS_ADDRESS, GUEST_ADDRESS, HOST_ADDRESS, PREFIX_LENGTH};
use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree};

use super::BUSYBOX;
use crate::error::{Context, OsError};
use crate::machine::run_tool;

const RESOLV_CONF: &str = "/etc/resolv.conf";

pub fn configure() -> Result<(), OsError> {
    match fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1") {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        written => written.context("turn IPv6 off on eth0")?,
    }
    // As under Docker, any user may ping and listen on any port.
    for (setting, value) in [("ping_group_range", "0 2147483647"), ("ip_unprivileged_port_start", "0")] {
        fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).context(format_args!("set {setting}"))?;
    }
    run_tool(BUSYBOX, &["ip", "link", "set", "lo", "up"])?;
    run_tool(BUSYBOX, &["ip", "addr", "add", &format!("{GUEST_ADDRESS}/{PREFIX_LENGTH}"), "dev", "eth0"])?;
    run_tool(BUSYBOX, &["ip", "link", "set", "eth0", "up"])?;
    run_tool(BUSYBOX, &["ip", "route", "add", "default", "via", &HOST_ADDRESS.to_string()])
}

/// A `resolv.conf` in memory. As in a container it is mounted over the image's, so a package cannot swap it for a link.
pub struct ResolvConf(OwnedFd);

impl ResolvConf {
    /// Writes into the initramfs, so it comes before the root disk is entered.
    pub fn new() -> Result<Self, OsError> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        fs::write(RESOLV_CONF, format!("nameserver {DNS_ADDRESS}\n"))
            .and_then(|()| Ok(Self(open_tree(CWD, RESOLV_CONF, flags)?)))
            .context("make a resolv.conf")
    }

    /// Unlike `mount`, this call covers a link itself, wherever that leads.
    pub fn mount(self) -> Result<(), OsError> {
        if Path::new(RESOLV_CONF).symlink_metadata().is_err() {
            File::create(RESOLV_CONF).context(format_args!("create {RESOLV_CONF}"))?;
        }
        move_mount(&self.0, "", CWD, RESOLV_CONF, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .context(format_args!("mount over {RESOLV_CONF}"))
    }
}
