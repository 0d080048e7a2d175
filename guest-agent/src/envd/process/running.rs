//! One process, from its start to the last byte of its output.
//!
//! Output is never dropped for a reader that is still attached: when its queue is full the agent stops reading, and
//! the process blocks as it would on any full pipe. With no reader attached, output is discarded.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal};
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::launch::{self, Ends, Launched, Output};
use super::messages::{Config, Event, Input, Report, Size, Source, Start};
use crate::child::Channel;
use crate::envd::connect::{self, Frames};
use crate::envd::error::ApiError;
use crate::envd::journal;
use crate::error::Context;
use crate::sandbox::lock;

const CHUNK_BYTES: usize = 32 << 10;
const QUEUED_CHUNKS: usize = 32;
const MAX_READERS: usize = 256;
/// The most that a pipe holds unless root has enlarged it further.
const LEFTOVER_BYTES: usize = 1 << 20;
/// A process stuck in the kernel outlives SIGKILL, and the call should still return.
const REAP_WAIT: Duration = Duration::from_secs(10);

pub struct Process {
    pub pid: u32,
    pub tag: Option<String>,
    pub config: Config,
    /// Held for a whole write, so that concurrent inputs do not interleave.
    input: tokio::sync::Mutex<Option<Arc<Channel>>>,
    terminal: Option<Arc<Channel>>,
    readers: Mutex<Vec<mpsc::Sender<Frames>>>,
    kill_requested: CancellationToken,
    reaped: CancellationToken,
}

impl Process {
    pub fn new(request: Start, Launched { child, ends }: Launched) -> (Self, Child, Vec<Output>) {
        let output = |source, channel| Output { source, channel: Arc::new(channel) };
        let (input, terminal, outputs) = match ends {
            Ends::Pipes { stdin, stdout, stderr } => {
                (stdin.map(Arc::new), None, vec![output(Source::Stdout, stdout), output(Source::Stderr, stderr)])
            }
            Ends::Terminal(master) => {
                let master = output(Source::Pty, master);
                (Some(master.channel.clone()), Some(master.channel.clone()), vec![master])
            }
        };
        let process = Self {
            pid: child.id().expect("the child has not been waited for"),
            tag: request.tag,
            config: request.process,
            input: input.into(),
            terminal,
            readers: Mutex::default(),
            kill_requested: CancellationToken::new(),
            reaped: CancellationToken::new(),
        };
        process.note("process started", &[]);
        (process, child, outputs)
    }

    fn note(&self, message: &str, more: &[(&str, &str)]) {
        let (pid, command) = (self.pid.to_string(), self.config.command());
        journal::note(false, message, &[&[("pid", pid.as_str()), ("command", command.as_str())], more].concat());
    }

    pub fn is_running(&self) -> bool {
        !self.reaped.is_cancelled()
    }

    pub fn check_room(&self) -> Result<(), ApiError> {
        match self.live_readers().len() < MAX_READERS {
            true => Ok(()),
            false => {
                Err(ApiError::Limit { limit: MAX_READERS, what: "readers of a process", remedy: "disconnect one" })
            }
        }
    }

    pub fn attach(&self) -> mpsc::Receiver<Frames> {
        let (reader, source) = open_stream(self.pid);
        lock(&self.readers).push(reader);
        source
    }

    pub async fn write(&self, input: &Input) -> Result<(), ApiError> {
        match (input, &self.terminal) {
            (Input::Pty(_), None) => return Err(ApiError::NoTerminal(self.pid)),
            (Input::Stdin(_), Some(_)) => return Err(ApiError::NoStdin(self.pid)),
            _ => {}
        }
        let bytes = input.decode()?;
        let channel = self.input.lock().await;
        let channel = channel.as_ref().ok_or(ApiError::NoStdin(self.pid))?;
        let written = self.reaped.run_until_cancelled(channel.write_all(&bytes)).await;
        Ok(written
            .unwrap_or(Err(ErrorKind::BrokenPipe.into()))
            .context(format_args!("write to process {}", self.pid))?)
    }

    pub async fn close_stdin(&self) -> Result<(), ApiError> {
        if self.terminal.is_some() {
            return Err(ApiError::NoStdin(self.pid));
        }
        *self.input.lock().await = None;
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<(), ApiError> {
        let terminal = self.terminal.as_ref().ok_or(ApiError::NoTerminal(self.pid))?;
        Ok(launch::set_size(terminal.fd(), size).context("resize the terminal")?)
    }

    /// After SIGKILL this waits until the pid is gone, because clients check straight away.
    pub async fn signal(&self, signal: Signal) -> Result<(), ApiError> {
        self.send(signal).context(format_args!("signal process {}", self.pid))?;
        if signal == Signal::KILL {
            let _ = tokio::time::timeout(REAP_WAIT, self.reaped.cancelled()).await;
        }
        Ok(())
    }

    /// Reaping happens on this same thread, so the pid cannot be reused between the check and the signal.
    fn send(&self, signal: Signal) -> io::Result<()> {
        if signal == Signal::KILL {
            self.kill_requested.cancel();
        }
        match Pid::from_raw(self.pid.cast_signed()) {
            Some(pid) if self.is_running() => Ok(rustix::process::kill_process(pid, signal)?),
            _ => Ok(()),
        }
    }

    /// Returns the frames that end each stream, once all output has been queued.
    ///
    /// After a normal exit that means waiting for descendants to close the pipes. After a kill, or on a terminal, the
    /// stream ends with what has been written so far.
    pub async fn supervise(&self, mut child: Child, outputs: Vec<Output>, deadline: Option<Instant>) -> Frames {
        let stop = CancellationToken::new();
        let wait = async {
            let status = tokio::select! {
                biased;
                status = child.wait() => status,
                () = connect::expiry(deadline) => {
                    let _ = self.send(Signal::KILL);
                    child.wait().await
                }
            };
            self.reaped.cancel();
            if let Ok(Event::End { exit_code, status, .. }) = status.as_ref().map(|status| Event::end(*status)) {
                self.note("process ended", &[("exit_code", &exit_code.to_string()), ("status", &status)]);
            }
            if self.terminal.is_some() || self.kill_requested.is_cancelled() {
                stop.cancel();
            }
            status
        };
        let (status, copied) = tokio::join!(wait, join_all(outputs.into_iter().map(|output| self.copy(output, &stop))));
        match copied.into_iter().collect::<io::Result<()>>().and(status).context("follow the process") {
            Ok(status) => Frames::success(&Report { event: Event::end(status) }),
            Err(error) => Frames::failure(&error.into()),
        }
    }

    async fn copy(&self, Output { source, channel }: Output, stop: &CancellationToken) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        while let Some(read) = stop.run_until_cancelled(channel.read(&mut chunk)).await {
            read?;
            if chunk.is_empty() {
                return Ok(());
            }
            self.publish(source, &chunk).await;
        }
        let mut leftover = 0;
        while leftover < LEFTOVER_BYTES {
            match channel.read_now(&mut chunk) {
                Ok(()) if chunk.is_empty() => return Ok(()),
                Ok(()) => self.publish(source, &chunk).await,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
            leftover += chunk.len();
        }
        if source != Source::Pty {
            // Descendants still hold the pipe, and closing it would kill them with SIGPIPE.
            tokio::spawn(async move {
                while channel.read(&mut chunk).await.is_ok() && !chunk.is_empty() {
                    tokio::task::yield_now().await;
                }
            });
        }
        Ok(())
    }

    async fn publish(&self, source: Source, bytes: &[u8]) {
        let readers = self.live_readers();
        if readers.is_empty() {
            // Nothing else here would ever wait, and a chatty process would keep the only thread to itself.
            return tokio::task::yield_now().await;
        }
        broadcast(readers, Frames::More(connect::message(&Report { event: Event::data(source, bytes) }))).await;
    }

    pub fn live_readers(&self) -> Vec<mpsc::Sender<Frames>> {
        let mut readers = lock(&self.readers);
        readers.retain(|reader| !reader.is_closed());
        readers.clone()
    }
}

/// A reader's queue, holding the event that must come first.
pub fn open_stream(pid: u32) -> (mpsc::Sender<Frames>, mpsc::Receiver<Frames>) {
    let (reader, source) = mpsc::channel(QUEUED_CHUNKS);
    let _ = reader.try_send(Frames::More(connect::message(&Report { event: Event::Start { pid } })));
    (reader, source)
}

pub async fn broadcast(readers: Vec<mpsc::Sender<Frames>>, frames: Frames) {
    join_all(readers.iter().map(|reader| reader.send(frames.clone()))).await;
}
