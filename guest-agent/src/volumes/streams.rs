//! Gathers the small writes of a program that is writing a long file.
//!
//! A round trip for each would be slow. So once a burst of writes has gone on for a while, each beginning where the last
//! ended, they are acknowledged at once and sent together: within milliseconds, and before any other call of the mount.
//! Appends are never gathered.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_proto::volume::{MAX_TRANSFER_BYTES, OpenFile, Request};
use rustix::io::{Errno, Result};

use super::mount::{Asker, Mount};
use crate::sandbox::lock;

/// So many writes of a burst go to the node one by one.
const WRITES_BEFORE_GATHERING: u32 = 8;
/// The longest pause within a burst, and the longest that a write waits to be sent.
const MAX_DELAY: Duration = Duration::from_millis(20);
/// A longer write is worth a round trip.
const MAX_GATHERED_WRITE: usize = 128 << 10;

#[derive(Default)]
pub struct Streams {
    /// Held while gathered writes are sent, so that no call overtakes them.
    burst: Mutex<Option<Burst>>,
    /// Every later write, sync and close of that file fails too. The first may be a child's, which nobody checks.
    failures: Mutex<BTreeMap<OpenFile, Errno>>,
    /// The open file whose writes wait or are being sent. Closing any other waits for nothing.
    unsent: Mutex<Option<OpenFile>>,
    has_sender: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct Writer {
    pub file: OpenFile,
    pub thread: u32,
    pub unprivileged: bool,
}

struct Burst {
    writer: Writer,
    /// Where the last write ended, and when.
    end: u64,
    ended: Instant,
    writes: u32,
    /// It ends at `end`.
    gathered: Vec<u8>,
}

impl Writer {
    fn request(self, offset: Option<u64>, sync: bool) -> (Asker, Request) {
        let Self { file, thread, unprivileged } = self;
        (
            Asker { file: Some(file), writer: Some(thread) },
            Request::Write { inode: file.inode, offset, sync, unprivileged },
        )
    }
}

impl Mount {
    /// Without an offset, it appends. `may_gather` is false for a writer that wants to hear of a failure at once.
    pub fn write(&self, writer: Writer, offset: Option<u64>, sync: bool, may_gather: bool, data: &[u8]) -> Result<()> {
        let (asker, request) = writer.request(offset, sync);
        let small = offset.filter(|_| may_gather && !sync && data.len() <= MAX_GATHERED_WRITE);
        self.refuse_losers(asker)?;
        self.check(writer.file)?;
        if small.is_some_and(|offset| self.gather(writer, offset, data)) {
            return Ok(());
        }
        self.call_for(asker, request, data)?;
        if let Some(burst) = lock(&self.streams.burst).as_mut().filter(|burst| burst.writer.file == writer.file) {
            burst.ended = Instant::now();
        }
        Ok(())
    }

    /// Says whether it has taken the data.
    fn gather(&self, writer: Writer, offset: u64, data: &[u8]) -> bool {
        let mut current = lock(&self.streams.burst);
        let goes_on = |burst: &Burst| {
            (burst.writer.file, burst.end) == (writer.file, offset) && burst.ended.elapsed() < MAX_DELAY
        };
        if let Some(mut former) = current.take_if(|burst| !goes_on(burst)) {
            self.send(&mut former);
        }
        let burst = current.get_or_insert_with(|| Burst {
            writer,
            end: offset,
            ended: Instant::now(),
            writes: 0,
            gathered: Vec::new(),
        });
        if burst.gathered.len() + data.len() > MAX_TRANSFER_BYTES as usize {
            self.send(burst);
        }
        (burst.writer, burst.end, burst.ended) = (writer, offset + data.len() as u64, Instant::now());
        burst.writes = burst.writes.saturating_add(1);
        if burst.writes > WRITES_BEFORE_GATHERING {
            burst.gathered.extend_from_slice(data);
            *lock(&self.streams.unsent) = Some(writer.file);
        }
        burst.writes > WRITES_BEFORE_GATHERING
    }

    fn send(&self, burst: &mut Burst) {
        if burst.gathered.is_empty() {
            return;
        }
        let data = std::mem::take(&mut burst.gathered);
        let (asker, request) = burst.writer.request(Some(burst.end - data.len() as u64), false);
        if let Err(errno) = self.exchange(&data, || self.refuse_losers(asker).map(|()| request.clone())) {
            lock(&self.streams.failures).insert(burst.writer.file, errno);
        }
        *lock(&self.streams.unsent) = None;
        burst.ended = Instant::now();
    }

    /// Returns once the node has every write that has been acknowledged, or has refused it.
    pub fn send_gathered(&self) {
        let has_any = lock(&self.streams.unsent).is_some();
        if has_any && let Some(burst) = lock(&self.streams.burst).as_mut() {
            self.send(burst);
        }
    }

    /// For a sync or a close.
    pub fn finish_writes(&self, file: OpenFile) -> Result<()> {
        if *lock(&self.streams.unsent) == Some(file) {
            self.send_gathered();
        }
        self.check(file)
    }

    /// For the last close.
    pub fn forget_writes(&self, file: OpenFile) {
        if self.finish_writes(file).is_err() {
            lock(&self.streams.failures).remove(&file);
        }
    }

    fn check(&self, file: OpenFile) -> Result<()> {
        lock(&self.streams.failures).get(&file).copied().map_or(Ok(()), Err)
    }

    /// Sees to it that gathered writes are sent even if no other call comes. One thread at a time stays here.
    pub fn send_gathered_soon(&self) {
        while lock(&self.streams.unsent).is_some() && !self.streams.has_sender.swap(true, Ordering::SeqCst) {
            std::thread::sleep(MAX_DELAY);
            self.send_gathered();
            self.streams.has_sender.store(false, Ordering::SeqCst);
        }
    }
}
