//! The RPC service `process.Process`.

mod backlog;
mod launch;
mod messages;
mod running;
mod stream;
mod table;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::Response;
use futures_util::stream::BoxStream;

use self::messages::{Event, Listing, Report, Select, SendInput, SendSignal, Start, StreamInput, Update};
pub use self::table::Table;
use super::caller::Claim;
use super::connect::{self, Call, Empty, Feed, Frames, Pace};
use super::error::ApiError;
use super::{Envd, Shared};
use crate::receipts::Receipts;

pub async fn call(
    State(envd): Shared,
    Path(method): Path<String>,
    Extension(receipts): Extension<Receipts>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let call = Call::new(headers, body);
    let table = &envd.processes;
    match method.as_str() {
        "Start" => connect::stream(start(&envd, call, receipts).await),
        "Connect" => connect::stream(attach(table, call, receipts).await),
        "List" => connect::unary(list(table, call).await),
        "Update" => connect::unary(update(table, call).await),
        "SendInput" => connect::unary(send_input(table, call).await),
        "StreamInput" => connect::single(stream_input(table, call).await),
        "SendSignal" => connect::unary(send_signal(table, call).await),
        "CloseStdin" => connect::unary(close_stdin(table, call).await),
        _ => ApiError::Unimplemented(format!("process.Process/{method}")).into_unary(),
    }
}

fn feed(source: BoxStream<'static, Frames>, pace: Pace) -> Feed {
    Feed { source, keepalive: connect::message(&Report { event: Event::Keepalive(Empty {}) }), pace }
}

async fn start(envd: &Envd, mut call: Call, receipts: Receipts) -> Result<Feed, ApiError> {
    let request: Start = call.only().await?;
    let pace = call.pace()?;
    let table = envd.processes.clone();
    // All of this is one piece of blocking work, so a client that leaves halfway cannot strand an untracked process.
    let started = Claim::from_headers(&envd.sandbox, &call.headers)?.act(move |caller| {
        table.check_room()?;
        let launched = launch::launch(&caller, &request)?;
        table.adopt(request, launched, pace.deadline, receipts)
    });
    Ok(feed(started.await?, pace))
}

async fn attach(table: &Table, mut call: Call, receipts: Receipts) -> Result<Feed, ApiError> {
    let request: Select = call.only().await?;
    Ok(feed(table.attach(&request.process, receipts)?, call.pace()?))
}

async fn list(table: &Table, mut call: Call) -> Result<Listing, ApiError> {
    call.whole::<serde::de::IgnoredAny>().await?;
    Ok(Listing { processes: table.list() })
}

async fn update(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: Update = call.whole().await?;
    let process = table.find(&request.process)?;
    if let Some(pty) = request.pty {
        process.resize(pty.size)?;
    }
    Ok(Empty {})
}

async fn send_input(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: SendInput = call.whole().await?;
    table.find(&request.process)?.write(&request.input).await?;
    Ok(Empty {})
}

async fn stream_input(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let mut target = None;
    while let Some(message) = call.next().await? {
        match (message, &target) {
            (StreamInput::Start { process }, _) => target = Some(table.find(&process)?),
            (StreamInput::Data { input }, Some(process)) => process.write(&input).await?,
            (StreamInput::Data { .. }, None) => return Err(ApiError::malformed("data came before start")),
            (StreamInput::Keepalive {}, _) => {}
        }
    }
    Ok(Empty {})
}

async fn send_signal(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: SendSignal = call.whole().await?;
    table.find_group(&request.process)?.signal(request.signal()?).await?;
    Ok(Empty {})
}

async fn close_stdin(table: &Table, mut call: Call) -> Result<Empty, ApiError> {
    let request: Select = call.whole().await?;
    table.find(&request.process)?.close_stdin().await?;
    Ok(Empty {})
}
