//! The process of a kernel, whichever protocol it uses.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, chown, fchown};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, ChildStderr, ChildStdout};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::accounts::User;
use crate::error::{Context, OsError};
use crate::execution::{ExecContext, Program, Streams};
use crate::exhaustion::Leader;
use crate::sandbox::Variables;
use crate::system::random_id;

const RUNTIME_FOLDER: &str = "/dev/.aenv";
/// How long the rest of a dying kernel's messages, exit status and log may lag behind the first sign of its death.
pub const EXIT_GRACE: Duration = Duration::from_secs(5);
const LOG_TAIL_BYTES: usize = 8 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the kernel ended ({status})")]
pub struct KernelExit {
    status: String,
    /// The end of what the kernel wrote outside its cells' output.
    pub log: String,
}

pub struct Launch {
    pub context: ExecContext,
    pub environment: Variables,
    pub cwd: PathBuf,
    pub folder: Folder,
}

impl Launch {
    pub fn spawn(self, arguments: &[String], stdin: Stdio) -> Result<(Process, ChildStdout, ChildStderr), OsError> {
        let Self { context, environment, cwd, folder } = self;
        let program = Program::new(&arguments[0], &arguments[1..], environment, cwd.clone());
        let spawned =
            context.spawn(program, Streams::Separate { stdin, stdout: Stdio::piped(), stderr: Stdio::piped() });
        let (mut child, leader) = spawned.context(format_args!("run {} in {}", arguments[0], cwd.display()))?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let (group, user) = (Some(leader.pid), context.user);
        // `echo > /dev/stderr` opens the pipe anew, which only its owner may do.
        let owner = Some(user.uid);
        fchown(&stdout, owner, None).and(fchown(&stderr, owner, None)).context("give the pipes to the user")?;
        let process = Process { child, leader, group, user, folder, log: Default::default(), readers: JoinSet::new() };
        Ok((process, stdout, stderr))
    }
}

pub struct Process {
    child: Child,
    leader: Leader,
    /// The process group. It is `None` once the leader is reaped, when the number is free for reuse.
    group: Option<Pid>,
    pub user: User,
    pub folder: Folder,
    log: watch::Sender<Vec<u8>>,
    /// These end with the process.
    pub readers: JoinSet<()>,
}

impl Process {
    /// Keeps the end of `output`, to explain an unexpected exit.
    pub fn log(&mut self, mut output: impl AsyncRead + Unpin + Send + 'static) {
        // The receiver marks this reader as unfinished.
        let (tail, reading) = (self.log.clone(), self.log.subscribe());
        self.readers.spawn(async move {
            let mut chunk = vec![0; LOG_TAIL_BYTES];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                tail.send_modify(|tail| keep_tail(tail, &chunk[..length]));
            }
            drop(reading);
        });
    }

    pub fn note(&self, text: &str) {
        self.log.send_modify(|tail| keep_tail(tail, text.as_bytes()));
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal_group(&self, signal: Signal) {
        if let Some(group) = self.group {
            let _ = rustix::process::kill_process_group(group, signal);
        }
    }

    /// Waits for the kernel to exit, and then kills the rest of its process group.
    pub async fn exit(&mut self) {
        let _ = self.child.wait().await;
        self.signal_group(Signal::KILL);
        self.group = None;
    }

    /// Ends a kernel that has stopped responding. It is killed unless it exits by itself.
    pub async fn end(&mut self) -> KernelExit {
        if timeout(EXIT_GRACE, self.exit()).await.is_err() {
            self.signal_group(Signal::KILL);
            self.exit().await;
        }
        let exit = self.child.wait().await;
        let was_killed = exit.as_ref().is_ok_and(|exit| exit.signal() == Some(libc::SIGKILL));
        let cause = self.leader.oom_kill(false).filter(|_| was_killed);
        let status = exit.map_or_else(|error| error.to_string(), |exit| exit.to_string());
        let status = cause.map_or_else(|| status.clone(), |cause| format!("{status}; {cause}"));
        let _ = timeout(EXIT_GRACE, self.log.closed()).await;
        KernelExit { status, log: String::from_utf8_lossy(&self.log.borrow()).into_owned() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
    }
}

/// Holds a kernel's code and sockets. It is on a tmpfs, so using it does not block.
pub struct Folder(PathBuf);

impl Folder {
    /// It belongs to root whoever the user is, or that user could make the agent write through a link.
    pub fn new(user: &User) -> Result<Self, OsError> {
        let path = Path::new(RUNTIME_FOLDER).join(random_id()?);
        let make = |path: &Path, mode| DirBuilder::new().recursive(true).mode(mode).create(path);
        make(RUNTIME_FOLDER.as_ref(), 0o711)
            .and_then(|()| make(&path, if user.uid == 0 { 0o700 } else { 0o710 }))
            .and_then(|()| chown(&path, None, Some(user.gid)))
            .context(format_args!("make {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the file's path, which needs no quoting in a shell.
    pub fn write(&self, name: &str, content: &str) -> Result<String, OsError> {
        let path = self.path(name).display().to_string();
        fs::write(&path, content).context(format_args!("write {path}"))?;
        Ok(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn keep_tail(tail: &mut Vec<u8>, more: &[u8]) {
    tail.extend(more);
    tail.drain(..tail.len().saturating_sub(LOG_TAIL_BYTES));
}
