use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::extents::Extents;
use super::log::{Content, Record, Seal};
use super::top::Top;
use crate::Layer;
use crate::lsmt::Mapping;
use crate::runs::{Run, overlay, runs_of};

/// The location of the newest value of a range.
pub(super) enum Location {
    /// A top, and the position in its file.
    Top(Arc<Top>, u64),
    Zeros,
    Lower,
}

/// What the records since the last seal say about the writable top.
pub(super) struct Writable {
    pub contents: Extents<Content>,
    /// This covers all ranges that hold data.
    pub allocation: Allocation,
}

impl Writable {
    pub fn new(allocation: Allocation) -> Self {
        Self { contents: Extents::new(), allocation }
    }

    pub fn set(&mut self, range: &Range<u64>, content: Content) {
        if content == Content::Data {
            self.allocation.allocate(range);
        }
        self.contents.set(range.clone(), content);
    }

    /// The index that the top gets when it is sealed.
    pub fn mappings(&self) -> Vec<Mapping> {
        let (mut mappings, mut allocated) =
            (Vec::with_capacity(self.allocation.len()), self.allocation.iter().peekable());
        for (Range { mut start, end }, content) in self.contents.iter() {
            while content == Content::Data && start < end {
                while allocated.next_if(|blocks| blocks.end <= start).is_some() {}
                let blocks = allocated.peek().expect("data has a position");
                mappings.push(blocks.slice(start, end.min(blocks.end)));
                start = blocks.end;
            }
            if content == Content::Zeros {
                mappings.push(Mapping::zeroed(start, end));
            }
        }
        mappings
    }
}

/// What a disk knows in memory about its tops.
pub(super) struct View {
    /// The top layers, oldest first. All but the last are sealed.
    pub tops: Vec<Arc<Top>>,
    pub seals: Vec<(Seal, Arc<Layer>)>,
    pub writable: Writable,
    /// The ranges of all sealed tops, flattened so that a read costs the same after any number of seals.
    sealed: Vec<Run>,
}

impl View {
    pub fn new(writable: Writable) -> Self {
        Self { tops: Vec::new(), seals: Vec::new(), writable, sealed: Vec::new() }
    }

    pub fn writable_top(&self) -> Arc<Top> {
        Arc::clone(&self.tops[self.seals.len()])
    }

    /// The location of the start of a non-empty range, and the offset up to which that answer holds within it.
    pub fn locate(&self, range: Range<u64>) -> (Location, u64) {
        match self.writable.contents.first_in(range.clone()) {
            (Some(Content::Data), end) => {
                let piece =
                    self.writable.allocation.allocated(&(range.start..end)).next().expect("data has a position");
                (Location::Top(self.writable_top(), piece.position()), piece.end)
            }
            (Some(Content::Zeros), end) => (Location::Zeros, end),
            (None, end) => self.locate_sealed(range.start..end),
        }
    }

    fn locate_sealed(&self, range: Range<u64>) -> (Location, u64) {
        match self.sealed.get(self.sealed.partition_point(|run| run.mapping.end <= range.start)) {
            Some(Run { mapping, layer }) if mapping.start <= range.start => {
                let in_top = |position| Location::Top(Arc::clone(&self.tops[*layer]), position);
                (mapping.position_of(range.start).map_or(Location::Zeros, in_top), mapping.end.min(range.end))
            }
            next => (Location::Lower, next.map_or(range.end, |run| run.mapping.start.min(range.end))),
        }
    }

    /// Notes that the last top has become `layer`. The caller pushes the next top, and replaces `writable`.
    pub fn seal(&mut self, seal: Seal, layer: Arc<Layer>) {
        let runs = runs_of(&layer, self.seals.len());
        self.sealed = if self.sealed.is_empty() { runs } else { overlay(&self.sealed, &runs) };
        self.seals.push((seal, layer));
    }

    /// A short log that gives this view.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let seals = self.seals.iter().map(|&(seal, _)| Record::Seal(seal));
        let contents = self.writable.contents.iter().map(|(range, content)| Record::Set(range, content));
        seals.chain(self.writable.allocation.history().map(Record::Allocate)).chain(contents)
    }

    pub fn record_count(&self) -> usize {
        self.seals.len() + self.writable.allocation.len() + self.writable.contents.len()
    }
}
