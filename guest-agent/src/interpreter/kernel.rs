//! One ipykernel process and the agent's connections to it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::{Child, ChildStderr, ChildStdout};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::jupyter::{Cell, Content, Message};
use super::zmtp;
use crate::accounts::{Accounts, User};
use crate::child::{self, Terminal};
use crate::error::{Context, OsError, blocking};
use crate::machine::random_id;
use crate::sandbox::{Sandbox, Settings};

const LAUNCHER: &str = include_str!("../../python/launcher.py");
const READY_LINE: &[u8] = b"aenv kernel ready";
const RUNTIME_FOLDER: &str = "/dev/.aenv";
/// With the ipc transport, a port number is the suffix of a socket's name.
const SHELL_PORT: u8 = 1;
const IOPUB_PORT: u8 = 2;

/// A start takes a second natively and can take minutes under nested emulation.
const START_LIMIT: Duration = Duration::from_secs(600);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long the rest of a dying kernel's messages, exit status and log may lag behind the first sign of its death.
const LAST_WORDS: Duration = Duration::from_secs(5);
const LOG_TAIL_BYTES: usize = 8 << 10;
const MAX_START_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "the Python kernel did not start. Use the `code-interpreter-v1` template, or an image whose `python3` has \
     ipykernel. Cause: {0}"
)]
pub struct StartError(String);

#[derive(Debug, thiserror::Error)]
#[error("the kernel ended ({status})")]
pub struct Death {
    status: String,
    /// The end of what the kernel wrote to its own standard error.
    pub log: String,
}

pub struct Kernel {
    process: Process,
    shell: OwnedWriteHalf,
    published: mpsc::Receiver<Message>,
    requests: u64,
}

impl Kernel {
    pub async fn start(sandbox: &Sandbox, cwd: &Path) -> Result<Self, StartError> {
        let (settings, cwd) = (sandbox.settings(), cwd.to_owned());
        let spawned = blocking(move || Process::spawn(&settings, &cwd)).await;
        let (mut process, stdout) = spawned.map_err(|error| StartError(error.to_string()))?;
        let died = |death: Death| StartError(format!("{death}\n{}", death.log));
        let started = async {
            let Ok((shell, published)) = process.connect(stdout).await else { return Err(died(process.end().await)) };
            let mut kernel = Self { process, shell, published, requests: 0 };
            kernel.await_subscription(&sandbox.settings()).await.map_err(died)?;
            Ok(kernel)
        };
        timeout(START_LIMIT, started).await.unwrap_or_else(|_| Err(StartError(format!("no answer in {START_LIMIT:?}"))))
    }

    /// A publisher discards messages until it has taken in the subscription, and older kernels do not say when that
    /// is. So empty cells are sent until something comes back.
    async fn await_subscription(&mut self, settings: &Settings) -> Result<(), Death> {
        let probe = Cell { code: "pass".into(), ..Cell::default() };
        loop {
            self.submit(&probe, settings).await?;
            if timeout(PROBE_INTERVAL, self.next()).await.is_ok() {
                break;
            }
        }
        let last = self.submit(&probe, settings).await?;
        while !matches!(self.next().await?, Message { parent, content: Content::Idle } if parent == last) {}
        Ok(())
    }

    /// Returns the id that the cell's messages name as their parent.
    pub async fn submit(&mut self, cell: &Cell, settings: &Settings) -> Result<String, Death> {
        self.requests += 1;
        let id = self.requests.to_string();
        let frames = cell.request(&id, settings.generation, &settings.environment(&self.process.user));
        match zmtp::send(&mut self.shell, &frames.each_ref().map(Vec::as_slice)).await {
            Ok(()) => Ok(id),
            Err(_) => Err(self.process.end().await),
        }
    }

    /// Safe to cancel. All that the kernel sent before it died is delivered first.
    pub async fn next(&mut self) -> Result<Message, Death> {
        let message = tokio::select! {
            biased;
            message = self.published.recv() => message,
            // The socket alone would not tell, because the kernel's forks hold it open.
            () = self.process.exit() => timeout(LAST_WORDS, self.published.recv()).await.ok().flatten(),
        };
        match message {
            Some(message) => Ok(message),
            None => Err(self.process.end().await),
        }
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.process.child.try_wait(), Ok(None))
    }

    /// Reaches the whole group, as a terminal's Ctrl-C does: a kernel inside `os.system` ignores the signal itself.
    pub fn interrupt(&self) {
        self.process.signal_group(Signal::INT);
    }

    pub async fn kill(mut self) {
        self.process.signal_group(Signal::KILL);
        let _ = timeout(LAST_WORDS, self.process.exit()).await;
    }
}

struct Process {
    child: Child,
    /// `None` once the leader is reaped, when the number is free for reuse.
    group: Option<Pid>,
    user: User,
    folder: Folder,
    log: watch::Receiver<Vec<u8>>,
    readers: JoinSet<()>,
}

impl Process {
    fn spawn(settings: &Settings, cwd: &Path) -> Result<(Self, ChildStdout), OsError> {
        let user = Accounts::read()?.user("0").map_err(io::Error::other).context("look up root")?;
        let folder = Folder(Path::new(RUNTIME_FOLDER).join(random_id()?));
        let (launcher, connection) = (folder.0.join("launcher.py"), folder.0.join("connection.json"));
        let addresses = json!({
            "transport": "ipc", "ip": folder.0.join("socket"), "key": "", "signature_scheme": "hmac-sha256",
            "shell_port": SHELL_PORT, "iopub_port": IOPUB_PORT, "stdin_port": 3, "control_port": 4, "hb_port": 5,
        });
        (DirBuilder::new().recursive(true).mode(0o700).create(&folder.0))
            .and_then(|()| fs::write(&launcher, LAUNCHER))
            .and_then(|()| fs::write(&connection, addresses.to_string()))
            .context(format_args!("write to {}", folder.0.display()))?;

        let mut command = child::command("python3", &user, &settings.environment(&user), Terminal::None);
        command.args([launcher, connection]).current_dir(cwd);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context(format_args!("run python3 in {}", cwd.display()))?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let group = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let (tail, log) = watch::channel(Vec::new());
        let mut readers = JoinSet::new();
        readers.spawn(keep_tail(stderr, tail));
        Ok((Self { child, group, user, folder, log, readers }, stdout))
    }

    async fn connect(&mut self, stdout: ChildStdout) -> io::Result<(OwnedWriteHalf, mpsc::Receiver<Message>)> {
        let mut lines = BufReader::new(stdout.take(MAX_START_OUTPUT_BYTES)).split(b'\n');
        while lines.next_segment().await?.ok_or(io::ErrorKind::UnexpectedEof)? != READY_LINE {}

        let mut iopub = self.dial(IOPUB_PORT, "SUB").await?;
        zmtp::subscribe_to_all(&mut iopub).await?;
        let (mut replies, shell) = self.dial(SHELL_PORT, "DEALER").await?.into_split();
        // The launcher publishes what matters of each reply.
        self.readers.spawn(async move { drop(tokio::io::copy(&mut replies, &mut tokio::io::sink()).await) });
        // What a slow client has not taken waits in the kernel's memory, where the OOM killer can reach it.
        let (sender, published) = mpsc::channel(1);
        self.readers.spawn(async move {
            let mut iopub = BufReader::new(iopub);
            while let Ok(message) = zmtp::receive(&mut iopub).await.map(|received| Message::parse(&received))
                && sender.send(message).await.is_ok()
            {}
        });
        Ok((shell, published))
    }

    async fn dial(&self, port: u8, socket_type: &str) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(self.folder.0.join(format!("socket-{port}"))).await?;
        zmtp::handshake(&mut stream, socket_type).await?;
        Ok(stream)
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(group) = self.group {
            let _ = rustix::process::kill_process_group(group, signal);
        }
    }

    /// Waits for the kernel to exit, and takes its workers with it.
    async fn exit(&mut self) {
        let _ = self.child.wait().await;
        self.signal_group(Signal::KILL);
        self.group = None;
    }

    /// For a kernel that has stopped talking: it is killed unless it exits by itself.
    async fn end(&mut self) -> Death {
        if timeout(LAST_WORDS, self.exit()).await.is_err() {
            self.signal_group(Signal::KILL);
            self.exit().await;
        }
        let status = self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let _ = timeout(LAST_WORDS, async { while self.log.changed().await.is_ok() {} }).await;
        Death { status, log: String::from_utf8_lossy(&self.log.borrow()).into_owned() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal_group(Signal::KILL);
    }
}

/// Holds a kernel's launcher and sockets. It is on a tmpfs, so removing it does not block.
struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

async fn keep_tail(mut stderr: ChildStderr, tail: watch::Sender<Vec<u8>>) {
    let mut chunk = vec![0; LOG_TAIL_BYTES];
    while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
        tail.send_modify(|tail| {
            tail.extend(&chunk[..length]);
            tail.drain(..tail.len().saturating_sub(LOG_TAIL_BYTES));
        });
    }
}
