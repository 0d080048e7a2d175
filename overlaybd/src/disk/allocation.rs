//! Where the blocks of a disk lie in the writable top's file.
//!
//! A block gets the next free position when it is first written, and keeps it for as long as the top lasts. Scattered
//! writes so fill the file from its start, which the host's file system stores and syncs far more cheaply than holes
//! between them. The positions follow from the order of the log's records, and are not stored.

use std::ops::Range;

use smallvec::SmallVec;

use super::extents::Extents;
use crate::lsmt::{FRAME, Mapping};

/// Whole blocks keep a guest's pages aligned with the host's.
const BLOCK: u64 = 4096;

/// The parts of one request. Most have one, and so need no memory from the heap.
pub(super) type Pieces = SmallVec<[Mapping; 4]>;

pub(super) struct Allocation {
    /// What to add to an offset, with wrapping, for its position.
    shifts: Extents<u64>,
    /// The first free position.
    end: u64,
    disk_size: u64,
}

impl Allocation {
    pub fn new(disk_size: u64) -> Self {
        Self { shifts: Extents::new(), end: FRAME, disk_size }
    }

    pub fn len(&self) -> usize {
        self.shifts.len()
    }

    /// Maps a non-empty range to the positions that it has after [`Self::allocate`].
    pub fn plan(&self, range: &Range<u64>) -> Pieces {
        let mut pieces = Pieces::new();
        for blocks in self.blocks(range) {
            let piece = blocks.slice(blocks.start.max(range.start), blocks.end.min(range.end));
            if !pieces.last_mut().is_some_and(|last| last.join(piece)) {
                pieces.push(piece);
            }
        }
        pieces
    }

    /// Maps the parts of a non-empty range that have positions already.
    pub fn allocated(&self, range: &Range<u64>) -> impl Iterator<Item = Mapping> {
        self.shifts.within(range.clone()).filter_map(|(part, shift)| Some(shifted(part, shift?)))
    }

    /// Gives a position to each block of a non-empty range that has none.
    pub fn allocate(&mut self, range: &Range<u64>) {
        let new = Pieces::from_iter(self.blocks(range).filter(|blocks| blocks.position() >= self.end));
        for blocks in new {
            self.shifts.set(blocks.start..blocks.end, blocks.position().wrapping_sub(blocks.start));
            self.end += blocks.end - blocks.start;
        }
    }

    /// All that has a position, in the order of the disk.
    pub fn iter(&self) -> impl Iterator<Item = Mapping> {
        self.shifts.iter().map(|(range, shift)| shifted(range, shift))
    }

    /// The ranges that give this allocation when they are allocated one after the other.
    pub fn history(&self) -> impl Iterator<Item = Range<u64>> {
        let mut all = Vec::from_iter(self.iter());
        all.sort_unstable_by_key(Mapping::position);
        all.into_iter().map(|blocks| blocks.start..blocks.end)
    }

    /// Maps the blocks that a range touches. Those without a position get the next free ones.
    fn blocks(&self, range: &Range<u64>) -> impl Iterator<Item = Mapping> {
        let whole = range.start - range.start % BLOCK..range.end.next_multiple_of(BLOCK).min(self.disk_size);
        let mut free = self.end;
        self.shifts.within(whole).map(move |(part, shift)| match shift {
            Some(shift) => shifted(part, shift),
            None => {
                let position = free;
                free += part.end - part.start;
                Mapping::data(part.start, part.end, position)
            }
        })
    }
}

fn shifted(range: Range<u64>, shift: u64) -> Mapping {
    Mapping::data(range.start, range.end, range.start.wrapping_add(shift))
}
