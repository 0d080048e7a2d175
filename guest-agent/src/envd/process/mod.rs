//! The RPC service `process.Process`.

mod background;
mod backlog;
mod launch;
mod messages;
mod running;
mod stream;
mod table;
mod tree;

use std::sync::Arc;

use aenv_proto::guest::OFFSET_HEADER;
use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderName};
use axum::response::Response;
use futures_util::stream::BoxStream;

use self::messages::{Event, Listing, Report, Select, SendInput, SendSignal, Start, StreamInput, Update};
use self::table::ReadOptions;
pub use self::table::Table;
use super::caller::Caller;
use super::connect::{self, Call, Empty, EventStream, Frames, Timing};
use super::error::ApiError;
use super::{Envd, Shared};
use crate::acks::AckTracker;

pub async fn call(
    State(envd): Shared,
    Path(method): Path<String>,
    Extension(acks): Extension<AckTracker>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let offset = headers.get(OFFSET_HEADER).cloned();
    let with_offset = |mut answer: Response| {
        answer.headers_mut().extend(offset.map(|offset| (HeaderName::from_static(OFFSET_HEADER), offset)));
        answer
    };
    let call = Call::new(headers, body);
    let table = &envd.processes;
    match method.as_str() {
        "Start" => with_offset(connect::stream(start(&envd, call, acks).await)),
        "Connect" => with_offset(connect::stream(attach(&envd, call, acks).await)),
        "Acknowledge" => connect::unary(acknowledge(table, call).await),
        "List" => connect::unary(list(table, call).await),
        "Update" => connect::unary(update(table, call).await),
        "SendInput" => connect::unary(send_input(table, call).await),
        "StreamInput" => connect::single(stream_input(table, call).await),
        "SendSignal" => connect::unary(send_signal(table, call).await),
        "CloseStdin" => connect::unary(close_stdin(table, call).await),
        _ => ApiError::Unimplemented(format!("process.Process/{method}")).into_unary(),
    }
}

fn event_stream(source: BoxStream<'static, Frames>, timing: Timing) -> EventStream {
    EventStream { source, keepalive: connect::message(&Report { event: Event::Keepalive(Empty {}) }), timing }
}

fn read_options(envd: &Envd, call: &Call, acks: AckTracker) -> Result<ReadOptions, ApiError> {
    Ok(ReadOptions { offset: call.number(OFFSET_HEADER)?, branch: envd.sandbox.settings().branch, acks })
}

async fn start(envd: &Envd, mut call: Call, acks: AckTracker) -> Result<EventStream, ApiError> {
    let request: Start = call.read_single().await?;
    let (timing, read_options) = (call.timing()?, read_options(envd, &call, acks)?);
    if read_options.offset.is_some_and(|offset| offset != 0) {
        return Err(ApiError::malformed(format!("{OFFSET_HEADER} must be 0 at a start")));
    }
    let (table, deadline) = (envd.processes.clone(), timing.deadline.clone());
    // All of this is one piece of blocking work, so a client that leaves halfway cannot strand an untracked process.
    let started = Caller::from_headers(&envd.sandbox, &call.headers)?.act(move |context| {
        table.check_capacity()?;
        let launched = launch::launch(&context, &request)?;
        table.adopt(request, launched, deadline, read_options)
    });
    Ok(event_stream(started.await?, timing))
}

async fn attach(envd: &Envd, mut call: Call, acks: AckTracker) -> Result<EventStream, ApiError> {
    let request: Select = call.read_single().await?;
    Ok(event_stream(envd.processes.attach(&request.process, read_options(envd, &call, acks)?)?, call.timing()?))
}

async fn acknowledge(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: Select = call.read_unary().await?;
    let offset =
        call.number(OFFSET_HEADER)?.ok_or_else(|| ApiError::malformed(format!("{OFFSET_HEADER} is missing")))?;
    table.acknowledge(&request.process, offset).map(|()| Empty {})
}

async fn list(table: &Table, mut call: Call) -> Result<Listing, ApiError> {
    call.read_unary::<Empty>().await?;
    Ok(Listing { processes: table.list() })
}

async fn update(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: Update = call.read_unary().await?;
    let process = table.find(&request.process)?;
    if let Some(pty) = request.pty {
        process.resize(pty.size)?;
    }
    Ok(Empty {})
}

async fn send_input(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: SendInput = call.read_unary().await?;
    table.find(&request.process)?.write(&request.input, call.number(OFFSET_HEADER)?).await?;
    Ok(Empty {})
}

async fn stream_input(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let mut target = None;
    while let Some(message) = call.next().await? {
        match (message, &target) {
            (StreamInput::Start { process }, _) => target = Some(table.find(&process)?),
            (StreamInput::Data { input }, Some(process)) => process.write(&input, None).await?,
            (StreamInput::Data { .. }, None) => return Err(ApiError::malformed("data came before start")),
            (StreamInput::Keepalive {}, _) => {}
        }
    }
    Ok(Empty {})
}

async fn send_signal(table: &Arc<Table>, mut call: Call) -> Result<Empty, ApiError> {
    let request: SendSignal = call.read_unary().await?;
    let (table, signal) = (table.clone(), request.signal()?);
    // This runs as a separate task, so that a client's disconnect cannot leave the processes stopped but alive.
    let signalled = tokio::spawn(async move { table.signal(&request.process, signal).await }).await;
    signalled.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
    Ok(Empty {})
}

async fn close_stdin(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: Select = call.read_unary().await?;
    table.find(&request.process)?.close_stdin().await?;
    Ok(Empty {})
}
