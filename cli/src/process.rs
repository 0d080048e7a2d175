//! A client of a sandbox's process service, which speaks Connect RPC with the JSON codec.

use std::collections::BTreeMap;

use aenv_proto::connect::{self, Decoder, Frame, FrameDecoder};
use aenv_proto::guest::OFFSET_HEADER;
use aenv_proto::signals;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BytesMut;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::api::{Api, Sandbox, send, short_body};
use crate::error::{Error, Result};

/// The agent sends 32 KiB of output in a frame. The limit is needed because a guest may have replaced its agent.
const MAX_FRAME: usize = 4 << 20;

#[derive(Clone)]
pub struct Envd {
    client: Client,
    url: String,
    sandbox: Sandbox,
    /// The client of the control API, or `None` if the guest is reached without a node.
    node: Option<Api>,
}

#[derive(Clone, Copy)]
pub struct TerminalSize {
    pub columns: u16,
    pub rows: u16,
}

/// What to run with `/bin/bash`.
#[derive(Default)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub terminal: Option<TerminalSize>,
    pub stdin: bool,
    /// Whether the client stops waiting for the process when its sandbox is paused.
    pub ends_at_pause: bool,
}

pub enum Event {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The exit status. As in a shell, a signal counts as 128 plus its number.
    Exit(i32),
}

pub struct Process {
    pub pid: u64,
    /// Whether the guest's agent supports stream offsets. The agent in an older snapshot does not.
    pub has_offsets: bool,
    response: Response,
    decoder: FrameDecoder,
    buffer: BytesMut,
}

impl Launch {
    /// Runs a shell script in a login shell, as the SDKs do.
    pub fn script(text: &str) -> Self {
        Self { arguments: ["-l", "-c", text].map(str::to_owned).into(), ..Self::default() }
    }
}

impl TerminalSize {
    fn json(self) -> Value {
        json!({"size": {"cols": self.columns, "rows": self.rows}})
    }
}

impl Envd {
    pub fn new(client: Client, url: String, sandbox: Sandbox) -> Self {
        Self { client, url, sandbox, node: None }
    }

    pub fn on(self, node: Api) -> Self {
        Self { node: Some(node), ..self }
    }

    pub async fn is_paused(&self) -> Result<bool> {
        let Some(node) = &self.node else { return Ok(false) };
        node.is_paused(&self.sandbox.id).await
    }

    pub async fn start(&self, launch: Launch) -> Result<Process> {
        self.launch(launch, None).await
    }

    /// Starts a process whose output the guest keeps until the client acknowledges it.
    pub async fn start_resumable(&self, launch: Launch, tag: &str) -> Result<Process> {
        self.launch(launch, Some(tag)).await
    }

    async fn launch(&self, launch: Launch, tag: Option<&str>) -> Result<Process> {
        let config = json!({"cmd": "/bin/bash", "args": launch.arguments, "envs": launch.env, "cwd": launch.cwd});
        let pty = launch.terminal.map(TerminalSize::json);
        let mut request = self.request("Start", tag.map(|_| 0));
        if let Some(user) = launch.user {
            request = request.basic_auth(user, Some(""));
        }
        Process::open(request, json!({"process": config, "pty": pty, "stdin": launch.stdin, "tag": tag})).await
    }

    pub async fn connect(&self, selector: &Value, offset: u64) -> Result<Process> {
        Process::open(self.request("Connect", Some(offset)), json!({"process": selector})).await
    }

    /// Runs a shell script to its end and returns what it printed. Any status but 0 is an error.
    pub async fn run(&self, script: &str) -> Result<String> {
        self.complete(Launch::script(script)).await
    }

    pub async fn complete(&self, launch: Launch) -> Result<String> {
        let command = launch.arguments.last().cloned().unwrap_or_default();
        let mut process = self.start(launch).await?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match process.next().await? {
                Event::Stdout(data) => stdout.extend(data),
                Event::Stderr(data) => stderr.extend(data),
                Event::Exit(status) => {
                    // Read to the end, so that the connection can be used again.
                    while let Ok(Some(_)) = process.response.chunk().await {}
                    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                    return match status {
                        0 => Ok(text(&stdout)),
                        _ => Err(Error::Command { command, status, stderr: text(&stderr) }),
                    };
                }
            }
        }
    }

    /// Builds the request message of `SendInput`.
    pub fn input(selector: &Value, to_terminal: bool, data: &[u8]) -> Value {
        json!({"process": selector, "input": {if to_terminal { "pty" } else { "stdin" }: BASE64_STANDARD.encode(data)}})
    }

    pub async fn send_input(&self, pid: u64, to_terminal: bool, data: &[u8]) -> Result<()> {
        self.call("SendInput", Self::input(&json!({"pid": pid}), to_terminal, data), None).await
    }

    pub async fn close_stdin(&self, pid: u64) -> Result<()> {
        self.call("CloseStdin", json!({"process": {"pid": pid}}), None).await
    }

    pub async fn resize(&self, pid: u64, size: TerminalSize) -> Result<()> {
        self.call("Update", json!({"process": {"pid": pid}, "pty": size.json()}), None).await
    }

    pub async fn kill(&self, pid: u64) -> Result<()> {
        self.call("SendSignal", json!({"process": {"pid": pid}, "signal": "SIGNAL_SIGKILL"}), None).await
    }

    pub async fn call(&self, method: &str, message: Value, offset: Option<u64>) -> Result<()> {
        short_body(send(self.request(method, offset).json(&message)).await?).await.map(drop)
    }

    fn request(&self, method: &str, offset: Option<u64>) -> RequestBuilder {
        let request = self.rpc(&format!("process.Process/{method}"));
        offset.into_iter().fold(request, |request, offset| request.header(OFFSET_HEADER, offset))
    }

    pub(crate) fn rpc(&self, path: &str) -> RequestBuilder {
        self.route(Method::POST, path).header("connect-protocol-version", "1")
    }

    /// Builds a request to the guest that carries the sandbox's access token.
    pub fn route(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, format!("{}/{path}", self.url))
            .header("e2b-sandbox-id", &self.sandbox.id)
            .header("x-access-token", &self.sandbox.token)
    }
}

impl Event {
    /// Parses an event, and returns `None` for a keepalive.
    pub fn of(event: &Value) -> Result<Option<Self>> {
        if let Some(end) = event.get("end") {
            let signal = end["status"].as_str().and_then(signals::signal_in);
            // The JSON codec omits an exit code of zero.
            let code = end["exitCode"].as_i64().unwrap_or(0) as i32;
            return Ok(Some(Self::Exit(signal.map_or(code, |signal| 128 + signal))));
        }
        let data = |name: &str| event["data"][name].as_str().map(|text| BASE64_STANDARD.decode(text));
        match (data("stdout").or_else(|| data("pty")), data("stderr")) {
            (Some(Ok(data)), _) => Ok(Some(Self::Stdout(data))),
            (_, Some(Ok(data))) => Ok(Some(Self::Stderr(data))),
            (None, None) => Ok(None),
            _ => Err(Error::Garbled),
        }
    }
}

impl Process {
    async fn open(request: RequestBuilder, message: Value) -> Result<Self> {
        let frame = connect::encode(connect::MESSAGE, message.to_string().as_bytes());
        let response = send(request.header("content-type", connect::STREAM_TYPE).body(frame)).await?;
        let has_offsets = response.headers().contains_key(OFFSET_HEADER);
        let decoder = FrameDecoder::new(MAX_FRAME);
        let mut process = Self { pid: 0, has_offsets, response, decoder, buffer: BytesMut::new() };
        process.pid = serde_json::from_value(process.message().await?["start"]["pid"].take())?;
        Ok(process)
    }

    pub async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = Event::of(&self.message().await?)? {
                return Ok(event);
            }
        }
    }

    /// Returns the next event. The end of the stream is an error, because a healthy stream reports the process's exit
    /// first.
    pub async fn message(&mut self) -> Result<Value> {
        let frame = self.frame().await?;
        let mut message: BTreeMap<String, Value> = serde_json::from_slice(frame.payload())?;
        if !frame.is_end_of_stream() {
            return message.remove("event").filter(Value::is_object).ok_or(Error::Garbled);
        }
        let error = message.remove("error").unwrap_or_default();
        let message = error["message"].as_str().ok_or(Error::Garbled)?.to_owned();
        Err(if error["code"] == "unavailable" { Error::Cut(message) } else { Error::Refused { status: 200, message } })
    }

    async fn frame(&mut self) -> Result<Frame> {
        loop {
            if let Some(frame) = self.decoder.decode(&mut self.buffer).map_err(|_| Error::Garbled)? {
                return Ok(frame);
            }
            self.buffer.extend_from_slice(&self.response.chunk().await.ok().flatten().ok_or(Error::Lost)?);
        }
    }
}
