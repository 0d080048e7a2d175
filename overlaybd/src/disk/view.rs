use std::ops::Range;
use std::sync::Arc;

use super::extents::Extents;
use super::log::{Content, Record, Seal};
use super::top::Top;
use crate::Layer;

/// The location of the newest value of a range.
pub(super) enum Location {
    Top(Arc<Top>),
    Zeros,
    Lower,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SealedContent {
    InTop(usize),
    Zeros,
}

/// What a disk knows in memory about its tops.
pub(super) struct View {
    /// The top layers, oldest first. All but the last are sealed.
    pub tops: Vec<Arc<Top>>,
    pub seals: Vec<(Seal, Arc<Layer>)>,
    /// The ranges of the last top.
    pub writable: Extents<Content>,
    /// The ranges of all sealed tops, flattened so that a read costs the same after any number of seals.
    sealed: Extents<SealedContent>,
}

impl View {
    pub fn new() -> Self {
        Self { tops: Vec::new(), seals: Vec::new(), writable: Extents::new(), sealed: Extents::new() }
    }

    pub fn writable_top(&self) -> Arc<Top> {
        Arc::clone(&self.tops[self.seals.len()])
    }

    /// The location of the start of a non-empty range, and the offset up to which that answer holds within it.
    pub fn locate(&self, range: Range<u64>) -> (Location, u64) {
        match self.writable.first_in(range.clone()) {
            (Some(Content::Data), end) => (Location::Top(self.writable_top()), end),
            (Some(Content::Zeros), end) => (Location::Zeros, end),
            (None, end) => match self.sealed.first_in(range.start..end) {
                (Some(SealedContent::InTop(number)), end) => (Location::Top(Arc::clone(&self.tops[number])), end),
                (Some(SealedContent::Zeros), end) => (Location::Zeros, end),
                (None, end) => (Location::Lower, end),
            },
        }
    }

    /// Notes that the last top has become `layer`. The caller pushes the next top.
    pub fn seal(&mut self, seal: Seal, layer: Arc<Layer>) {
        let in_top = SealedContent::InTop(self.seals.len());
        for mapping in layer.mappings() {
            self.sealed
                .set(mapping.start..mapping.end, if mapping.is_zeroed() { SealedContent::Zeros } else { in_top });
        }
        self.writable = Extents::new();
        self.seals.push((seal, layer));
    }

    /// The shortest log that gives this view.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let seals = self.seals.iter().map(|&(seal, _)| Record::Seal(seal));
        seals.chain(self.writable.iter().map(|(range, content)| Record::Set(range, content)))
    }

    pub fn record_count(&self) -> usize {
        self.seals.len() + self.writable.len()
    }
}
