//! A build's commands.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use aenv_proto::guest::{Command, Run, RunEvent, RunKind};
use rustix::process::{Pid, Signal};
use tokio::process::Child;
use tokio::sync::mpsc;

use super::cgroup::Cgroup;
use super::mounts::Mounts;
use crate::channel::{CHUNK_BYTES, Channel, LEFTOVER_BYTES};
use crate::error::{Context, OsError, blocking};
use crate::execution::{ExecContext, Program, Streams};
use crate::shell::{self, BASH};

const MAX_LINE_BYTES: usize = 16 << 10;

pub struct Running {
    kind: RunKind,
    child: Child,
    output: Channel,
    cgroup: Option<Cgroup>,
    mounts: Mounts,
}

impl Running {
    pub fn start(request: Run, context: &ExecContext, workdir: PathBuf) -> Result<Self, OsError> {
        let Run { command, kind, variables, mounts, user: _ } = request;
        let (mounts, mut environment) = (Mounts::make(mounts, &workdir)?, context.environment());
        environment.extend(variables);
        if kind == RunKind::Ready {
            shell::add_ready_tools(&mut environment);
        }
        let mut program = match command {
            Command::Script(text) => {
                let mut program = Program::new(BASH, &["-l".into(), "-c".into(), text], environment, workdir);
                shell::adapt(&mut program);
                program
            }
            Command::Program(words) => {
                if kind == RunKind::Start {
                    shell::add_missing_shell(&mut environment);
                }
                let (name, arguments) = words.split_first().map_or(("", &[][..]), |(name, rest)| (name, rest));
                Program::new(name, arguments, environment, workdir)
            }
        };
        let action = format!("start {}", program.name);
        let start = || {
            let (reader, writer) = context.pipe()?;
            let streams =
                Streams::Separate { stdin: Stdio::null(), stdout: writer.try_clone()?.into(), stderr: writer.into() };
            let (cgroup, members) = (kind == RunKind::Step).then(Cgroup::create).transpose()?.unzip();
            program.cgroup = members;
            let (output, (child, _)) = (Channel::new(reader)?, context.spawn(program, streams)?);
            io::Result::Ok(Self { kind, output, child, cgroup, mounts })
        };
        start().context(action)
    }

    /// A closed `events` means that the host has hung up. After a failure, the events end with its reason and no exit.
    pub async fn follow(mut self, events: mpsc::Sender<RunEvent>) {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let last = match self.report(&mut chunk, &events).await {
            Ok(code) => RunEvent::Exit(code),
            Err(error) => RunEvent::Output(format!("aenv: cannot follow the command: {error}\n")),
        };
        let _ = events.send(last).await;
        Arc::new(self.output).discard();
    }

    async fn report(&mut self, chunk: &mut Vec<u8>, events: &mpsc::Sender<RunEvent>) -> io::Result<i32> {
        let mut lines = Lines::default();
        let send = async |text: String| {
            if !text.is_empty() {
                let _ = events.send(RunEvent::Output(text)).await;
            }
            // Once the host has disconnected, nothing else here waits, so a process with much output would monopolize
            // the runtime's only thread.
            tokio::task::yield_now().await;
        };
        let (mut pipe_open, mut dies_with_host) = (true, self.kind != RunKind::Start);
        let status = loop {
            tokio::select! {
                biased;
                status = self.child.wait() => break status?,
                () = events.closed(), if dies_with_host => {
                    dies_with_host = false;
                    if let Some(leader) = self.child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
                        let _ = rustix::process::kill_process_group(leader, Signal::KILL);
                    }
                }
                read = self.output.read(chunk), if pipe_open => {
                    pipe_open = read.is_ok() && !chunk.is_empty();
                    if !events.is_closed() {
                        send(lines.push(chunk)).await;
                    } else {
                        tokio::task::yield_now().await;
                    }
                }
            }
        };
        if let Some(cgroup) = self.cgroup.take() {
            cgroup.kill().await?;
            let mounts = std::mem::take(&mut self.mounts);
            blocking(move || mounts.remove()).await?;
        }
        let mut leftover = 0;
        while leftover < LEFTOVER_BYTES && self.output.read_now(chunk).is_ok() && !chunk.is_empty() {
            leftover += chunk.len();
            send(lines.push(chunk)).await;
        }
        send(lines.finish()).await;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
    }
}

/// Holds back a line until it is whole or too long.
#[derive(Default)]
struct Lines(Vec<u8>);

impl Lines {
    fn push(&mut self, bytes: &[u8]) -> String {
        self.0.extend_from_slice(bytes);
        let mut end = self.0.iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
        if self.0.len() - end > MAX_LINE_BYTES {
            // The last character may be unfinished.
            end = self.0.len() - self.0[end..].utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        }
        let text = String::from_utf8_lossy(&self.0[..end]).into_owned();
        self.0.drain(..end);
        text
    }

    fn finish(self) -> String {
        String::from_utf8_lossy(&self.0).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_cut_between_lines_or_else_between_characters() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(b"a\n\nb"), "a\n\n");
        assert_eq!(lines.push(b"c"), "");
        let long = "x".repeat(MAX_LINE_BYTES);
        assert_eq!(lines.push(&[long.as_bytes(), b"\xc3"].concat()), format!("bc{long}"));
        assert_eq!(lines.push(b"\xa9"), "");
        assert_eq!(lines.finish(), "é");
    }
}
