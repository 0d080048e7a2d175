//! The PID namespace in which all of a sandbox's programs run.
//!
//! The agent stays outside it, so the workload can neither see the agent nor signal it. The kernel also drops the
//! signals that a namespace's first process has no handler for. That process is ours and only reaps, unless the image's
//! systemd takes its place. `/proc` shows this namespace, so `/proc/self` leads nowhere for the agent.
//!
//! A `u32` is a pid as the workload and its clients know it, and a [`Pid`] is one that the agent can signal.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::sync::OnceLock;

use rustix::process::{Pid, Resource, Rlimit, Signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use tokio::process::{Child, Command};

use crate::error::{Context, OsError};
use crate::init::{self, AGENT, OPEN_FILES};

pub const IMAGE_INIT: &str = "/sbin/init";
/// The argument that makes this program the namespace's first process.
pub const INIT_ROLE: &str = "workload-init";

/// From `linux/nsfs.h`, since Linux 6.11.
const NS_GET_PID_FROM_PIDNS: libc::Ioctl = 0x8004_b706;
const NS_GET_PID_IN_PIDNS: libc::Ioctl = 0x8004_b708;

struct Namespaces {
    agent: File,
    workload: File,
}

/// Unset in unit tests, whose programs run beside them.
static NAMESPACES: OnceLock<Namespaces> = OnceLock::new();

/// Makes the namespace, and returns its first process. When that ends, the kernel kills all others.
pub fn create() -> Result<(Child, Handover), OsError> {
    let create = || -> io::Result<_> {
        let agent = File::open("/proc/self/ns/pid")?;
        let (mut socket, inits) = UnixStream::pair()?;
        // SAFETY: only unsharing the table of descriptors is unsafe.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?;
        let first = Command::new(AGENT).arg0("init").arg(INIT_ROLE).stdin(OwnedFd::from(inits)).spawn();
        start_children_in(&agent)?;
        let first = first?;
        socket.read_exact(&mut [0])?;
        let workload = File::open("/proc/1/ns/pid")?;
        NAMESPACES.get_or_init(|| Namespaces { agent, workload });
        Ok((first, Handover(socket)))
    };
    create().context("make the workload's PID namespace")
}

fn start_children_in(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))?)
}

/// Starts a program in the namespace. As under `docker exec`, its parent's pid is 0 there.
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    let Some(namespaces) = NAMESPACES.get() else { return command.spawn() };
    start_children_in(&namespaces.workload)?;
    let child = command.spawn();
    // This thread cannot start another thread until it has switched back to the agent's namespace.
    start_children_in(&namespaces.agent)?;
    child
}

fn translate(request: libc::Ioctl, pid: i32) -> Option<i32> {
    let Some(namespaces) = NAMESPACES.get() else { return Some(pid) };
    // SAFETY: both requests take a pid by value, and touch no memory.
    let other = unsafe { libc::ioctl(namespaces.workload.as_raw_fd(), request, libc::c_long::from(pid)) };
    (other > 0).then_some(other)
}

/// Returns the pid that the workload sees, or `None` once the process has been reaped.
pub fn pid_inside(pid: Pid) -> Option<u32> {
    translate(NS_GET_PID_IN_PIDNS, pid.as_raw_pid()).map(i32::cast_unsigned)
}

/// Returns both pids of a child that has not been waited for.
pub fn pids_of(child: &Child) -> (Pid, u32) {
    let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    pid.and_then(|pid| Some((pid, pid_inside(pid)?))).expect("a child keeps its pids until it is waited for")
}

/// Does nothing to a process that is gone.
pub fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = translate(NS_GET_PID_FROM_PIDNS, pid.cast_signed()).and_then(Pid::from_raw) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Counts the namespace's processes. The first one counts only if the image's init has taken its place.
pub fn count_programs() -> Result<usize, OsError> {
    let count = || -> io::Result<usize> {
        let is_own_init = fs::read_to_string("/proc/1/cmdline")?.contains(INIT_ROLE);
        let is_process = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().parse::<u32>().is_ok();
        Ok(fs::read_dir("/proc")?.flatten().filter(is_process).count() - usize::from(is_own_init))
    };
    count().context("count the processes")
}

/// The socket to the namespace's first process. Sending a byte asks that process to become systemd. The socket then
/// closes, or returns the reason for a failure.
pub struct Handover(UnixStream);

impl Handover {
    pub fn request(mut self) -> Result<(), OsError> {
        let mut reason = String::new();
        self.0
            .write_all(&[1])
            .and_then(|()| self.0.read_to_string(&mut reason))
            .and_then(|length| if length == 0 { Ok(()) } else { Err(io::Error::other(reason)) })
            .context(format_args!("start the image's {IMAGE_INIT}"))
    }
}

/// Runs as the first process, whose standard input is the other end of the [`Handover`].
pub fn run_init() -> Result<(), OsError> {
    init::mount_own_proc()?;
    let prepare = || -> io::Result<UnixStream> {
        let mut agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        rustix::process::setsid()?;
        rustix::thread::set_name(c"init")?;
        // Rust installs handlers for these two signals, and the kernel delivers a signal to a first process that has a
        // handler.
        set_disposition(libc::SIGSEGV, libc::SIG_DFL);
        set_disposition(libc::SIGBUS, libc::SIG_DFL);
        // The kernel then reaps orphans by itself.
        set_disposition(libc::SIGCHLD, libc::SIG_IGN);
        agent.write_all(&[1]).map(|()| agent)
    };
    let mut agent = prepare().context("become the workload's first process")?;
    if agent.read_exact(&mut [0]).is_ok() {
        let Err(error) = become_image_init();
        set_disposition(libc::SIGCHLD, libc::SIG_IGN);
        let _ = write!(agent, "{error}");
    }
    drop(agent);
    loop {
        std::thread::park();
    }
}

fn set_disposition(signal: i32, disposition: libc::sighandler_t) {
    // SAFETY: callers only ignore a signal or restore its default, which runs no code of ours.
    unsafe { libc::signal(signal, disposition) };
}

/// Replaces this process by the image's init. It first undoes the agent's settings, which every service would inherit.
fn become_image_init() -> io::Result<std::convert::Infallible> {
    fs::write("/proc/self/oom_score_adj", "0")?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(OPEN_FILES) })?;
    set_disposition(libc::SIGCHLD, libc::SIG_DFL);
    // On any other terminal, systemd waits for the console to tell its size.
    Err(std::process::Command::new(IMAGE_INIT).env_clear().env("TERM", "dumb").exec())
}
