//! What a build has said so far.

use std::collections::VecDeque;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::vm::printable;

/// Beyond this a build's commands go on unheard. Each line also counts for its entry.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 64;
const TAIL_LINES: usize = 20;
const TAIL_LINE_CHARS: usize = 500;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Debug, Clone)]
pub struct LogEntry {
    pub time: Timestamp,
    pub level: Level,
    /// `base`, a number from 1, or `finalize`.
    pub step: String,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Waiting,
    Downloading,
    Converting,
    Uploading,
    Cached,
    Done,
}

/// The progress of a layer or of the upload.
#[derive(Debug, Clone)]
pub struct Progress {
    pub name: String,
    pub phase: Phase,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Default)]
struct LogState {
    step: Option<String>,
    entries: Vec<LogEntry>,
    output_bytes: usize,
    /// The present step's last output.
    tail: VecDeque<String>,
    progress: Vec<Progress>,
}

impl LogState {
    fn add(&mut self, level: Level, message: String) {
        let step = self.step.clone().unwrap_or_else(|| "base".to_owned());
        self.entries.push(LogEntry { time: Timestamp::now(), level, step, message });
    }
}

#[derive(Default)]
pub struct BuildLog(Mutex<LogState>);

impl BuildLog {
    pub fn begin(&self, step: impl ToString) {
        let mut pages = self.0.lock();
        (pages.step, pages.tail) = (Some(step.to_string()), VecDeque::new());
    }

    pub fn step(&self) -> String {
        self.0.lock().step.clone().unwrap_or_else(|| "base".to_owned())
    }

    pub fn say(&self, message: impl Into<String>) {
        self.log(Level::Info, message);
    }

    pub fn log(&self, level: Level, message: impl Into<String>) {
        self.0.lock().add(level, message.into());
    }

    pub fn output(&self, text: &str) {
        let mut pages = self.0.lock();
        // When a line redraws itself, only its last state is worth keeping.
        for line in text.lines().map(|line| printable(line.rsplit('\r').next().unwrap_or(line))) {
            if pages.tail.len() == TAIL_LINES {
                pages.tail.pop_front();
            }
            pages.tail.push_back(line.chars().take(TAIL_LINE_CHARS).collect());
            if pages.output_bytes <= MAX_OUTPUT_BYTES {
                pages.output_bytes += line.len() + ENTRY_BYTES;
                pages.add(Level::Info, line);
                if pages.output_bytes > MAX_OUTPUT_BYTES {
                    pages.add(Level::Warn, "Output has reached the limit of 4 MiB; the rest is left out".to_owned());
                }
            }
        }
    }

    pub fn tail(&self) -> String {
        self.0.lock().tail.make_contiguous().join("\n")
    }

    pub fn report(&self, name: &str, phase: Phase, done_bytes: u64, total_bytes: u64) {
        let (mut pages, now) = (self.0.lock(), Progress { name: name.to_owned(), phase, done_bytes, total_bytes });
        match pages.progress.iter_mut().find(|progress| progress.name == name) {
            Some(progress) => *progress = now,
            None => pages.progress.push(now),
        }
    }

    pub fn progress(&self) -> Vec<Progress> {
        self.0.lock().progress.clone()
    }

    pub fn entries(&self, offset: usize, limit: usize) -> Vec<LogEntry> {
        self.0.lock().entries.iter().skip(offset).take(limit).cloned().collect()
    }

    pub fn last_message(&self) -> Option<String> {
        self.0.lock().entries.last().map(|entry| entry.message.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_output_is_cut_off_but_its_end_is_known() {
        let build_log = BuildLog::default();
        (0..100_000).for_each(|number| build_log.output(&format!("10%\r\u{1b}line {number}\n")));
        let entries = build_log.entries(0, usize::MAX);
        assert!(entries.len() < 70_000 && entries[entries.len() - 1].level == Level::Warn);
        assert_eq!(entries[1].message, "line 1");
        assert!(build_log.tail().starts_with("line 99980\n") && build_log.tail().ends_with("line 99999"));
    }
}
