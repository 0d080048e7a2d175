//! The process service's messages, in protobuf's JSON form.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use aenv_proto::signals;
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::envd::connect::Empty;
use crate::envd::error::ApiError;
use crate::sandbox::Variables;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Variables,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

impl Config {
    /// Returns the command line for people to read. The words are not quoted.
    pub fn command(&self) -> String {
        self.args.iter().fold(self.cmd.clone(), |line, word| line + " " + word)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    /// Absent means a pipe, which is what clients from before this field expect.
    pub stdin: Option<bool>,
    /// The timeout acts as a kill does, and spares no background job and no listener.
    #[serde(default)]
    pub timeout_kills_group: bool,
    /// How long after the leader's exit the stream ends, even if descendants still hold its output open.
    pub linger_ms: Option<u32>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pid(pid) => write!(out, "the pid {pid}"),
            Self::Tag(tag) => write!(out, "the tag {tag:?}"),
        }
    }
}

#[derive(Deserialize)]
pub struct Select {
    pub process: Selector,
}

#[derive(Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    /// Protobuf's JSON form allows either alphabet, padded or not.
    pub fn decode(&self) -> Result<Vec<u8>, ApiError> {
        const LENIENT: GeneralPurposeConfig =
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        const STANDARD: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, LENIENT);
        const URL_SAFE: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::URL_SAFE, LENIENT);
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        STANDARD.decode(text).or_else(|_| URL_SAFE.decode(text)).map_err(ApiError::malformed)
    }
}

#[derive(Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    signal: Value,
}

impl SendSignal {
    pub fn signal(&self) -> Result<Signal, ApiError> {
        match &self.signal {
            signal if signal == "SIGNAL_SIGKILL" || signal == 9 => Ok(Signal::KILL),
            signal if signal == "SIGNAL_SIGTERM" || signal == 15 => Ok(Signal::TERM),
            other => Err(ApiError::malformed(format!("the signal {other} is neither SIGKILL nor SIGTERM"))),
        }
    }
}

#[derive(Serialize)]
pub struct Listing {
    pub processes: Vec<Listed>,
}

#[derive(Serialize)]
pub struct Listed {
    pub config: Config,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Stdout,
    Stderr,
    Pty,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Data {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Event {
    Start {
        pid: u32,
    },
    Data(Data),
    End {
        exit_code: i32,
        exited: bool,
        status: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    Keepalive(Empty),
}

#[derive(Serialize)]
pub struct Report {
    pub event: Event,
}

impl Event {
    pub fn data(source: Source, bytes: &[u8]) -> Self {
        let text = BASE64_STANDARD.encode(bytes);
        Self::Data(match source {
            Source::Stdout => Data::Stdout(text),
            Source::Stderr => Data::Stderr(text),
            Source::Pty => Data::Pty(text),
        })
    }

    pub fn end(exit: ExitStatus, cause: Option<String>) -> Self {
        let status = match exit.code() {
            Some(code) => format!("exit status {code}"),
            None => signals::status(exit.signal().unwrap_or_default()),
        };
        let error =
            (!exit.success()).then(|| cause.map_or_else(|| status.clone(), |cause| format!("{status}; {cause}")));
        Self::End { exit_code: exit.code().unwrap_or(-1), exited: exit.code().is_some(), status, error }
    }
}
