//! The bytes of a sealed LSMT file: a 4 KiB header, data, an index of 16-byte slots and a 4 KiB trailer.

use std::io;

use crate::error::{require, unsupported};
use crate::fields::{put, u32_at, u64_at};
use crate::{SECTOR, Source};

/// The length of the header and of the trailer, and so the position of the first data.
pub(crate) const FRAME: u64 = 4096;
/// The largest disk whose every sector an index slot can name.
pub(crate) const MAX_SIZE: u64 = PADDING_OFFSET * SECTOR;
pub(crate) const MAGIC: &[u8; 24] =
    b"LSMT\x00\x01\x02\x00\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";

const USED_LEN_AT: usize = 24;
const FLAGS_AT: usize = 28;
const INDEX_OFFSET_AT: usize = 32;
const SLOTS_AT: usize = 40;
const VIRTUAL_SIZE_AT: usize = 48;
const UUID_AT: usize = 56;
const PARENT_UUID_AT: usize = 93;
const VERSION_AT: usize = 132;
const USED_LEN: u32 = 390;
const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";

const HEADER: u32 = 1;
const DATA_FILE: u32 = 2;
const SEALED: u32 = 4;

const SLOT: usize = 16;
const OFFSET_BITS: u32 = 50;
const PADDING_OFFSET: u64 = (1 << OFFSET_BITS) - 1;
const ZEROED_BIT: u64 = 1 << 55;
const MAX_SLOT_BYTES: u64 = 16383 * SECTOR;
/// The most slots that upstream accepts. A file may have more here only if it also has as many bytes, so that a small
/// compressed file cannot demand a huge index.
const UPSTREAM_MAX_SLOTS: u64 = 1_000_000;
const INDEX_READ_BYTES: u64 = 1 << 20;

/// A range of the disk and where the file keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The position in the file. Zero, where the header lies, marks a range that reads as zeros.
    position: u64,
}

impl Mapping {
    pub fn data(start: u64, end: u64, position: u64) -> Self {
        assert!(position >= FRAME, "data cannot lie in the header");
        Self { start, end, position }
    }

    pub fn zeroed(start: u64, end: u64) -> Self {
        Self { start, end, position: 0 }
    }

    /// The place in the file of the disk's byte `offset`, or `None` for a zeroed range.
    pub fn position_of(&self, offset: u64) -> Option<u64> {
        (self.position != 0).then(|| self.position + (offset - self.start))
    }

    /// The place in the file of the first byte of a range that holds data.
    pub fn position(&self) -> u64 {
        self.position_of(self.start).expect("the range holds data")
    }

    pub fn is_zeroed(&self) -> bool {
        self.position == 0
    }

    /// The part from `start` to `end`, both inside this mapping.
    pub fn slice(&self, start: u64, end: u64) -> Self {
        Self { start, end, position: self.position_of(start).unwrap_or(0) }
    }

    /// Grows by `next` if that continues it on the disk and in the file, and returns whether it did.
    pub fn join(&mut self, next: Self) -> bool {
        let continues = self.end == next.start && self.slice(next.start, next.end) == next;
        if continues {
            self.end = next.end;
        }
        continues
    }
}

/// Appends `next`, or joins it to the last mapping.
pub(crate) fn push_mapping(mappings: &mut Vec<Mapping>, next: Mapping) {
    if !mappings.last_mut().is_some_and(|last| last.join(next)) {
        mappings.push(next);
    }
}

fn frame(flags: u32, virtual_size: u64) -> [u8; FRAME as usize] {
    let mut frame = [0; FRAME as usize];
    put(&mut frame, 0, MAGIC);
    put(&mut frame, USED_LEN_AT, USED_LEN.to_le_bytes());
    put(&mut frame, FLAGS_AT, flags.to_le_bytes());
    put(&mut frame, VIRTUAL_SIZE_AT, virtual_size.to_le_bytes());
    // Layers are addressed by content, so equal content must give equal bytes.
    put(&mut frame, UUID_AT, NIL_UUID);
    put(&mut frame, PARENT_UUID_AT, NIL_UUID);
    put(&mut frame, VERSION_AT, [1, 1]);
    frame
}

/// The header of a file that is written in one go.
pub(crate) fn commit_header(virtual_size: u64) -> [u8; FRAME as usize] {
    frame(HEADER | DATA_FILE | SEALED, virtual_size)
}

/// The header of a writable file, which sealing in place leaves as it is.
pub(crate) fn writable_header(virtual_size: u64) -> [u8; FRAME as usize] {
    frame(HEADER | DATA_FILE, virtual_size)
}

fn slot(offset_word: u64, position_word: u64) -> [u8; SLOT] {
    (u128::from(position_word) << 64 | u128::from(offset_word)).to_le_bytes()
}

/// The index and the trailer, to be written at `index_offset`.
pub(crate) fn encode_tail(mappings: &[Mapping], index_offset: u64, virtual_size: u64) -> Vec<u8> {
    let mut tail = Vec::with_capacity(mappings.len() * SLOT + 2 * FRAME as usize);
    for mapping in mappings {
        let mut start = mapping.start;
        while start < mapping.end {
            // Cutting on the 4 KiB grid keeps each page of a long mapping within one slot.
            let end = mapping.end.min((start + MAX_SLOT_BYTES) / 4096 * 4096);
            // Upstream range-checks the position of a zeroed slot too.
            let position = mapping.position_of(start).map_or(ZEROED_BIT | (FRAME / SECTOR), |at| at / SECTOR);
            tail.extend(slot((start / SECTOR) | (((end - start) / SECTOR) << OFFSET_BITS), position));
            start = end;
        }
    }
    while !tail.len().is_multiple_of(FRAME as usize) {
        tail.extend(slot(PADDING_OFFSET, 0));
    }
    let mut trailer = frame(DATA_FILE | SEALED, virtual_size);
    put(&mut trailer, INDEX_OFFSET_AT, index_offset.to_le_bytes());
    put(&mut trailer, SLOTS_AT, ((tail.len() / SLOT) as u64).to_le_bytes());
    tail.extend(trailer);
    tail
}

/// Validates a sealed file and returns its virtual size and its mappings, ascending and disjoint.
///
/// `stored_size` is the length of the file before any decompression.
pub(crate) fn load(file: &dyn Source, stored_size: u64) -> io::Result<(u64, Vec<Mapping>)> {
    require!(file.size() >= 2 * FRAME, "{} bytes are too few for an LSMT header and trailer", file.size());
    let mut frame = [0; FRAME as usize];
    file.read_exact_at(&mut frame, 0)?;
    require!(frame.starts_with(MAGIC), "it has no LSMT header");
    require!(u32_at(&frame, FLAGS_AT) & (HEADER | DATA_FILE) == HEADER | DATA_FILE, "its LSMT header has wrong flags");

    let trailer_at = file.size() - FRAME;
    file.read_exact_at(&mut frame, trailer_at)?;
    require!(frame.starts_with(MAGIC), "it has no LSMT trailer, so it is cut short or was never sealed");
    let flags = u32_at(&frame, FLAGS_AT) & (HEADER | DATA_FILE | SEALED);
    require!(flags == DATA_FILE | SEALED, "its LSMT trailer has wrong flags");
    let size = u64_at(&frame, VIRTUAL_SIZE_AT);
    require!(size <= MAX_SIZE && size.is_multiple_of(SECTOR), "its virtual size of {size} bytes is impossible");

    let (index_offset, slots) = (u64_at(&frame, INDEX_OFFSET_AT), u64_at(&frame, SLOTS_AT));
    require!(
        (FRAME..=trailer_at).contains(&index_offset) && slots <= (trailer_at - index_offset) / SLOT as u64,
        "its index of {slots} slots at byte {index_offset} does not fit between header and trailer"
    );
    if slots > UPSTREAM_MAX_SLOTS.max(stored_size) {
        return Err(unsupported(format!("an index of {slots} slots in {stored_size} stored bytes")));
    }
    // A size of zero defers to the layers below.
    let disk_end = if size == 0 { MAX_SIZE } else { size };
    Ok((size, load_index(file, index_offset, slots * SLOT as u64, disk_end)?))
}

fn load_index(file: &dyn Source, index_offset: u64, len: u64, disk_end: u64) -> io::Result<Vec<Mapping>> {
    file.prefetch(index_offset..index_offset + len);
    let mut mappings = Vec::new();
    let mut buf = vec![0; len.min(INDEX_READ_BYTES) as usize];
    for done in (0..len).step_by(INDEX_READ_BYTES as usize) {
        let slots = &mut buf[..(len - done).min(INDEX_READ_BYTES) as usize];
        file.read_exact_at(slots, index_offset + done)?;
        for slot in slots.chunks_exact(SLOT) {
            let Some(mapping) = decode_slot(slot, index_offset)? else { continue };
            let free_from = mappings.last().map_or(0, |last: &Mapping| last.end);
            require!(mapping.start >= free_from, "its mapping of disk offset {} is out of order", mapping.start);
            require!(mapping.end <= disk_end, "its mapping of disk offset {} ends past the disk", mapping.start);
            push_mapping(&mut mappings, mapping);
        }
    }
    mappings.shrink_to_fit();
    Ok(mappings)
}

fn decode_slot(slot: &[u8], data_end: u64) -> io::Result<Option<Mapping>> {
    let (offset_word, position_word) = (u64_at(slot, 0), u64_at(slot, 8));
    if offset_word & PADDING_OFFSET == PADDING_OFFSET {
        return Ok(None);
    }
    let start = (offset_word & PADDING_OFFSET) * SECTOR;
    let len = (offset_word >> OFFSET_BITS) * SECTOR;
    // The top byte is a tag that upstream uses in memory and does not clear on writing.
    let position = (position_word & (ZEROED_BIT - 1)) * SECTOR;
    let zeroed = position_word & ZEROED_BIT != 0;
    require!(len != 0, "its mapping of disk offset {start} is empty");
    require!(
        (FRAME..=data_end).contains(&position) && (zeroed || len <= data_end - position),
        "its mapping of disk offset {start} points outside the data"
    );
    Ok(Some(if zeroed { Mapping::zeroed(start, start + len) } else { Mapping::data(start, start + len, position) }))
}
