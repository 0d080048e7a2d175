//! Buffers the output of a process that its clients have not yet received. Adding output never waits for a client.
//!
//! The backlog is a sequence of records, each with a source, a length and that many bytes. A *position* counts all
//! bytes of the records before it, and an *offset* counts only their output. Each reader reads at its own pace. A new
//! reader begins at the offset that it names, or else after the last record that any other reader received.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, BufMut, Bytes};
use tokio::sync::watch;

use super::messages::Source;
use crate::envd::connect::Frames;
use crate::error::blocking;

const HEADER_BYTES: usize = 5;
const SEGMENT_BYTES: usize = 256 << 10;
/// The limit on full segments in memory, over all processes. The OOM killer cannot reclaim the agent's memory.
const MEMORY_BYTES: u64 = 8 << 20;
/// The limit on segments on disk, over all processes. They also take no more than half of the free space.
pub const DISK_BYTES: u64 = 1 << 30;
/// The backlog keeps this much output for a reader that may connect later.
pub const UNREAD_BYTES: u64 = 16 << 20;
/// The backlog keeps this much output for a client that has promised to acknowledge it.
pub const UNACKNOWLEDGED_BYTES: u64 = 256 << 20;

static IN_MEMORY: AtomicU64 = AtomicU64::new(0);
static ON_DISK: AtomicU64 = AtomicU64::new(0);

struct Segment {
    start: u64,
    offset: u64,
    length: u64,
    store: Store,
}

enum Store {
    Memory(Bytes),
    Disk(File),
}

impl Segment {
    fn new(start: u64, offset: u64, length: u64, store: Store) -> Arc<Self> {
        let segment = Self { start, offset, length, store };
        segment.account().fetch_add(length, Ordering::Relaxed);
        Arc::new(segment)
    }

    fn account(&self) -> &'static AtomicU64 {
        if matches!(self.store, Store::Memory(_)) { &IN_MEMORY } else { &ON_DISK }
    }

    fn end(&self) -> u64 {
        self.start + self.length
    }

    async fn read(self: Arc<Self>, position: u64) -> io::Result<Bytes> {
        let offset = position - self.start;
        if let Store::Memory(bytes) = &self.store {
            return Ok(bytes.slice(offset as usize..));
        }
        blocking(move || {
            let mut bytes = vec![0; (self.length - offset) as usize];
            if let Store::Disk(file) = &self.store {
                file.read_exact_at(&mut bytes, offset)?;
            }
            Ok(bytes.into())
        })
        .await
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.account().fetch_sub(self.length, Ordering::Relaxed);
    }
}

/// Writes a segment to disk. The file has no name, so one that is read soon never leaves the page cache.
fn spill(bytes: &[u8]) -> io::Result<File> {
    let (disk, taken) = (rustix::fs::statvfs("/")?, ON_DISK.load(Ordering::Relaxed) + bytes.len() as u64);
    if taken > DISK_BYTES.min(disk.f_bavail * disk.f_frsize) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    let mut file = File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open("/")?;
    file.write_all(bytes).map(|()| file)
}

/// A multiset of positions.
#[derive(Default)]
struct Positions(BTreeMap<u64, usize>);

impl Positions {
    fn add(&mut self, position: u64) {
        *self.0.entry(position).or_default() += 1;
    }

    fn remove(&mut self, position: u64) {
        if let Some(count @ 2..) = self.0.remove(&position) {
            self.0.insert(position, count - 1);
        }
    }
}

#[derive(Default)]
struct State {
    segments: VecDeque<Arc<Segment>>,
    tail: Vec<u8>,
    tail_offset: u64,
    end: u64,
    end_offset: u64,
    /// The position from which each reader continues.
    readers: Positions,
    /// The end positions of the output that has been sent, and is neither acknowledged nor lost yet.
    in_flight: Positions,
    arrived: u64,
    /// The offset up to which the client has its output, if that client tracks offsets.
    acknowledged: Option<u64>,
    ending: Option<Frames>,
}

impl State {
    fn tail_start(&self) -> u64 {
        self.end - self.tail.len() as u64
    }

    fn start(&self) -> u64 {
        self.segments.front().map_or(self.tail_start(), |oldest| oldest.start)
    }

    /// The position and offset at which the segment, or the tail, that holds `offset` begins.
    fn boundary_before(&self, offset: u64) -> Option<(u64, u64)> {
        if offset >= self.end_offset {
            return Some((self.end, self.end_offset));
        } else if offset >= self.tail_offset {
            return Some((self.tail_start(), self.tail_offset));
        }
        let after = self.segments.partition_point(|segment| segment.offset <= offset);
        self.segments.get(after.checked_sub(1)?).map(|segment| (segment.start, segment.offset))
    }

    fn trim(&mut self) {
        // A reader whose next output has already been dropped no longer holds any output back.
        let slowest = self.readers.0.range(self.start()..).next().map_or(u64::MAX, |(position, _)| *position);
        let (had, kept) = match self.acknowledged {
            Some(offset) => (self.boundary_before(offset).unwrap_or_default().0, UNACKNOWLEDGED_BYTES),
            None => (self.arrived, UNREAD_BYTES),
        };
        let needed = slowest.min(had.max(self.end.saturating_sub(kept)));
        self.segments.drain(..self.segments.partition_point(|segment| segment.end() <= needed));
        if needed == self.end {
            (self.tail, self.tail_offset) = (Vec::new(), self.end_offset);
        }
    }
}

#[derive(Clone, Default)]
pub struct Backlog(watch::Sender<State>);

impl Backlog {
    /// Changes the state without waking any reader.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.0.send_if_modified(|state| {
            result = Some(change(state));
            state.trim();
            false
        });
        result.expect("the closure has run")
    }

    pub async fn add(&self, source: Source, bytes: &[u8]) {
        self.0.send_modify(|state| {
            state.tail.put_u8(source as u8);
            state.tail.put_u32(bytes.len() as u32);
            state.tail.put_slice(bytes);
            state.end += (HEADER_BYTES + bytes.len()) as u64;
            state.end_offset += bytes.len() as u64;
        });
        if self.0.borrow().tail.len() >= SEGMENT_BYTES {
            self.seal().await;
        }
    }

    /// `ending` closes each reader's stream, after all output.
    pub async fn finish(&self, ending: Frames) {
        self.0.send_modify(|state| state.ending = Some(ending));
        self.seal().await;
    }

    async fn seal(&self) {
        let sealed = self.change(|state| {
            let (start, bytes) = (state.tail_start(), Bytes::from(Box::from(std::mem::take(&mut state.tail))));
            let offset = std::mem::replace(&mut state.tail_offset, state.end_offset);
            (!bytes.is_empty()).then(|| {
                state.segments.push_back(Segment::new(start, offset, bytes.len() as u64, Store::Memory(bytes.clone())));
                (start, bytes)
            })
        });
        let Some((start, bytes)) = sealed.filter(|_| IN_MEMORY.load(Ordering::Relaxed) > MEMORY_BYTES) else { return };
        let spilled = blocking(move || spill(&bytes)).await;
        self.change(|state| {
            let Ok(index) = state.segments.binary_search_by_key(&start, |segment| segment.start) else { return };
            match spilled {
                Ok(file) => {
                    let Segment { offset, length, .. } = *state.segments[index];
                    state.segments[index] = Segment::new(start, offset, length, Store::Disk(file));
                }
                // A small backlog is kept, so that a quiet command does not lose its output when another command has
                // filled the disk.
                Err(_) if state.end - state.start() < SEGMENT_BYTES as u64 / 8 => {}
                // Dropping the oldest segment affects only the slowest reader, and frees all that was kept for it
                // alone.
                Err(_) => drop(state.segments.pop_front()),
            }
        });
    }

    pub fn readers(&self) -> usize {
        self.0.borrow().readers.0.values().sum()
    }

    /// Acknowledges the output up to `offset`. From now on, output is kept until it is acknowledged.
    pub fn acknowledge(&self, offset: u64) {
        self.change(|state| state.acknowledged = state.acknowledged.max(Some(offset.min(state.end_offset))));
    }

    /// Returns a reader for a client that names no offset.
    pub fn reader(&self) -> (Reader, Skipped) {
        let (position, skipped) = self.change(|state| {
            let sent = state.in_flight.0.keys().last().map_or(state.arrived, |sent| state.arrived.max(*sent));
            let position = sent.max(state.start());
            state.readers.add(position);
            (position, Skipped { sent, dropped: position - sent })
        });
        (Reader { backlog: self.clone(), position, records: Bytes::new(), surplus: 0 }, skipped)
    }

    /// Returns a reader that starts at `offset`, or fails with the range of offsets that can still be read.
    pub fn reader_at(&self, offset: u64) -> Result<Reader, RangeInclusive<u64>> {
        let (position, boundary) = self.change(|state| {
            let first = state.segments.front().map_or(state.tail_offset, |oldest| oldest.offset);
            let found = state.boundary_before(offset).filter(|_| offset <= state.end_offset);
            found.inspect(|(position, _)| state.readers.add(*position)).ok_or(first..=state.end_offset)
        })?;
        Ok(Reader { backlog: self.clone(), position, records: Bytes::new(), surplus: offset - boundary })
    }
}

/// The bytes, headers included, before the place where a reader begins.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Skipped {
    /// These bytes went to another stream, whose client may or may not have read them.
    pub sent: u64,
    /// There was no space to keep these bytes.
    pub dropped: u64,
}

pub enum Piece {
    Output(Source, Bytes, Delivery),
    Ending(Frames),
    /// The backlog was full, and has dropped the output that this reader was to get next.
    Overtaken,
}

pub struct Reader {
    backlog: Backlog,
    position: u64,
    /// The records from `position` on.
    records: Bytes,
    /// Output from `position` on that the client already has.
    surplus: u64,
}

impl Reader {
    pub async fn next(&mut self) -> io::Result<Piece> {
        loop {
            let piece = self.next_record().await?;
            let Piece::Output(source, mut bytes, delivery) = piece else { return Ok(piece) };
            let had = self.surplus.min(bytes.len() as u64);
            self.surplus -= had;
            bytes.advance(had as usize);
            if !bytes.is_empty() {
                return Ok(Piece::Output(source, bytes, delivery));
            }
        }
    }

    async fn next_record(&mut self) -> io::Result<Piece> {
        if self.records.is_empty() {
            let (mut changes, position) = (self.backlog.0.subscribe(), self.position);
            let segment = {
                let state = changes.wait_for(|state| state.end > position || state.ending.is_some()).await;
                let state = state.expect("the reader has a sender");
                match &state.ending {
                    _ if position < state.start() => return Ok(Piece::Overtaken),
                    Some(ending) if position == state.end => return Ok(Piece::Ending(ending.clone())),
                    _ => {}
                }
                if let Some(offset) = position.checked_sub(state.tail_start()) {
                    self.records = Bytes::copy_from_slice(&state.tail[offset as usize..]);
                }
                state.segments.get(state.segments.partition_point(|segment| segment.end() <= position)).cloned()
            };
            if let Some(segment) = segment {
                self.records = segment.read(position).await?;
            }
        }
        let source = [Source::Stdout, Source::Stderr, Source::Pty][usize::from(self.records.get_u8())];
        let length = self.records.get_u32() as usize;
        let (from, to) = (self.position, self.position + (HEADER_BYTES + length) as u64);
        self.position = to;
        self.backlog.change(|state| {
            state.readers.remove(from);
            state.readers.add(to);
            state.in_flight.add(to);
        });
        Ok(Piece::Output(source, self.records.split_to(length), Delivery { backlog: self.backlog.clone(), end: to }))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.backlog.change(|state| state.readers.remove(self.position));
    }
}

/// Output on its way to a client. If this is dropped unconfirmed, the next reader gets that output.
pub struct Delivery {
    backlog: Backlog,
    end: u64,
}

impl Delivery {
    pub fn confirm(self) {
        self.backlog.change(|state| state.arrived = state.arrived.max(self.end));
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.backlog.change(|state| state.in_flight.remove(self.end));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn output(reader: &mut Reader) -> (Bytes, Delivery) {
        match reader.next().await.unwrap() {
            Piece::Output(_, bytes, delivery) => (bytes, delivery),
            _ => panic!("the output has ended"),
        }
    }

    #[tokio::test]
    async fn a_new_reader_begins_with_what_did_not_arrive() {
        let backlog = Backlog::default();
        let (mut first, _) = backlog.reader();
        for word in ["arrived", "lost", "unsent"] {
            backlog.add(Source::Stdout, word.as_bytes()).await;
        }
        output(&mut first).await.1.confirm();
        let (_, in_flight) = output(&mut first).await;
        assert_eq!(output(&mut backlog.reader().0).await.0, "unsent");

        drop((first, in_flight));
        backlog.finish(Frames::Last("end".into())).await;
        let (mut second, skipped) = backlog.reader();
        assert_eq!((output(&mut second).await.0, skipped), ("lost".into(), Skipped { sent: 12, dropped: 0 }));
        output(&mut second).await.1.confirm();
        assert!(matches!(second.next().await.unwrap(), Piece::Ending(_)));
        assert!(backlog.0.borrow().segments.is_empty());
    }

    #[tokio::test]
    async fn a_client_that_counts_can_go_on_from_any_byte_that_it_has_not_acknowledged() {
        let (backlog, all) = (Backlog::default(), (0..900_000).map(|at| (at % 251) as u8).collect::<Vec<_>>());
        backlog.acknowledge(0);
        let mut first = backlog.reader_at(0).unwrap();
        for piece in all.chunks(7000) {
            backlog.add(Source::Stdout, piece).await;
            output(&mut first).await.1.confirm();
        }
        drop(first);
        for offset in [0, 1, 6999, 7000, 266_000, 500_001, 899_999] {
            let (mut reader, mut rest) = (backlog.reader_at(offset as u64).unwrap(), Vec::new());
            while offset + rest.len() < all.len() {
                rest.extend(output(&mut reader).await.0);
            }
            assert!(rest == all[offset..], "from {offset}");
        }

        backlog.acknowledge(600_000);
        assert_eq!(backlog.reader_at(0).err(), Some(532_000..=900_000));
        assert!(backlog.reader_at(600_000).is_ok() && backlog.reader_at(900_001).is_err());
        backlog.acknowledge(900_000);
        assert!(backlog.0.borrow().segments.is_empty() && backlog.0.borrow().tail.is_empty());
    }
}
