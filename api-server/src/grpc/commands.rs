//! Commands, run through the agent's process service: Connect RPC with the JSON codec.

use std::future::ready;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aenv_orchestrator::{Node, Team};
use aenv_proto::connect;
use aenv_proto::guest::{OFFSET_HEADER, Protocol};
use aenv_proto::public::command_event::Event;
use aenv_proto::public::exec_request::Input;
use aenv_proto::public::{AttachRequest, Command, CommandEvent, ExecRequest, TerminalSize};
use axum::body::{Body, Bytes};
use axum::http::request::Builder;
use axum::http::{Method, header};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};

use super::guest::{self, Guest, garbled};
use super::reports::Reports;
use super::{Answer, MessageStream, from_task};

/// How long a start or a kill is waited for once the caller has left.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);
/// The node kills a command at its timeout, since older agents end only the leader. The agent's own timeout is this
/// much later, and is for a command whose call has been cut.
const AGENTS_DELAY: Duration = Duration::from_secs(2);

/// What a caller sends to a running command.
enum CommandInput {
    Data(Bytes),
    Resize(PtySize),
}

/// The size of a terminal, as the agent takes it.
#[derive(Clone, Copy, Serialize)]
struct PtySize {
    cols: NonZeroU16,
    rows: NonZeroU16,
}

impl TryFrom<TerminalSize> for PtySize {
    type Error = Status;

    fn try_from(TerminalSize { columns, rows }: TerminalSize) -> Answer<Self> {
        let checked = |number: u32| {
            let number = u16::try_from(number).ok().and_then(NonZeroU16::new);
            number.ok_or_else(|| Status::invalid_argument("a terminal's columns and rows must be from 1 to 65535"))
        };
        Ok(Self { cols: checked(columns)?, rows: checked(rows)? })
    }
}

pub async fn run(node: &Arc<Node>, team: &Team, command: Command) -> Answer<MessageStream<CommandEvent>> {
    let input = (!command.stdin.is_empty()).then(|| stream::empty().boxed());
    launch(node, team, command, input).await
}

pub async fn exec(
    node: &Arc<Node>,
    team: &Team,
    mut requests: Streaming<ExecRequest>,
) -> Answer<MessageStream<CommandEvent>> {
    let Some(ExecRequest { input: Some(Input::Start(command)) }) = requests.message().await? else {
        return Err(Status::invalid_argument("the first message must be `start`"));
    };
    let has_terminal = command.terminal.is_some();
    let input = requests.map(move |request| match request?.input {
        Some(Input::Stdin(data)) => Ok(CommandInput::Data(data)),
        Some(Input::Resize(size)) if has_terminal => size.try_into().map(CommandInput::Resize),
        Some(Input::Resize(_)) => Err(Status::invalid_argument("`resize` needs a command that has a `terminal`")),
        Some(Input::Start(_)) | None => {
            Err(Status::invalid_argument("each message after the first must be `stdin` or `resize`"))
        }
    });
    launch(node, team, command, Some(input.boxed())).await
}

pub async fn attach(node: &Arc<Node>, team: &Team, request: AttachRequest) -> Answer<MessageStream<CommandEvent>> {
    let mut guest = Guest::find(node, team, &request.sandbox_id).await?;
    let call = with_offset(&guest, stream_call(&guest, "Connect"), request.offset)?;
    let explain = guest.explainer();
    let messages = from_task(1, async move |events| {
        let follow = async {
            let (pid, reports) = open(&mut guest, call, json!({"process": {"pid": request.pid}})).await?;
            relay(pid, reports, &events).await
        };
        tokio::select! {
            outcome = follow => outcome,
            () = events.closed() => Err(left()),
        }
    });
    Ok(messages.map_err(explain).boxed())
}

fn stream_call(guest: &Guest, method: &str) -> Builder {
    let request = guest.request(Method::POST, &format!("/process.Process/{method}"));
    request.header(header::CONTENT_TYPE, connect::STREAM_TYPE)
}

fn with_offset(guest: &Guest, call: Builder, offset: u64) -> Answer<Builder> {
    match guest.protocol() {
        Protocol::RELEASED => Err(Status::failed_precondition(
            "this guest is from an older snapshot, and has no `resumable` commands; start a sandbox from a template",
        )),
        _ => Ok(call.header(OFFSET_HEADER, offset)),
    }
}

/// Returns the command's pid, and what follows that.
async fn open(guest: &mut Guest, call: Builder, message: Value) -> Answer<(u32, Reports)> {
    let frame = connect::encode(connect::MESSAGE, message.to_string().as_bytes());
    let mut reports = Reports::new(Body::new(guest.send(call, frame.into()).await?));
    match reports.next().await? {
        Event::Pid(pid) => Ok((pid, reports)),
        _ => Err(garbled("the first event is not the start")),
    }
}

/// `input` follows the command's own. Without it the command reads /dev/null.
async fn launch(
    node: &Arc<Node>,
    team: &Team,
    command: Command,
    input: Option<MessageStream<CommandInput>>,
) -> Answer<MessageStream<CommandEvent>> {
    let (program, arguments) = match (command.shell.as_str(), command.argv.as_slice()) {
        ("", [program, arguments @ ..]) => (program.as_str(), json!(arguments)),
        (text, []) if !text.is_empty() => ("/bin/bash", json!(["-l", "-c", text])),
        _ => return Err(Status::invalid_argument("a command has either `shell` or `argv`")),
    };
    let process = json!({"cmd": program, "args": arguments, "envs": command.env, "cwd": command.cwd});
    let pty = command.terminal.map(PtySize::try_from).transpose()?.map(|size| json!({"size": size}));
    let has_terminal = pty.is_some();
    let message = json!({"process": process, "pty": pty, "stdin": input.is_some(), "timeoutKillsGroup": true});

    let mut guest = Guest::find(node, team, &command.sandbox_id).await?;
    let limit = (command.timeout_seconds != 0).then(|| Duration::from_secs(command.timeout_seconds.into()));
    let mut request = stream_call(&guest, "Start")
        .header(header::AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(command.user + ":")))
        .header("connect-timeout-ms", limit.map_or(0, |limit| (limit + AGENTS_DELAY).as_millis() as u64));
    if command.resumable {
        request = with_offset(&guest, request, 0)?;
    }
    let input = input.map(|later| stream::once(ready(Ok(CommandInput::Data(command.stdin)))).chain(later).boxed());

    let explain = guest.explainer();
    let events = from_task(1, async move |events| {
        // If the caller leaves now, the pid is still needed for the kill.
        let given_up = async {
            events.closed().await;
            tokio::time::sleep(CLEANUP_TIMEOUT).await;
        };
        let (pid, reports) = tokio::select! {
            started = open(&mut guest, request, message) => started?,
            () = given_up => return Err(left()),
        };
        let (has_input, expiry) = (AtomicBool::new(false), OptionFuture::from(limit.map(tokio::time::sleep)));
        let sending =
            send_input(guest.another(), pid, has_terminal, input).map_ok(|()| has_input.store(true, Ordering::Relaxed));
        let outcome = tokio::select! {
            biased;
            Err(failure) = sending => Err(failure),
            Some(()) = expiry => Err(Status::deadline_exceeded("the command ran past its timeout_seconds")),
            outcome = relay(pid, reports, &events) => outcome,
            () = events.closed() => Err(left()),
        };
        let lives_on = command.resumable && has_input.into_inner();
        // Nobody is left to hear if this fails.
        if outcome.as_ref().is_err_and(|failure| failure.code() == Code::DeadlineExceeded || !lives_on) {
            let kill = json!({"process": {"pid": pid}, "signal": "SIGNAL_SIGKILL"});
            let _ = timeout(CLEANUP_TIMEOUT, call(&mut guest.another(), "SendSignal", kill)).await;
        }
        outcome
    });
    Ok(events.map_err(explain).boxed())
}

fn left() -> Status {
    Status::cancelled("the caller has left")
}

/// Succeeds only once the exit has been passed on.
async fn relay(pid: u32, mut reports: Reports, events: &mpsc::Sender<CommandEvent>) -> Answer<()> {
    let mut event = Event::Pid(pid);
    loop {
        let is_last = matches!(event, Event::Exit(_));
        events.send(CommandEvent { event: Some(event) }).await.map_err(|_| left())?;
        if is_last {
            return Ok(());
        }
        event = reports.next().await?;
        if matches!(event, Event::Pid(_)) {
            return Err(garbled("the command started twice"));
        }
    }
}

/// As with a pipe, it is no failure that a command ends or closes its input before it has read it all.
async fn send_input(
    mut guest: Guest,
    pid: u32,
    has_terminal: bool,
    input: Option<MessageStream<CommandInput>>,
) -> Answer<()> {
    let Some(mut input) = input else { return Ok(()) };
    let is_taken = |outcome: Answer<()>| match outcome {
        Ok(()) => Ok(true),
        Err(status) if status.code() == Code::NotFound => Ok(false),
        Err(status) if status.code() == Code::Internal && status.message().to_lowercase().contains("broken pipe") => {
            Ok(false)
        }
        Err(status) => Err(status),
    };
    let mut is_open = true;
    while let Some(next) = input.try_next().await? {
        let (method, message) = match next {
            CommandInput::Data(data) if data.is_empty() => continue,
            CommandInput::Data(data) => {
                let target = if has_terminal { "pty" } else { "stdin" };
                ("SendInput", json!({"process": {"pid": pid}, "input": {target: BASE64_STANDARD.encode(data)}}))
            }
            CommandInput::Resize(size) => ("Update", json!({"process": {"pid": pid}, "pty": {"size": size}})),
        };
        is_open = is_open && is_taken(call(&mut guest, method, message).await)?;
    }
    if is_open && !has_terminal {
        is_taken(call(&mut guest, "CloseStdin", json!({"process": {"pid": pid}})).await)?;
    }
    Ok(())
}

async fn call(guest: &mut Guest, method: &str, message: Value) -> Answer<()> {
    let request = guest.request(Method::POST, &format!("/process.Process/{method}"));
    let answer =
        guest.send(request.header(header::CONTENT_TYPE, "application/json"), message.to_string().into()).await?;
    guest::whole(answer).await.map(drop)
}
