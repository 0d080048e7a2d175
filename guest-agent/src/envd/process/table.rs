//! The processes that clients can address.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::BoxStream;
use rustix::process::Signal;
use tokio::time::Instant;

use super::backlog::{Backlog, Skipped};
use super::launch::Launched;
use super::messages::{Listed, Selector, Source, Start};
use super::running::Process;
use super::stream;
use super::tree::{self, Survivor};
use crate::acks::AckTracker;
use crate::envd::connect::Frames;
use crate::envd::deadline::Deadline;
use crate::envd::error::ApiError;
use crate::error::blocking;
use crate::sandbox::lock;

const MAX_PROCESSES: usize = 4096;
const MAX_READERS: usize = 256;
/// How long the output of an ended process stays available. A client that has lost its stream may take a while to
/// notice.
const ENDING_KEPT_FOR: Duration = Duration::from_secs(900);
const MAX_ENDINGS: usize = 1024;

#[derive(Default)]
pub struct Table(Mutex<Entries>);

/// The processes, oldest first. Pids and tags can repeat, and then mean the newest process that has them.
#[derive(Default)]
struct Entries {
    open: Vec<Arc<Process>>,
    ended: VecDeque<(Instant, OutputHandle)>,
    spared: Vec<Spared>,
}

/// A process that a timeout has left running. It can be killed by its own pid, or by the pid or tag of its command.
struct Spared {
    survivor: Survivor,
    command: u32,
    tag: Option<String>,
}

/// How a client wants to read.
pub struct ReadOptions {
    /// How much of the output the client has, if it tracks offsets.
    pub offset: Option<u64>,
    /// The sandbox's current branch.
    pub branch: u64,
    pub acks: AckTracker,
}

/// The output of a running or ended process, to which a client can connect.
struct OutputHandle {
    pid: u32,
    tag: Option<String>,
    backlog: Backlog,
    notices: Source,
    branch: u64,
}

impl OutputHandle {
    fn of(process: &Process) -> Self {
        let notices = if process.has_terminal() { Source::Pty } else { Source::Stderr };
        let Process { tag, backlog, branch, .. } = process;
        Self { pid: process.pid(), tag: tag.clone(), backlog: backlog.clone(), notices, branch: *branch }
    }

    fn open(&self, ReadOptions { offset, branch, acks }: ReadOptions) -> Result<BoxStream<'static, Frames>, ApiError> {
        if self.backlog.readers() >= MAX_READERS {
            return Err(ApiError::Limit { limit: MAX_READERS, what: "readers of a process", remedy: "disconnect one" });
        }
        let start = match offset {
            None => self.backlog.reader(),
            Some(_) if branch != self.branch => return Err(ApiError::OtherBranch(self.pid)),
            Some(offset) => {
                let reader = self.backlog.reader_at(offset).map_err(|kept| ApiError::OutputGone { offset, kept })?;
                self.backlog.acknowledge(offset);
                (reader, Skipped::default())
            }
        };
        Ok(stream::open(self.pid, start, self.notices, acks))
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
    pub fn check_capacity(&self) -> Result<(), ApiError> {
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
        deadline: Deadline,
        read_options: ReadOptions,
    ) -> Result<BoxStream<'static, Frames>, ApiError> {
        let (process, child, outputs) = Process::new(request, launched);
        let (handle, process) = (OutputHandle::of(&process), Arc::new(process));
        let source = handle.open(read_options);
        lock(&self.0).open.push(process.clone());
        tokio::spawn(async move {
            let (ending, survivors) = process.supervise(child, outputs, deadline).await;
            self.retire(&process, handle, survivors);
            process.backlog.finish(ending).await;
        });
        source
    }

    fn retire(&self, process: &Arc<Process>, handle: OutputHandle, survivors: Vec<Survivor>) {
        let mut entries = lock(&self.0);
        if !survivors.is_empty() {
            let spared = |survivor| Spared { survivor, command: process.pid(), tag: process.tag.clone() };
            entries.living_spared().extend(survivors.into_iter().map(spared));
        }
        entries.open.retain(|other| !Arc::ptr_eq(other, process));
        let stale = entries.ended.partition_point(|(at, _)| at.elapsed() > ENDING_KEPT_FOR);
        let surplus = (entries.ended.len() + 1).saturating_sub(MAX_ENDINGS);
        entries.ended.drain(..stale.max(surplus));
        entries.ended.push_back((Instant::now(), handle));
    }

    pub fn attach(
        &self,
        selector: &Selector,
        read_options: ReadOptions,
    ) -> Result<BoxStream<'static, Frames>, ApiError> {
        self.with_output(selector, |handle| handle.open(read_options))?
    }

    pub fn acknowledge(&self, selector: &Selector, offset: u64) -> Result<(), ApiError> {
        self.with_output(selector, |handle| handle.backlog.acknowledge(offset))
    }

    fn with_output<T>(&self, selector: &Selector, work: impl FnOnce(&OutputHandle) -> T) -> Result<T, ApiError> {
        let entries = lock(&self.0);
        if let Some(process) = entries.open.iter().rfind(|open| selector.matches(open.pid(), open.tag.as_deref())) {
            return Ok(work(&OutputHandle::of(process)));
        }
        let ended = entries.ended.iter().rfind(|(_, handle)| selector.matches(handle.pid, handle.tag.as_deref()));
        ended.map(|(_, handle)| work(handle)).ok_or_else(|| ApiError::NoProcess(selector.to_string()))
    }

    pub fn find(&self, selector: &Selector) -> Result<Arc<Process>, ApiError> {
        self.find_where(selector, Process::is_running)
    }

    /// Also reaches a command whose leader has exited while others hold its output open, and what a timeout has spared.
    pub async fn signal(&self, selector: &Selector, signal: Signal) -> Result<(), ApiError> {
        let missing = match self.find_where(selector, |process| process.is_running() || !process.was_killed()) {
            Ok(process) => return process.signal(signal).await,
            Err(missing) => missing,
        };
        let is_meant = |spared: &&Spared| {
            selector.matches(spared.survivor.pid, None) || selector.matches(spared.command, spared.tag.as_deref())
        };
        let meant: Vec<_> =
            lock(&self.0).living_spared().iter().filter(is_meant).map(|spared| spared.survivor.clone()).collect();
        if meant.is_empty() {
            return Err(missing);
        }
        blocking(move || {
            tree::signal_all(&meant, signal);
            if signal == Signal::KILL {
                tree::wait_until_gone(&meant);
            }
        })
        .await;
        Ok(())
    }

    fn find_where(&self, selector: &Selector, wanted: impl Fn(&Process) -> bool) -> Result<Arc<Process>, ApiError> {
        let entries = lock(&self.0);
        let found = entries.open.iter().rfind(|open| wanted(open) && selector.matches(open.pid(), open.tag.as_deref()));
        found.cloned().ok_or_else(|| ApiError::NoProcess(selector.to_string()))
    }

    pub fn list(&self) -> Vec<Listed> {
        let mut entries = lock(&self.0);
        let running = entries.open.iter().filter(|process| process.is_running());
        let mut listed: Vec<_> = running
            .map(|process| Listed { config: process.config.clone(), pid: process.pid(), tag: process.tag.clone() })
            .collect();
        listed.extend(entries.living_spared().iter().map(|Spared { survivor, tag, .. }| Listed {
            config: survivor.config.clone(),
            pid: survivor.pid,
            tag: tag.clone(),
        }));
        listed
    }
}

impl Entries {
    fn living_spared(&mut self) -> &mut Vec<Spared> {
        self.spared.retain(|spared| spared.survivor.is_alive());
        &mut self.spared
    }
}
