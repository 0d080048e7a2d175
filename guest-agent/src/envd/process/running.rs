//! One process, from its start to the last byte of its output.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::io::Errno;
use rustix::process::Signal;
use tokio::process::Child;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::launch::{self, Channels, Launched, Output};
use super::messages::{Config, Event, Input, Report, Size, Source, Start};
use super::tree::{self, REAP_WAIT, Remaining, Survivor};
use crate::channel::{CHUNK_BYTES, Channel, LEFTOVER_BYTES};
use crate::envd::connect::Frames;
use crate::envd::deadline::Deadline;
use crate::envd::error::ApiError;
use crate::envd::process_log;
use crate::error::{Context, blocking};
use crate::exhaustion::{self, Leader};
use crate::workload;

/// What a shell exits with when its child was killed.
const KILLED_CHILD: i32 = 128 + libc::SIGKILL;

pub struct Process {
    pub tag: Option<String>,
    pub config: Config,
    /// This is held for a whole write, so that concurrent inputs do not interleave.
    input: tokio::sync::Mutex<InputState>,
    terminal: Option<Arc<Channel>>,
    pub backlog: Backlog,
    pub branch: u64,
    leader: Leader,
    timeout_kills_group: bool,
    /// How long the streams wait for descendants, once the leader has exited.
    linger: Duration,
    killed: AtomicBool,
    /// After this is cancelled, the streams end with the leader's exit even if descendants hold them open.
    cut_short: CancellationToken,
    reaped: CancellationToken,
}

struct InputState {
    channel: Option<Arc<Channel>>,
    written: u64,
}

impl Process {
    pub fn new(request: Start, Launched { child, channels, leader, branch }: Launched) -> (Self, Child, Vec<Output>) {
        let output = |source, channel| Output { source, channel: Arc::new(channel) };
        let (input, terminal, outputs) = match channels {
            Channels::Pipes { stdin, stdout, stderr } => {
                (stdin.map(Arc::new), None, vec![output(Source::Stdout, stdout), output(Source::Stderr, stderr)])
            }
            Channels::Terminal(master) => {
                let master = output(Source::Pty, master);
                (Some(master.channel.clone()), Some(master.channel.clone()), vec![master])
            }
        };
        let process = Self {
            tag: request.tag,
            config: request.process,
            input: InputState { channel: input, written: 0 }.into(),
            terminal,
            backlog: Backlog::default(),
            branch,
            leader,
            timeout_kills_group: request.timeout_kills_group,
            linger: request.linger_ms.map_or(Duration::MAX, |linger| Duration::from_millis(linger.into())),
            killed: false.into(),
            cut_short: CancellationToken::new(),
            reaped: CancellationToken::new(),
        };
        process.note("process started", &[]);
        (process, child, outputs)
    }

    pub fn pid(&self) -> u32 {
        self.leader.session
    }

    fn note(&self, message: &str, more: &[(&str, &str)]) {
        let (pid, command) = (self.pid().to_string(), self.config.command());
        process_log::note(false, message, &[&[("pid", pid.as_str()), ("command", command.as_str())], more].concat());
    }

    pub fn is_running(&self) -> bool {
        !self.reaped.is_cancelled()
    }

    pub fn was_killed(&self) -> bool {
        self.killed.load(Ordering::Relaxed)
    }

    pub fn has_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    /// Writes to the process's input. `offset` is the position of `input` in the whole input, so a client can send it
    /// again and the part already written is skipped.
    pub async fn write(&self, input: &Input, offset: Option<u64>) -> Result<(), ApiError> {
        match (input, &self.terminal) {
            (Input::Pty(_), None) => return Err(ApiError::NoTerminal(self.pid())),
            (Input::Stdin(_), Some(_)) => return Err(ApiError::NoStdin(self.pid())),
            _ => {}
        }
        let bytes = input.decode()?;
        let InputState { channel, written } = &mut *self.input.lock().await;
        let channel = channel.as_ref().ok_or(ApiError::NoStdin(self.pid()))?;
        let gap = || ApiError::malformed(format!("the input goes on at offset {written}, and not later"));
        let repeated = written.checked_sub(offset.unwrap_or(*written)).ok_or_else(gap)?;
        let rest = bytes.get(repeated as usize..).unwrap_or_default();
        let written = self.reaped.run_until_cancelled(channel.write_all(rest, written)).await;
        Ok(written
            .unwrap_or(Err(ErrorKind::BrokenPipe.into()))
            .context(format_args!("write to process {}", self.pid()))?)
    }

    pub async fn close_stdin(&self) -> Result<(), ApiError> {
        if self.terminal.is_some() {
            return Err(ApiError::NoStdin(self.pid()));
        }
        self.input.lock().await.channel = None;
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<(), ApiError> {
        let terminal = self.terminal.as_ref().ok_or(ApiError::NoTerminal(self.pid()))?;
        Ok(launch::set_size(terminal.fd(), size).context("resize the terminal")?)
    }

    /// Signals the process group. After SIGKILL this waits until its processes are gone, as clients check straight away.
    pub async fn signal(&self, signal: Signal) -> Result<(), ApiError> {
        if signal != Signal::KILL {
            return self.signal_group(signal);
        }
        let jobs = self.kill().await?;
        self.cut_short.cancel();
        let leader = tokio::time::timeout(REAP_WAIT, self.reaped.cancelled());
        let _ = tokio::join!(leader, blocking(move || tree::wait_until_gone(&jobs)));
        Ok(())
    }

    fn signal_group(&self, signal: Signal) -> Result<(), ApiError> {
        // The leader of a session cannot leave its group, and the number is not reused while the group has members.
        match rustix::process::kill_process_group(self.leader.pid, signal) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            failed => Ok(failed.context(format_args!("signal process {}", self.pid()))?),
        }
    }

    /// Kills the process group, and descendants with a group of their own, as under `timeout`. Jobs survive if they
    /// have left the session or belong to a terminal. Returns the jobs that it has signalled.
    async fn kill(&self) -> Result<Vec<Survivor>, ApiError> {
        let (mut jobs, session) = (self.end_foreground(false).await, self.pid());
        jobs.retain(|job| job.session == session && !self.has_terminal());
        let signalled = jobs.clone();
        blocking(move || tree::signal_all(&signalled, Signal::KILL)).await;
        self.signal_group(Signal::KILL).map(|()| jobs)
    }

    async fn end_foreground(&self, spare_listeners: bool) -> Vec<Survivor> {
        self.killed.store(true, Ordering::Relaxed);
        let (session, runs, script) = (self.pid(), self.is_running(), self.config.command());
        let Remaining { survivors, pipes } =
            blocking(move || tree::end_foreground(session, runs, &script, spare_listeners)).await;
        pipes.into_iter().flat_map(Channel::new).for_each(|pipe| Arc::new(pipe).discard());
        survivors
    }

    /// Ends the command at its timeout, and returns the processes that survive.
    async fn time_out(&self) -> Vec<Survivor> {
        self.note("process timed out", &[]);
        let survivors = match self.timeout_kills_group {
            true => {
                let jobs = self.kill().await.unwrap_or_default();
                blocking(move || tree::wait_until_gone(&jobs)).await;
                Vec::new()
            }
            false => self.end_foreground(true).await,
        };
        // This covers a workload that has unmounted /proc.
        if self.is_running() {
            workload::signal(self.pid(), Signal::KILL);
        }
        survivors
    }

    /// Returns the frames that end each stream, once all output is in the backlog, and what a timeout has spared.
    ///
    /// After a normal exit that means waiting for descendants to close the pipes. After a kill or a timeout, or on a
    /// terminal, the stream ends with what has been written so far.
    pub async fn supervise(&self, child: Child, outputs: Vec<Output>, deadline: Deadline) -> (Frames, Vec<Survivor>) {
        let mut ending = pin!(self.follow(child, outputs));
        tokio::select! {
            biased;
            ending = &mut ending => (ending, Vec::new()),
            () = deadline.passed() => {
                let survivors = self.time_out().await;
                self.cut_short.cancel();
                (ending.await, survivors)
            }
        }
    }

    async fn follow(&self, mut child: Child, outputs: Vec<Output>) -> Frames {
        let stop = CancellationToken::new();
        let exit = async {
            let status = child.wait().await;
            self.reaped.cancel();
            status.map(|status| self.conclude(status))
        };
        let mut copying = pin!(join_all(outputs.into_iter().map(|output| self.copy(output, &stop))));
        let cut_short = async {
            self.reaped.cancelled().await;
            if self.terminal.is_none() {
                let _ = tokio::time::timeout(self.linger, self.cut_short.cancelled()).await;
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

    fn conclude(&self, status: ExitStatus) -> Event {
        exhaustion::check_disk();
        let may_be_oom = !status.success() && !self.was_killed();
        let cause = may_be_oom.then(|| self.leader.oom_kill(status.code() == Some(KILLED_CHILD))).flatten();
        let end = Event::end(status, cause);
        if let Event::End { exit_code, status, .. } = &end {
            self.note("process ended", &[("exit_code", &exit_code.to_string()), ("status", status)]);
        }
        end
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
            channel.discard();
        }
        Ok(())
    }

    async fn publish(&self, source: Source, bytes: &[u8]) {
        self.backlog.add(source, bytes).await;
        // Without this, a verbose process would keep the runtime's only thread to itself.
        tokio::task::yield_now().await;
    }
}
