//! The log that records which ranges of the top layer are in use, and where each top layer was sealed.
//!
//! A header sector is followed by 32-byte records, each with its own number and checksum. The header counts the
//! *committed* records: those that reached storage, along with their data, before the count did. They must all be
//! intact. Later records may have reached storage ahead of their data, so they are trusted only while the epoch in the
//! header is still the host's.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::storage::{Directory, Epoch, StoredFile};
use crate::error::{Named, damaged, require, unsupported};
use crate::fields::{array_at, checksum_holds, put, put_checksum, u32_at, u64_at};
use crate::{Error, Result, SECTOR, bounds};

pub(super) const FILE: &str = "log";
pub(super) const NEXT_FILE: &str = "log.next";

const MAGIC: &[u8; 8] = b"AENVDISK";
const VERSION: u32 = 2;
/// In this version, each top begins with the whole disk allocated, in the order of the disk.
const PREALLOCATED_VERSION: u32 = 1;
const VERSION_AT: usize = 8;
const SIZE_AT: usize = 16;
const COMMITTED_AT: usize = 24;
const EPOCH_AT: usize = 32;
/// The header is one sector, so that rewriting it is atomic.
const HEADER: usize = SECTOR as usize;
/// A record's size divides a sector, so that no record is torn.
const RECORD: usize = 32;
const REPLAY_RECORDS: u64 = 32 << 10;
/// An epoch that no host ever has.
const NO_EPOCH: Epoch = [0; _];

/// What a top layer holds in a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Data,
    Zeros,
}

/// The length and checksum of the index and trailer that seal a top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seal {
    pub len: u64,
    pub crc: u32,
}

#[derive(Clone, Debug)]
pub(super) enum Record {
    /// Data also allocates its range.
    Set(Range<u64>, Content),
    /// Only a compacted log has these.
    Allocate(Range<u64>),
    Seal(Seal),
}

impl Record {
    fn encode(&self, number: u64) -> [u8; RECORD] {
        let (kind, first, second): (u32, u64, u64) = match self {
            Self::Set(range, Content::Data) => (1, range.start, range.end - range.start),
            Self::Set(range, Content::Zeros) => (2, range.start, range.end - range.start),
            Self::Seal(seal) => (3, seal.crc.into(), seal.len),
            Self::Allocate(range) => (4, range.start, range.end - range.start),
        };
        let mut bytes = [0; RECORD];
        put(&mut bytes, 0, number.to_le_bytes());
        put(&mut bytes, 8, first.to_le_bytes());
        put(&mut bytes, 16, second.to_le_bytes());
        put(&mut bytes, 24, kind.to_le_bytes());
        put_checksum(&mut bytes);
        bytes
    }

    fn decode(bytes: &[u8], number: u64, disk_size: u64) -> Option<Self> {
        if !checksum_holds(bytes) || u64_at(bytes, 0) != number {
            return None;
        }
        let (first, second) = (u64_at(bytes, 8), u64_at(bytes, 16));
        let range = || bounds::sectors(first, second, disk_size).ok().filter(|range| !range.is_empty());
        match u32_at(bytes, 24) {
            1 => Some(Self::Set(range()?, Content::Data)),
            2 => Some(Self::Set(range()?, Content::Zeros)),
            3 => Some(Self::Seal(Seal { crc: first.try_into().ok()?, len: second })),
            4 => Some(Self::Allocate(range()?)),
            _ => None,
        }
    }
}

pub(super) struct Log {
    pub file: Arc<dyn StoredFile>,
    pub name: String,
    pub disk_size: u64,
    pub records: u64,
    pub committed: u64,
    epoch: Epoch,
    version: u32,
}

fn position(record: u64) -> u64 {
    HEADER as u64 + record * RECORD as u64
}

impl Log {
    /// Writes a log in which all of `records` count as committed, without syncing it.
    pub fn create(
        dir: &dyn Directory,
        file_name: &str,
        disk_size: u64,
        records: impl Iterator<Item = Record>,
    ) -> Result<Self> {
        let mut bytes = vec![0; HEADER];
        let mut count = 0;
        for record in records {
            bytes.extend(record.encode(count));
            count += 1;
        }
        let name = dir.name_of(FILE);
        let file = dir.create(file_name).named(&name)?;
        let log =
            Self { file, name, disk_size, records: count, committed: count, epoch: dir.epoch(), version: VERSION };
        put(&mut bytes, 0, log.header());
        log.file.write(&bytes, 0).named(&log.name)?;
        Ok(log)
    }

    /// Reads the header and works out how many records to trust. Changes nothing.
    pub fn open(dir: &dyn Directory) -> Result<Self> {
        let name = dir.name_of(FILE);
        let no_disk = || Error::NoDisk { name: dir.name().to_owned() };
        let file = match dir.open(FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(no_disk()),
            opened => opened.named(&name)?,
        };
        let file_size = file.size().named(&name)?;
        let mut header = [0; HEADER];
        file.read(&mut header[..file_size.min(HEADER as u64) as usize], 0).named(&name)?;
        if header == [0; HEADER] {
            return Err(no_disk());
        }
        Self::from_header(file, &name, &header, file_size, dir.epoch()).named(&name)
    }

    fn from_header(
        file: Arc<dyn StoredFile>,
        name: &str,
        header: &[u8],
        file_size: u64,
        now: Epoch,
    ) -> io::Result<Self> {
        require!(file_size >= HEADER as u64 && header.starts_with(MAGIC), "it has no header");
        require!(checksum_holds(header), "its header fails its checksum");
        let version = u32_at(header, VERSION_AT);
        if version != VERSION && version != PREALLOCATED_VERSION {
            return Err(unsupported(format!("version {version} of the writable disk format")));
        }
        let (disk_size, committed) = (u64_at(header, SIZE_AT), u64_at(header, COMMITTED_AT));
        require!(bounds::disk_size(disk_size, 0).is_ok(), "its disk size of {disk_size} bytes is impossible");
        let present = (file_size - HEADER as u64) / RECORD as u64;
        require!(present >= committed, "only {present} of its {committed} flushed records remain");
        let epoch = array_at(header, EPOCH_AT);
        let records = if epoch == now { present } else { committed };
        Ok(Self { file, name: name.to_owned(), disk_size, records, committed, epoch, version })
    }

    /// The allocation with which each top of this log begins.
    pub fn first_allocation(&self) -> Allocation {
        let mut allocation = Allocation::new(self.disk_size);
        if self.version == PREALLOCATED_VERSION {
            allocation.allocate(&(0..self.disk_size));
        }
        allocation
    }

    pub fn is_from(&self, epoch: Epoch) -> bool {
        self.epoch == epoch
    }

    pub fn replay(&self, mut apply: impl FnMut(Record)) -> Result<()> {
        let mut buf = vec![0; self.records.min(REPLAY_RECORDS) as usize * RECORD];
        for first in (0..self.records).step_by(REPLAY_RECORDS as usize) {
            let batch = &mut buf[..(self.records - first).min(REPLAY_RECORDS) as usize * RECORD];
            self.file.read(batch, position(first)).named(&self.name)?;
            for (bytes, number) in batch.chunks_exact(RECORD).zip(first..) {
                let record = Record::decode(bytes, number, self.disk_size);
                apply(record.ok_or_else(|| damaged(format!("its record {number} is invalid"))).named(&self.name)?);
            }
        }
        Ok(())
    }

    /// Takes the log over after a replay. The untrusted records are removed first, because the new epoch would
    /// otherwise make them look valid.
    pub fn adopt(&mut self, epoch: Epoch) -> Result<()> {
        self.drop_tail()?;
        self.epoch = epoch;
        self.write_header()
    }

    /// Appends a record. After an error the record may still be in the file, so call [`drop_tail`](Self::drop_tail).
    pub fn append(&mut self, record: &Record) -> Result<()> {
        self.file.write(&record.encode(self.records), position(self.records)).named(&self.name)?;
        self.records += 1;
        Ok(())
    }

    pub fn drop_tail(&self) -> Result<()> {
        self.file.resize(position(self.records)).named(&self.name)
    }

    /// Declares the first `records` committed. They and their data must be synced already.
    pub fn commit(&mut self, records: u64) -> Result<()> {
        let before = std::mem::replace(&mut self.committed, records);
        self.write_header().inspect_err(|_| self.committed = before)
    }

    /// Makes the next open discard the uncommitted records, as it would after a power cut.
    pub fn invalidate_epoch(&mut self) {
        self.epoch = NO_EPOCH;
        if self.write_header().is_err() {
            // The storage is failing, and the caller already reports that. Truncating the log is the only other way to
            // record it.
            let _ = self.file.resize(position(self.committed));
        }
    }

    fn header(&self) -> [u8; HEADER] {
        let mut header = [0; HEADER];
        put(&mut header, 0, MAGIC);
        put(&mut header, VERSION_AT, self.version.to_le_bytes());
        put(&mut header, SIZE_AT, self.disk_size.to_le_bytes());
        put(&mut header, COMMITTED_AT, self.committed.to_le_bytes());
        put(&mut header, EPOCH_AT, self.epoch);
        put_checksum(&mut header);
        header
    }

    fn write_header(&self) -> Result<()> {
        self.file.write(&self.header(), 0).named(&self.name)
    }

    /// Returns whether the log is worth compacting into its `live` records.
    ///
    /// Compacting costs a flush, so the allowance of 1/64 of the disk lets a guest fill the disk in 4 KiB writes
    /// without one. The cap keeps a replay under a second.
    pub fn is_overgrown(&self, live: usize) -> bool {
        let allowance = (self.disk_size / 64).clamp(1 << 10, 32 << 20) / RECORD as u64;
        self.records > allowance + 2 * live as u64
    }
}
