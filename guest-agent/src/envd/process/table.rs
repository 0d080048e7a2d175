//! The processes that clients can address.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::BoxStream;
use tokio::time::Instant;

use super::backlog::Backlog;
use super::launch::Launched;
use super::messages::{Listed, Selector, Source, Start};
use super::running::Process;
use super::stream;
use crate::envd::connect::Frames;
use crate::envd::error::ApiError;
use crate::receipts::Receipts;
use crate::sandbox::lock;

const MAX_PROCESSES: usize = 4096;
const MAX_READERS: usize = 256;
/// A client that has lost its stream may take a while to notice.
const ENDING_KEPT_FOR: Duration = Duration::from_secs(900);
const MAX_ENDINGS: usize = 1024;

#[derive(Default)]
pub struct Table(Mutex<Entries>);

/// Oldest first. Pids and tags can repeat, and the newest holder is the one meant.
#[derive(Default)]
struct Entries {
    open: Vec<Arc<Process>>,
    ended: VecDeque<(Instant, Trace)>,
}

/// All that a client can connect to, of a process that runs or has ended.
struct Trace {
    pid: u32,
    tag: Option<String>,
    backlog: Backlog,
    notices: Source,
}

impl Trace {
    fn of(process: &Process) -> Self {
        let notices = if process.has_terminal() { Source::Pty } else { Source::Stderr };
        Self { pid: process.pid, tag: process.tag.clone(), backlog: process.backlog.clone(), notices }
    }

    fn open(&self, receipts: Receipts) -> Result<BoxStream<'static, Frames>, ApiError> {
        if self.backlog.readers() >= MAX_READERS {
            return Err(ApiError::Limit { limit: MAX_READERS, what: "readers of a process", remedy: "disconnect one" });
        }
        Ok(stream::open(self.pid, &self.backlog, self.notices, receipts))
    }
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
        receipts: Receipts,
    ) -> Result<BoxStream<'static, Frames>, ApiError> {
        let (process, child, outputs) = Process::new(request, launched);
        let (trace, process) = (Trace::of(&process), Arc::new(process));
        let source = trace.open(receipts);
        lock(&self.0).open.push(process.clone());
        tokio::spawn(async move {
            let ending = process.supervise(child, outputs, deadline).await;
            self.retire(&process, trace);
            process.backlog.finish(ending).await;
        });
        source
    }

    fn retire(&self, process: &Arc<Process>, trace: Trace) {
        let mut entries = lock(&self.0);
        entries.open.retain(|other| !Arc::ptr_eq(other, process));
        let stale = entries.ended.partition_point(|(at, _)| at.elapsed() > ENDING_KEPT_FOR);
        let surplus = (entries.ended.len() + 1).saturating_sub(MAX_ENDINGS);
        entries.ended.drain(..stale.max(surplus));
        entries.ended.push_back((Instant::now(), trace));
    }

    pub fn attach(&self, selector: &Selector, receipts: Receipts) -> Result<BoxStream<'static, Frames>, ApiError> {
        let entries = lock(&self.0);
        if let Some(process) = entries.open.iter().rfind(|open| selector.matches(open.pid, open.tag.as_deref())) {
            return Trace::of(process).open(receipts);
        }
        let ended = entries.ended.iter().rfind(|(_, trace)| selector.matches(trace.pid, trace.tag.as_deref()));
        ended.ok_or_else(|| ApiError::NoProcess(selector.to_string()))?.1.open(receipts)
    }

    pub fn find(&self, selector: &Selector) -> Result<Arc<Process>, ApiError> {
        self.find_where(selector, Process::is_running)
    }

    /// Also one whose leader has exited while others hold its output open.
    pub fn find_group(&self, selector: &Selector) -> Result<Arc<Process>, ApiError> {
        self.find_where(selector, |process| process.is_running() || !process.was_killed())
    }

    fn find_where(&self, selector: &Selector, wanted: impl Fn(&Process) -> bool) -> Result<Arc<Process>, ApiError> {
        let entries = lock(&self.0);
        let found = entries.open.iter().rfind(|open| wanted(open) && selector.matches(open.pid, open.tag.as_deref()));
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
