//! One process, from its start to the last byte of its output.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use tokio::process::Child;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::launch::{self, Ends, Launched, Output};
use super::messages::{Config, Event, Input, Report, Size, Source, Start};
use crate::child::Channel;
use crate::envd::connect::{self, Frames};
use crate::envd::error::ApiError;
use crate::envd::journal;
use crate::error::Context;
use crate::shortage::Since;

const CHUNK_BYTES: usize = 32 << 10;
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
    pub backlog: Backlog,
    started: Since,
    kill_requested: CancellationToken,
    reaped: CancellationToken,
}

impl Process {
    pub fn new(request: Start, Launched { child, ends, started }: Launched) -> (Self, Child, Vec<Output>) {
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
            backlog: Backlog::default(),
            started,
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

    pub fn was_killed(&self) -> bool {
        self.kill_requested.is_cancelled()
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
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

    /// Signals the process group. After SIGKILL this waits until the pid is gone, because clients check straight away.
    pub async fn signal(&self, signal: Signal) -> Result<(), ApiError> {
        let group = Pid::from_raw(self.pid.cast_signed()).expect("a child's pid is positive");
        // The leader of a session cannot leave its group, and the number is not reused while the group has members.
        match rustix::process::kill_process_group(group, signal) {
            Ok(()) | Err(Errno::SRCH) => {}
            failed => failed.context(format_args!("signal process {}", self.pid))?,
        }
        if signal == Signal::KILL {
            self.kill_requested.cancel();
            let _ = tokio::time::timeout(REAP_WAIT, self.reaped.cancelled()).await;
        }
        Ok(())
    }

    /// Returns the frames that end each stream, once all output is in the backlog.
    ///
    /// After a normal exit that means waiting for descendants to close the pipes. After a kill, or on a terminal, the
    /// stream ends with what has been written so far.
    pub async fn supervise(&self, mut child: Child, outputs: Vec<Output>, deadline: Option<Instant>) -> Frames {
        let stop = CancellationToken::new();
        let exit = async {
            let status = tokio::select! {
                biased;
                status = child.wait() => status,
                // The leader alone, as on E2B: clients start servers that are meant to outlive the default timeout.
                () = connect::expiry(deadline) => {
                    self.kill_requested.cancel();
                    let _ = child.start_kill();
                    child.wait().await
                }
            };
            self.reaped.cancel();
            let may_have_starved = status.as_ref().is_ok_and(|status| !status.success()) && !self.was_killed();
            let cause = may_have_starved.then(|| self.started.kill()).flatten();
            let end = status.map(|status| Event::end(status, cause));
            if let Ok(Event::End { exit_code, status, .. }) = &end {
                self.note("process ended", &[("exit_code", &exit_code.to_string()), ("status", status)]);
            }
            end
        };
        let mut copying = pin!(join_all(outputs.into_iter().map(|output| self.copy(output, &stop))));
        let cut_short = async {
            self.reaped.cancelled().await;
            if self.terminal.is_none() {
                self.kill_requested.cancelled().await;
            }
            stop.cancel();
        };
        let (end, copied) = tokio::join!(exit, async {
            tokio::select! {
                copied = &mut copying => copied,
                () = cut_short => copying.await,
            }
        });
        match copied.into_iter().collect::<io::Result<()>>().and(end).context("follow the process") {
            Ok(event) => Frames::success(&Report { event }),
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
        self.backlog.add(source, bytes).await;
        // Or a chatty process would keep the only thread to itself.
        tokio::task::yield_now().await;
    }
}
