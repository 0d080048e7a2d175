//! The processes that clients can address.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::launch::Launched;
use super::messages::{Listed, Selector, Start};
use super::running::{Process, broadcast, open_stream};
use crate::envd::connect::Frames;
use crate::envd::error::ApiError;
use crate::sandbox::lock;

const MAX_PROCESSES: usize = 4096;
/// A client that connects just too late still learns how the process ended.
const ENDING_KEPT_FOR: Duration = Duration::from_secs(30);
const MAX_ENDINGS: usize = 4096;

#[derive(Default)]
pub struct Table(Mutex<Entries>);

/// Oldest first. Pids and tags can repeat, and the newest holder is the one meant.
#[derive(Default)]
struct Entries {
    open: Vec<Arc<Process>>,
    ended: VecDeque<Ending>,
}

struct Ending {
    pid: u32,
    tag: Option<String>,
    frames: Frames,
    at: Instant,
}

impl Selector {
    fn matches(&self, pid: u32, tag: Option<&str>) -> bool {
        match self {
            Self::Pid(wanted) => *wanted == pid,
            Self::Tag(wanted) => Some(wanted.as_str()) == tag,
        }
    }
}

impl Table {
    pub fn check_room(&self) -> Result<(), ApiError> {
        match lock(&self.0).open.len() < MAX_PROCESSES {
            true => Ok(()),
            false => Err(ApiError::Limit { limit: MAX_PROCESSES, what: "running commands", remedy: "kill some" }),
        }
    }

    /// Tracks a new process, and returns a stream that has all of its output.
    pub fn adopt(
        self: Arc<Self>,
        request: Start,
        launched: Launched,
        deadline: Option<Instant>,
    ) -> mpsc::Receiver<Frames> {
        let (process, child, outputs) = Process::new(request, launched);
        let process = Arc::new(process);
        let source = process.attach();
        lock(&self.0).open.push(process.clone());
        tokio::spawn(async move {
            let frames = process.supervise(child, outputs, deadline).await;
            self.retire(&process, frames.clone());
            // No reader can attach now. Dropping the process closes its terminal without waiting for slow ones.
            let readers = process.live_readers();
            drop(process);
            broadcast(readers, frames).await;
        });
        source
    }

    fn retire(&self, process: &Arc<Process>, frames: Frames) {
        let mut entries = lock(&self.0);
        entries.open.retain(|other| !Arc::ptr_eq(other, process));
        while entries.ended.len() >= MAX_ENDINGS || entries.ended.front().is_some_and(Ending::is_stale) {
            entries.ended.pop_front();
        }
        entries.ended.push_back(Ending { pid: process.pid, tag: process.tag.clone(), frames, at: Instant::now() });
    }

    pub fn attach(&self, selector: &Selector) -> Result<mpsc::Receiver<Frames>, ApiError> {
        let entries = lock(&self.0);
        if let Some(process) = entries.open.iter().rfind(|open| selector.matches(open.pid, open.tag.as_deref())) {
            process.check_room()?;
            return Ok(process.attach());
        }
        let ending = entries.ended.iter().rfind(|ended| selector.matches(ended.pid, ended.tag.as_deref()));
        let ending = ending.filter(|ending| !ending.is_stale()).ok_or(ApiError::NoProcess(selector.to_string()))?;
        let (reader, source) = open_stream(ending.pid);
        let _ = reader.try_send(ending.frames.clone());
        Ok(source)
    }

    pub fn find(&self, selector: &Selector) -> Result<Arc<Process>, ApiError> {
        let entries = lock(&self.0);
        let found =
            entries.open.iter().rfind(|open| open.is_running() && selector.matches(open.pid, open.tag.as_deref()));
        found.cloned().ok_or_else(|| ApiError::NoProcess(selector.to_string()))
    }

    pub fn list(&self) -> Vec<Listed> {
        let entries = lock(&self.0);
        let running = entries.open.iter().filter(|process| process.is_running());
        running
            .map(|process| Listed { config: process.config.clone(), pid: process.pid, tag: process.tag.clone() })
            .collect()
    }
}

impl Ending {
    fn is_stale(&self) -> bool {
        self.at.elapsed() > ENDING_KEPT_FOR
    }
}
