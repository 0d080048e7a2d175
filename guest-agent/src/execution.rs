//! Where, and as whom, a command or a file call takes effect.
//!
//! SDK commands, build steps and interpreter kernels all start through [`ExecContext::spawn`], and file calls get their
//! paths from [`ExecContext::resolve`]. The place is the workload's PID namespace, on the guest's root file system.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::pipe::PipeFlags;
use rustix::process::{Gid, Uid};
use tokio::process::{Child, Command};

use crate::accounts::{AccountError, Accounts, User};
use crate::error::{Context, OsError};
use crate::exhaustion::Leader;
use crate::sandbox::{Settings, Variables};
use crate::{paths, workload};

/// The settings and the account that one request acts with. Making one reads files, and its methods may block too.
pub struct ExecContext {
    pub settings: Arc<Settings>,
    pub accounts: Accounts,
    pub user: User,
}

/// A program to start.
pub struct Program {
    /// The executable, which is looked up on the `PATH` of `environment`.
    pub file: String,
    /// The name that the program sees as its own.
    pub name: String,
    pub arguments: Vec<String>,
    pub environment: Variables,
    pub directory: PathBuf,
    /// The `cgroup.procs` file of a cgroup for the process to join.
    pub cgroup: Option<File>,
}

impl Program {
    pub fn new(name: &str, arguments: &[String], environment: Variables, directory: PathBuf) -> Self {
        Self {
            file: name.to_owned(),
            name: name.to_owned(),
            arguments: arguments.to_vec(),
            environment,
            directory,
            cgroup: None,
        }
    }
}

/// A program's standard streams.
pub enum Streams {
    Separate {
        stdin: Stdio,
        stdout: Stdio,
        stderr: Stdio,
    },
    /// All three are this terminal, which becomes the controlling one.
    Terminal(OwnedFd),
}

impl ExecContext {
    /// `user` is a name or uid with an optional `:group`. `None` means the image's default user.
    pub fn new<E: From<OsError> + From<AccountError>>(settings: Arc<Settings>, user: Option<&str>) -> Result<Self, E> {
        let accounts = Accounts::read()?;
        let user = accounts.user(user.unwrap_or(settings.default_user()))?;
        Ok(Self { settings, accounts, user })
    }

    pub fn as_root(settings: Arc<Settings>) -> Result<Self, OsError> {
        let accounts = Accounts::read()?;
        let user = accounts.user("0").map_err(io::Error::other).context("look up root")?;
        Ok(Self { settings, accounts, user })
    }

    /// Returns the whole environment of a program that sets no variables of its own.
    pub fn environment(&self) -> Variables {
        self.settings.environment(&self.user)
    }

    /// Relative paths and `~` start at the user's home. Only the empty path means the image's working directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = if path.is_empty() { self.settings.workdir().unwrap_or_default() } else { path };
        let path = Path::new(path);
        let mut resolved = PathBuf::new();
        for component in Path::new(&self.user.home).join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::ParentDir => _ = resolved.pop(),
                other => resolved.push(other),
            }
        }
        resolved
    }

    /// Returns the folder in which a command starts. The error is the folder that is missing.
    pub fn working_directory(&self, requested: &str) -> Result<PathBuf, PathBuf> {
        match self.resolve(requested) {
            folder if folder.is_dir() => Ok(folder),
            // The command starts in `/`, because system accounts often have no home and the client named no folder.
            _ if requested.is_empty() && self.settings.workdir().is_none() => Ok("/".into()),
            missing => Err(missing),
        }
    }

    /// Opens a resolved path. `/proc/self` does not resolve for the agent, which is outside the workload's PID
    /// namespace, so this uses the workload's first process instead.
    pub fn open(&self, path: &Path, options: &OpenOptions) -> io::Result<File> {
        options.open(path).or_else(|error| {
            let target = paths::resolve(Path::new("/"), path).unwrap_or_else(|_| path.into());
            let rest = target.strip_prefix("/proc/self").map_err(|_| error)?;
            options.open(Path::new("/proc/1").join(rest))
        })
    }

    /// Returns the reading and the writing end of a pipe that belongs to the user. `echo > /dev/stderr` opens the pipe
    /// anew, which only its owner may do.
    pub fn pipe(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        fchown(&reader, Some(self.user.uid), Some(self.user.gid))?;
        Ok((reader, writer))
    }

    /// Starts a program as the leader of a new session, without the agent's own privileges and settings.
    pub fn spawn(&self, program: Program, streams: Streams) -> io::Result<(Child, Leader)> {
        let Program { file, name, arguments, environment, directory, cgroup } = program;
        let mut command = Command::new(file);
        command.arg0(name).args(arguments).env_clear().envs(environment).current_dir(directory);
        let has_terminal = matches!(streams, Streams::Terminal(_));
        match streams {
            Streams::Separate { stdin, stdout, stderr } => command.stdin(stdin).stdout(stdout).stderr(stderr),
            Streams::Terminal(terminal) => {
                command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal)
            }
        };
        // SAFETY: the closure makes only async-signal-safe system calls. It allocates nothing and takes no lock.
        unsafe { command.pre_exec(after_fork(&self.user, has_terminal, cgroup)) };
        let started = Instant::now();
        let child = workload::spawn(&mut command)?;
        let leader = Leader::new(&child, started);
        Ok((child, leader))
    }
}

/// Returns what the child does between its fork and its exec.
fn after_fork(user: &User, has_terminal: bool, cgroup: Option<File>) -> impl FnMut() -> io::Result<()> + use<> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();

    move || {
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        rustix::io::write(score, b"0")?;
        rustix::process::umask(0o022.into());
        // Handlers end at exec, but an ignored signal stays ignored. `Command` itself restores SIGPIPE.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            // SAFETY: the default disposition runs no code of ours.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        // These change one thread, which after a fork is the whole process.
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        // The kernel checks the rights of whoever opened this file, so it works without the child's own.
        if let Some(members) = &cgroup {
            rustix::io::write(members, b"0")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aenv_proto::guest::ImageSettings;

    use super::*;
    use crate::sandbox::Sandbox;

    #[test]
    fn only_the_empty_path_means_the_working_directory() {
        let sandbox = Sandbox::default();
        sandbox.set_image(ImageSettings { workdir: Some("/app".into()), ..ImageSettings::default() });
        let mut context = ExecContext::as_root(sandbox.settings()).unwrap();
        context.user.home = "/home/ann".into();
        for (path, expected) in [
            ("", "/app"),
            ("a", "/home/ann/a"),
            ("~/a/../b", "/home/ann/b"),
            ("~b", "/home/ann/~b"),
            ("/../etc", "/etc"),
        ] {
            assert_eq!(context.resolve(path), Path::new(expected), "{path:?}");
        }
    }
}
