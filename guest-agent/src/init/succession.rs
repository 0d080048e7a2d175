//! Lets the image's systemd become PID 1 in place of ours, while the agent lives on.
//!
//! The agent's standard input is a socket. A byte on it asks for the change. It closes, as PID 1 execs, or else carries
//! the reason why not.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};

use super::OPEN_FILES;
use crate::error::{Context, OsError};

pub const IMAGE_INIT: &str = "/sbin/init";

/// In PID 1. Returns the agent's end.
pub(super) fn offer() -> Result<UnixStream, OsError> {
    let (mut own, agents) = UnixStream::pair().context("make a socket for the agent")?;
    let wait = move || {
        if own.read_exact(&mut [0]).is_ok() {
            let Err(error) = become_image_init();
            let _ = write!(own, "{error}");
        }
    };
    thread::Builder::new().spawn(wait).context("start a thread")?;
    Ok(agents)
}

/// A thread that execs takes over the process and its id. Every service would inherit what was set for the agent.
fn become_image_init() -> io::Result<Infallible> {
    fs::write("/proc/self/oom_score_adj", "0")?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(OPEN_FILES) })?;
    // On any other terminal, systemd waits for the console to tell its size.
    Err(Command::new(IMAGE_INIT).env_clear().env("TERM", "dumb").exec())
}

/// The agent's end.
pub struct Succession(UnixStream);

impl Succession {
    /// Before the agent starts any program, which would inherit it.
    pub fn from_stdin() -> Result<Self, OsError> {
        let take = || -> io::Result<Self> {
            let socket = io::stdin().as_fd().try_clone_to_owned()?;
            rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
            Ok(Self(socket.into()))
        };
        take().context("take the socket to PID 1")
    }

    pub fn request(mut self) -> Result<(), OsError> {
        let mut reason = String::new();
        self.0
            .write_all(&[1])
            .and_then(|()| self.0.read_to_string(&mut reason))
            .and_then(|length| if length == 0 { Ok(()) } else { Err(io::Error::other(reason)) })
            .context(format_args!("start the image's {IMAGE_INIT}"))
    }
}

/// What is left of our PID 1's work, as a service of systemd's: the guest ends when the agent does.
pub fn watch(agent: Pid) -> Result<(), OsError> {
    // A shutdown sends this to all. Outliving the agent turns a halt, which no VMM notices, into a reset.
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    match rustix::process::pidfd_open(agent, PidfdFlags::empty()) {
        Err(Errno::SRCH) => {}
        opened => {
            let agent = opened.context("watch the agent")?;
            let ended = || rustix::event::poll(&mut [PollFd::new(&agent, PollFlags::IN)], None);
            rustix::io::retry_on_intr(ended).context("wait for the agent")?;
        }
    }
    if let Ok(console) = File::options().write(true).open("/dev/console") {
        let _ = rustix::stdio::dup2_stderr(console);
    }
    super::end_guest("the agent was ended by a process of the guest, or by its shutdown")
}
