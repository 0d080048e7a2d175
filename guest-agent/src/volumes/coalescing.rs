//! Coalesces the small writes of a program that is writing a long file.
//!
//! A round trip for each would be slow. So once a burst of sequential writes has gone on for a while, they are
//! acknowledged at once, buffered and sent together: within milliseconds, and before any other call of the mount.
//! Appends are never buffered.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use aenv_proto::volume::{MAX_TRANSFER_BYTES, OpenFile, Reply, Request};
use rustix::io::{Errno, Result};

use super::mount::{Mount, Requester};
use super::processes;
use crate::sandbox::lock;

/// The first writes of a burst, up to this number, go to the node one by one.
const WRITES_BEFORE_BUFFERING: u32 = 8;
/// The longest pause within a burst, and the longest that a write waits to be sent.
const MAX_DELAY: Duration = Duration::from_millis(20);
/// A longer write is worth a round trip.
const MAX_BUFFERED_WRITE: usize = 128 << 10;

#[derive(Default)]
pub struct WriteBuffer {
    /// This is held while buffered writes are sent, so that no call overtakes them.
    burst: Mutex<Option<Burst>>,
    /// The files whose buffered writes have failed. Every later write, sync and close fails too, since the first may be
    /// a child's that nobody checks.
    failures: Mutex<BTreeMap<OpenFile, Errno>>,
    /// The open file whose writes wait or are being sent. Closing any other waits for nothing.
    unsent: Mutex<Option<OpenFile>>,
    has_sender: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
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
    /// The file ended with the last write that was sent.
    grows_file: bool,
    /// The buffered data, which ends at `end`.
    buffered: Vec<u8>,
}

impl Writer {
    fn requester(self) -> Requester {
        Requester { file: Some(self.file), writer: Some(self.thread) }
    }

    fn request(self, offset: Option<u64>, sync: bool) -> Request {
        Request::Write { inode: self.file.inode, offset, sync, unprivileged: self.unprivileged }
    }
}

impl Mount {
    /// `flags` are those of the open file. For an append, `offset` is only the length that the kernel last heard of.
    pub fn write(&self, writer: Writer, offset: u64, flags: i32, data: &[u8]) -> Result<()> {
        let sync = flags & libc::O_DSYNC != 0;
        let may_wait = !sync && flags & libc::O_DIRECT == 0 && data.len() <= MAX_BUFFERED_WRITE;
        let opened_to_append = flags & libc::O_APPEND != 0;
        self.check_lost_locks(writer.requester())?;
        self.check(writer.file)?;
        if may_wait && !opened_to_append && self.extend(writer, offset, data) {
            return Ok(());
        }
        let thread = processes::in_workload(writer.thread);
        let appends = thread.and_then(processes::asks_to_append).unwrap_or(opened_to_append);
        // The agent's own uploads are never buffered, because they do not check what `close` returns.
        if may_wait && !appends && thread.is_some() && self.buffer(writer, offset, data) {
            return Ok(());
        }
        let reply = self.call_for(writer.requester(), writer.request((!appends).then_some(offset), sync), data)?.reply;
        if let Some(burst) = lock(&self.write_buffer.burst).as_mut().filter(|burst| burst.writer.file == writer.file) {
            (burst.ended, burst.grows_file) = (Instant::now(), !appends && reply == Reply::Done);
        }
        Ok(())
    }

    /// Buffers a write without the cost of checking whether its system call appends. The check makes no difference
    /// while the same thread's unsent writes are extending the file, because those overwrite whatever others append
    /// meanwhile.
    fn extend(&self, writer: Writer, offset: u64, data: &[u8]) -> bool {
        let mut current = lock(&self.write_buffer.burst);
        let fits = |burst: &&mut Burst| {
            (burst.writer, burst.end, burst.grows_file) == (writer, offset, true)
                && (1..=MAX_TRANSFER_BYTES as usize - data.len()).contains(&burst.buffered.len())
        };
        let Some(burst) = current.as_mut().filter(fits) else { return false };
        burst.buffered.extend_from_slice(data);
        burst.end += data.len() as u64;
        true
    }

    /// Returns whether the data has been buffered.
    fn buffer(&self, writer: Writer, offset: u64, data: &[u8]) -> bool {
        let mut current = lock(&self.write_buffer.burst);
        let continues = |burst: &Burst| {
            (burst.writer.file, burst.end) == (writer.file, offset)
                && (!burst.buffered.is_empty() || burst.ended.elapsed() < MAX_DELAY)
        };
        if let Some(mut former) = current.take_if(|burst| !continues(burst)) {
            self.send(&mut former);
        }
        let burst = current.get_or_insert_with(|| Burst {
            writer,
            end: offset,
            ended: Instant::now(),
            writes: 0,
            grows_file: false,
            buffered: Vec::new(),
        });
        if burst.buffered.len() + data.len() > MAX_TRANSFER_BYTES as usize {
            self.send(burst);
        }
        (burst.writer, burst.end, burst.ended) = (writer, offset + data.len() as u64, Instant::now());
        burst.writes = burst.writes.saturating_add(1);
        if burst.writes > WRITES_BEFORE_BUFFERING {
            burst.buffered.extend_from_slice(data);
            *lock(&self.write_buffer.unsent) = Some(writer.file);
        }
        burst.writes > WRITES_BEFORE_BUFFERING
    }

    fn send(&self, burst: &mut Burst) {
        if burst.buffered.is_empty() {
            return;
        }
        let (writer, start) = (burst.writer, burst.end - burst.buffered.len() as u64);
        let request = || self.check_lost_locks(writer.requester()).map(|()| writer.request(Some(start), false));
        match self.exchange(&burst.buffered, request) {
            Ok(answer) => burst.grows_file = answer.reply == Reply::Done,
            Err(errno) => _ = lock(&self.write_buffer.failures).insert(writer.file, errno),
        }
        // The buffer is kept for the rest of the burst, as fresh memory costs a fault for each page.
        burst.buffered.clear();
        *lock(&self.write_buffer.unsent) = None;
        burst.ended = Instant::now();
    }

    /// Returns once the node has every write that has been acknowledged, or has refused it.
    pub fn flush_buffered(&self) {
        let has_any = lock(&self.write_buffer.unsent).is_some();
        if has_any && let Some(burst) = lock(&self.write_buffer.burst).as_mut() {
            self.send(burst);
        }
    }

    /// Sends a file's buffered writes for a sync or a close, and reports any failure.
    pub fn finish_writes(&self, file: OpenFile) -> Result<()> {
        if *lock(&self.write_buffer.unsent) == Some(file) {
            self.flush_buffered();
        }
        self.check(file)
    }

    /// Sends a file's buffered writes for its last close, and drops its state.
    pub fn forget_writes(&self, file: OpenFile) {
        if self.finish_writes(file).is_err() {
            lock(&self.write_buffer.failures).remove(&file);
        }
        // This frees the buffer. If another file's writes are being sent, the burst is no longer this one's.
        if let Ok(mut current) = self.write_buffer.burst.try_lock() {
            current.take_if(|burst| burst.writer.file == file);
        }
    }

    fn check(&self, file: OpenFile) -> Result<()> {
        lock(&self.write_buffer.failures).get(&file).copied().map_or(Ok(()), Err)
    }

    /// Sends buffered writes even if no other call comes. Only one thread at a time waits here.
    pub fn flush_buffered_soon(&self) {
        while lock(&self.write_buffer.unsent).is_some() && !self.write_buffer.has_sender.swap(true, Ordering::SeqCst) {
            std::thread::sleep(MAX_DELAY);
            self.flush_buffered();
            self.write_buffer.has_sender.store(false, Ordering::SeqCst);
        }
    }
}
