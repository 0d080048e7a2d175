//! The network namespace that holds the guest's real network device, and the agent's sockets to the node.
//!
//! The workload's firewall, routes and links belong to another namespace, so they cannot cut the node off. The agent's
//! threads live in the workload's, and come here only to make a socket, which stays where it was made.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::OnceLock;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::{Context, OsError};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

struct Namespaces {
    uplink: File,
    workload: File,
}

/// Unset in unit tests, which have one namespace.
static NAMESPACES: OnceLock<Namespaces> = OnceLock::new();

/// Makes the namespace, with nothing in it.
pub fn create() -> Result<(), OsError> {
    let create = || -> io::Result<()> {
        let workload = File::open(OWN_NAMESPACE)?;
        // SAFETY: only unsharing the table of descriptors is unsafe.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        let uplink = File::open(OWN_NAMESPACE)?;
        enter(&NAMESPACES.get_or_init(|| Namespaces { uplink, workload }).workload)
    };
    create().context("make the agent's network namespace")
}

/// The standard input for a child that will [`inherit`] the namespace.
pub fn for_child() -> Result<Stdio, OsError> {
    let namespace = within(|| File::open(OWN_NAMESPACE));
    namespace.map(Stdio::from).context("pass the agent's network namespace on")
}

pub fn inherit() -> Result<(), OsError> {
    let inherit = || -> io::Result<()> {
        let (uplink, workload) = (io::stdin().as_fd().try_clone_to_owned()?.into(), File::open(OWN_NAMESPACE)?);
        NAMESPACES.get_or_init(|| Namespaces { uplink, workload });
        Ok(rustix::stdio::dup2_stdin(File::open("/dev/null")?)?)
    };
    inherit().context("take the agent's network namespace over")
}

/// Runs `work` with this thread in the namespace.
pub fn within<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let Some(namespaces) = NAMESPACES.get() else { return work() };
    enter(&namespaces.uplink)?;
    let outcome = work();
    enter(&namespaces.workload).expect("root can always return to a namespace that it holds open");
    outcome
}

pub fn enter(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}
