//! Directory watches, streamed or polled.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::watched_tree::{Event, Watch, WatchedTree};
use crate::envd::Envd;
use crate::envd::caller::Caller;
use crate::envd::connect::{self, Call, Empty, EventStream, Frames};
use crate::envd::error::ApiError;
use crate::error::{Context, blocking};
use crate::sandbox::lock;
use crate::system::random_id;

const QUEUED_EVENTS: usize = 64;

/// The polled watches. Each holds an inotify instance, so the kernel's limit on those bounds them.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, Polled>>);

struct Polled {
    watcher: Arc<Watcher>,
    _collector: AbortOnDropHandle<()>,
}

struct Watcher {
    inotify: AsyncFd<Arc<OwnedFd>>,
    tree: Mutex<WatchedTree>,
}

impl Watcher {
    async fn open(envd: &Envd, headers: &HeaderMap, request: Watch) -> Result<Arc<Self>, ApiError> {
        let caller = Caller::from_headers(&envd.sandbox, headers)?;
        let tree = caller.act(move |context| WatchedTree::open(context, &request)).await?;
        // SAFETY: an `OwnedFd` behind an `Arc` stays open and unchanged for as long as this clone is held.
        let inotify = unsafe { AsyncFd::register_with_interest(tree.inotify.clone(), Interest::READABLE) };
        let inotify = inotify.context("start a watch")?;
        Ok(Arc::new(Self { inotify, tree: Mutex::new(tree) }))
    }

    /// Readiness is cleared before the queue is read, so an event that comes in between wakes the next wait.
    async fn changed(&self) -> Result<(), ApiError> {
        self.inotify.readable().await.context("wait for changes")?.clear_ready();
        Ok(())
    }

    async fn take(self: Arc<Self>) -> Result<Vec<Event>, ApiError> {
        blocking(move || lock(&self.tree).take()).await
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Report {
    Start(Empty),
    Filesystem(Event),
    Keepalive(Empty),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handle {
    #[serde(default)]
    watcher_id: String,
}

#[derive(Serialize)]
pub struct Events {
    events: Vec<Event>,
}

pub async fn stream(envd: &Envd, mut call: Call) -> Result<EventStream, ApiError> {
    let request = call.read_single().await?;
    let timing = call.timing()?;
    let watcher = Watcher::open(envd, &call.headers, request).await?;
    let (client, mut source) = mpsc::channel(QUEUED_EVENTS);
    tokio::spawn(async move {
        tokio::select! {
            () = client.closed() => {}
            Err(error) = forward(&watcher, &client) => drop(client.send(Frames::failure(&error)).await),
        }
        // Closing an inotify instance waits for the kernel to retire its watches.
        blocking(move || drop(watcher)).await;
    });
    let source = Box::pin(futures_util::stream::poll_fn(move |context| source.poll_recv(context)));
    Ok(EventStream { source, keepalive: connect::message(&Report::Keepalive(Empty {})), timing })
}

async fn forward(watcher: &Arc<Watcher>, client: &mpsc::Sender<Frames>) -> Result<(), ApiError> {
    let mut reports = vec![Report::Start(Empty {})];
    loop {
        for report in reports {
            if client.send(Frames::More(connect::message(&report))).await.is_err() {
                return Ok(());
            }
        }
        watcher.changed().await?;
        reports = watcher.clone().take().await?.into_iter().map(Report::Filesystem).collect();
    }
}

pub async fn create(envd: &Envd, mut call: Call) -> Result<Handle, ApiError> {
    let request = call.read_unary().await?;
    let watcher = Watcher::open(envd, &call.headers, request).await?;
    let watcher_id = random_id()?;
    // Collecting between polls gets new folders watched promptly, and keeps the kernel's shorter queue from filling.
    let collected = watcher.clone();
    let collector = tokio::spawn(async move {
        while collected.changed().await.is_ok() {
            let watcher = collected.clone();
            blocking(move || lock(&watcher.tree).collect()).await;
        }
    });
    lock(&envd.watchers.0)
        .insert(watcher_id.clone(), Polled { watcher, _collector: AbortOnDropHandle::new(collector) });
    Ok(Handle { watcher_id })
}

pub async fn poll(envd: &Envd, mut call: Call) -> Result<Events, ApiError> {
    let Handle { watcher_id } = call.read_unary().await?;
    let watcher = lock(&envd.watchers.0).get(&watcher_id).map(|polled| polled.watcher.clone());
    Ok(Events { events: watcher.ok_or(ApiError::NoWatcher(watcher_id))?.take().await? })
}

pub async fn remove(envd: &Envd, mut call: Call) -> Result<Empty, ApiError> {
    let Handle { watcher_id } = call.read_unary().await?;
    let polled = lock(&envd.watchers.0).remove(&watcher_id).ok_or(ApiError::NoWatcher(watcher_id))?;
    blocking(move || drop(polled)).await;
    Ok(Empty {})
}
