//! The agent's own kernels, for Node and bash, which need no ZeroMQ in the image.
//!
//! A cell's output is the process's standard output and error, so that of its children is caught too. One socket
//! carries requests in, each kernel's in its own form, and [`Event`]s out, as lines of JSON.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as BlockingStream;

use aenv_proto::guest::OWN_BASH;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::to_raw_value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::pipe::Receiver;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::jupyter::{Bundle, Content, Failure, Message};
use super::language::on_path;
use super::process::{Folder, Launch, Process};
use super::variables::{Changes, Dialect};
use super::zmtp::MAX_MESSAGE_BYTES;
use crate::error::{Context, OsError};
use crate::shell::add_missing_shell;

const NODE_KERNEL: &str = include_str!("../../javascript/kernel.js");
const NODE_COMPILER: &str = include_str!("../../javascript/compile.js");
const NODE_RANDOM: &str = include_str!("../../javascript/random.js");
const BASH_KERNEL: &str = include_str!("../../bash/kernel.sh");
const READ_LOGIN_FILES: &str =
    "aenv_cwd=$PWD; . /.aenv/profiles.sh </dev/null\nbuiltin cd \"$aenv_cwd\"; set +e; unset aenv_cwd __aenv_status\n";
/// The most that a pipe can hold unless root raises the system's limit, so one read empties it.
const PIPE_BYTES: usize = 1 << 20;

/// An event of type `display`, `file` or `done`. It is not an enum because a tagged one cannot hold raw JSON.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Event {
    r#type: String,
    /// `display`: a result.
    is_main: bool,
    data: Bundle,
    /// `file`: a result, from a kernel that cannot write JSON strings.
    media_type: String,
    base64: String,
    /// `done`: the end of a cell.
    id: String,
    failure: Option<Failure>,
}

pub struct Link {
    requests: OwnedWriteHalf,
    is_bash: bool,
    /// The text that is sent before the first request.
    preamble: String,
    /// Whether the kernel has been signalled since the last request.
    pub was_signalled: bool,
}

pub fn spawn_node(launch: Launch, language: &str, sender: mpsc::Sender<Message>) -> Result<(Process, Link), OsError> {
    launch.folder.write("compile.js", NODE_COMPILER)?;
    launch.folder.write("random.js", NODE_RANDOM)?;
    let kernel = launch.folder.write("kernel.js", NODE_KERNEL)?;
    // Node cannot move a descriptor, and the cells' children must not inherit the socket as their input.
    let script = format!("exec node --expose-internals {kernel} {language} 3<&0 </dev/null");
    let (process, requests) = spawn(launch, &["/bin/sh", "-c", &script], sender)?;
    Ok((process, Link { requests, is_bash: false, preamble: String::new(), was_signalled: false }))
}

pub fn spawn_bash(
    mut launch: Launch,
    is_login: bool,
    sender: mpsc::Sender<Message>,
) -> Result<(Process, Link), OsError> {
    let login = if is_login { READ_LOGIN_FILES } else { "" };
    let preamble = format!(". {}\n{login}", launch.folder.write("kernel.sh", BASH_KERNEL)?);
    let bash = if on_path("bash", &launch.environment) { "bash" } else { OWN_BASH };
    add_missing_shell(&mut launch.environment);
    let (process, requests) = spawn(launch, &[bash, "--norc", "--noediting", "-i"], sender)?;
    Ok((process, Link { requests, is_bash: true, preamble, was_signalled: false }))
}

fn spawn(launch: Launch, words: &[&str], sender: mpsc::Sender<Message>) -> Result<(Process, OwnedWriteHalf), OsError> {
    let (ours, theirs) = BlockingStream::pair().context("make the kernel's socket")?;
    let arguments: Vec<_> = words.iter().map(ToString::to_string).collect();
    let (mut process, stdout, stderr) = launch.spawn(&arguments, OwnedFd::from(theirs).into())?;
    let connect = || {
        ours.set_nonblocking(true)?;
        let outputs = [Output::new(stdout.into_owned_fd()?, false)?, Output::new(stderr.into_owned_fd()?, true)?];
        io::Result::Ok((UnixStream::from_std(ours)?.into_split(), outputs))
    };
    let ((events, requests), outputs) = connect().context("connect to the kernel")?;
    process.readers.spawn(async move { drop(forward(events, outputs, sender).await) });
    Ok((process, requests))
}

impl Link {
    /// Returns the request, for [`Self::send`]. Bash first runs `reseeding`.
    pub fn prepare(
        &mut self,
        folder: &Folder,
        id: &str,
        code: &str,
        changes: &Changes,
        reseeding: &str,
    ) -> Result<String, OsError> {
        if !self.is_bash {
            let signalled = std::mem::take(&mut self.was_signalled);
            return Ok(format!("{}\n", json!({"id": id, "code": code, "variables": changes, "signalled": signalled})));
        }
        let variables = folder.write("variables", &(Dialect::Shell.code(changes) + reseeding))?;
        let cell = folder.write("cell", code)?;
        // An interrupt makes bash drop the rest of a line, so the next line reports the cell's end.
        let run = format!("builtin . {variables}; builtin . {cell} </dev/null >&251 2>&252\n__aenv_done $? {id}\n");
        Ok(std::mem::take(&mut self.preamble) + &run)
    }

    pub async fn send(&mut self, request: &str) -> io::Result<()> {
        self.requests.write_all(request.as_bytes()).await
    }
}

struct Output {
    pipe: Receiver,
    is_stderr: bool,
    open: bool,
    /// The start of a character whose rest has not been written yet.
    held: Vec<u8>,
}

impl Output {
    fn new(pipe: OwnedFd, is_stderr: bool) -> io::Result<Self> {
        Ok(Self { pipe: Receiver::from_owned_fd(pipe)?, is_stderr, open: true, held: Vec::new() })
    }

    /// Waits for more output. It is safe to cancel.
    async fn next(&mut self) -> Option<Message> {
        self.held.reserve(PIPE_BYTES);
        self.open = matches!(self.pipe.read_buf(&mut self.held).await, Ok(1..));
        self.take(!self.open)
    }

    /// Returns what is in the pipe now, which the runtime may not have noticed yet.
    fn drain(&mut self, is_last: bool) -> Option<Message> {
        self.held.reserve(PIPE_BYTES);
        let _ = rustix::io::read(&self.pipe, rustix::buffer::spare_capacity(&mut self.held));
        self.take(is_last)
    }

    fn take(&mut self, is_last: bool) -> Option<Message> {
        let unfinished = self.held.utf8_chunks().last().filter(|_| !is_last).map_or(0, |chunk| chunk.invalid().len());
        let whole = self.held.len() - unfinished;
        let text = String::from_utf8_lossy(self.held.drain(..whole).as_slice()).into_owned();
        (!text.is_empty()).then(|| Message::orphan(Content::Stream { is_stderr: self.is_stderr, text }))
    }
}

async fn forward(
    events: OwnedReadHalf,
    [mut stdout, mut stderr]: [Output; 2],
    sender: mpsc::Sender<Message>,
) -> Result<(), mpsc::error::SendError<Message>> {
    let mut events = BufReader::new(events).take(MAX_MESSAGE_BYTES);
    let (mut line, mut oversized) = (Vec::new(), false);
    loop {
        let mut messages = Vec::new();
        let mut ended = false;
        tokio::select! {
            message = stdout.next(), if stdout.open => messages.extend(message),
            message = stderr.next(), if stderr.open => messages.extend(message),
            _ = events.read_until(b'\n', &mut line) => {
                let mut reported = Vec::new();
                match (line.ends_with(b"\n"), events.limit()) {
                    (true, _) if std::mem::take(&mut oversized) => reported.push(Message::oversized()),
                    (true, _) => reported = translate(&line),
                    (false, 0) => oversized = true,
                    (false, _) => ended = true,
                }
                line = Vec::new();
                events.set_limit(MAX_MESSAGE_BYTES);
                // Output that was written before the event is delivered before it.
                let is_last = ended || reported.iter().any(|message| matches!(message.content, Content::Idle));
                messages.extend(stdout.drain(is_last).into_iter().chain(stderr.drain(is_last)).chain(reported));
            }
        }
        for message in messages {
            sender.send(message).await?;
        }
        if ended {
            return Ok(());
        }
    }
}

fn translate(line: &[u8]) -> Vec<Message> {
    let content = match serde_json::from_slice::<Event>(line) {
        Ok(Event { r#type, id, failure, .. }) if r#type == "done" => {
            return [Content::Outcome(failure), Content::Idle]
                .map(|content| Message { parent: id.clone(), content })
                .into();
        }
        Ok(Event { r#type, media_type, base64, .. }) if r#type == "file" => file(media_type, &base64),
        Ok(Event { is_main, data, .. }) => Ok(Content::Display { is_main, data }),
        Err(error) => Err(error.into()),
    };
    let unreadable = |error| Content::Unreadable(format!("the kernel sent a malformed result: {error}"));
    vec![Message::orphan(content.unwrap_or_else(unreadable))]
}

/// Decodes a result file. As in Jupyter, JSON stays JSON, text becomes a string, and everything else stays in base64.
fn file(media_type: String, base64: &str) -> Result<Content, axum::BoxError> {
    let value = if media_type.ends_with("json") {
        // A line of the response must not hold the file's own line ends.
        serde_json::from_str(&String::from_utf8(BASE64_STANDARD.decode(base64)?)?.replace(['\n', '\r'], " "))?
    } else if media_type.starts_with("text/") || media_type.ends_with("xml") || media_type.ends_with("javascript") {
        to_raw_value(&String::from_utf8_lossy(&BASE64_STANDARD.decode(base64)?))?
    } else {
        to_raw_value(base64)?
    };
    Ok(Content::Display { is_main: false, data: Bundle::from([(media_type, value)]) })
}
