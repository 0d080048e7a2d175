//! The last steps before a VMM's program runs. This is a helper's job, so the process has one thread.
//!
//! The VMM gets its cgroup and its own process, IPC, mount and network namespaces here. Files are bound into its jail
//! only inside that mount namespace, so the host's mount table does not grow with the number of sandboxes.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_proto::daemon::jail::{MEMORY, STATE, STATE_FD};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{Resource, Rlimit};
use rustix::thread::ThreadNameSpaceType;
use serde::{Deserialize, Serialize};

use super::MAX_STATE_BYTES;
use crate::error::{Context, Result};
use crate::helper::{self, Job};
use crate::isolation::cgroup::{Cgroup, MAX_THREADS};
use crate::isolation::network;

/// Firecracker's jailer sets the same limit.
const MAX_FILES: u64 = 2048;
const READ_ONLY: MountFlags =
    MountFlags::BIND.union(MountFlags::RDONLY).union(MountFlags::NOSUID).union(MountFlags::NODEV);

/// Starts a VMM that is not the daemon's child, so that it outlives the daemon.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub(super) cgroup: PathBuf,
    pub(super) network: PathBuf,
    pub(super) console: PathBuf,
    pub(super) root: PathBuf,
    pub(super) binds: Vec<Bind>,
    /// The root and uid to change to. It is absent when the program is Firecracker's jailer, which does that itself.
    pub(super) confine: Option<Confine>,
    pub(super) program: PathBuf,
    pub(super) arguments: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Bind {
    pub source: PathBuf,
    pub name: String,
    pub writable: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Confine {
    pub uid: u32,
    pub pipe_in_state: bool,
}

impl Job for Launch {
    const NAME: &str = "Launch";

    fn work(self) -> Result<()> {
        File::open(&self.network).and_then(|slot| network::enter(&slot)).context(|| "enter the network slot")?;
        limit().context(|| "set the VMM's limits")?;
        if helper::detach(&self.cgroup, libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWIPC)? {
            self.become_vmm()?;
        }
        Ok(())
    }
}

impl Launch {
    /// A failure in here ends up on the console, where the server finds it.
    fn become_vmm(&self) -> Result<Infallible> {
        self.attach_console().context(|| "attach the console")?;
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .context(|| "make the mounts private")?;
        for bind in &self.binds {
            self.bind(bind).context(|| format!("bind {} into the jail", bind.source.display()))?;
        }
        rustix::thread::set_no_new_privs(true).context(|| "give up new privileges")?;
        let mut command = Command::new(&self.program);
        if let Some(confine) = &self.confine {
            self.change_root().context(|| "enter the jail")?;
            if confine.pipe_in_state {
                pipe_in_state().context(|| "pass on the device state")?;
            }
            command.uid(confine.uid).gid(confine.uid);
        }
        Err(command.args(&self.arguments).exec()).context(|| format!("run {}", self.program.display()))
    }

    fn attach_console(&self) -> io::Result<()> {
        let console = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&self.console)?;
        rustix::stdio::dup2_stdout(&console)?;
        Ok(rustix::stdio::dup2_stderr(&console)?)
    }

    fn bind(&self, bind: &Bind) -> io::Result<()> {
        let target = self.root.join(&bind.name);
        mount::mount_bind(&bind.source, &target)?;
        if !bind.writable {
            mount::mount_remount(&target, READ_ONLY, "")?;
        }
        Ok(())
    }

    /// Unlike `chroot`, this leaves no way back: the old root is gone from the namespace.
    fn change_root(&self) -> io::Result<()> {
        mount::mount_bind_recursive(&self.root, &self.root)?;
        rustix::process::chdir(&self.root)?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

/// Mounts a view in the jail of the VMM that already runs in `cgroup`.
#[derive(Serialize, Deserialize)]
pub struct BindMemory {
    pub(super) cgroup: Cgroup,
    pub(super) view: PathBuf,
}

impl Job for BindMemory {
    const NAME: &str = "BindMemory";

    fn work(self) -> Result<()> {
        bind_memory(&self.cgroup, &self.view).context(|| "bind a guest's memory")
    }
}

fn bind_memory(vmm: &Cgroup, view: &Path) -> io::Result<()> {
    let copy = mount::open_tree(CWD, view, OpenTreeFlags::OPEN_TREE_CLONE)?;
    let (_, process) = vmm.process().ok_or_else(|| io::Error::other("the VMM has exited"))?;
    // That makes the jail this process's root and working directory.
    rustix::thread::move_into_thread_name_spaces(process.as_fd(), ThreadNameSpaceType::MOUNT)?;
    mount::move_mount(&copy, "", CWD, MEMORY, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(mount::mount_remount(MEMORY, READ_ONLY, "")?)
}

/// Sets the limits that need no cgroup controller. A VMM has its own uid, so a limit on that uid's processes limits its
/// threads.
fn limit() -> io::Result<()> {
    for (resource, most) in [(Resource::Nproc, MAX_THREADS), (Resource::Nofile, MAX_FILES), (Resource::Core, 0)] {
        rustix::process::setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    // With huge pages, one byte written where a guest has given memory back would cost 2 MiB.
    rustix::thread::disable_transparent_huge_pages(true)?;
    // A host that runs out of memory then ends one sandbox, and neither service.
    std::fs::write("/proc/self/oom_score_adj", "1000")
}

/// Leaves the device state in a pipe, the one kind of descriptor that every QEMU migrates from.
fn pipe_in_state() -> io::Result<()> {
    let (output, input) = rustix::pipe::pipe()?;
    if output.as_raw_fd() != STATE_FD {
        return Err(io::Error::other("a stray descriptor is open"));
    }
    let state = std::fs::read(STATE)?;
    rustix::pipe::fcntl_setpipe_size(&input, state.len().min(MAX_STATE_BYTES as usize))?;
    io::Write::write_all(&mut File::from(input), &state)?;
    let _inherited = output.into_raw_fd();
    Ok(())
}
