//! Merging the indexes of layers that lie on top of each other.

use std::ops::Range;

use crate::Layer;
use crate::lsmt::Mapping;

/// A mapping, or the part of one that no higher layer hides.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub mapping: Mapping,
    /// The layer's number, counted from the bottom.
    pub layer: usize,
}

impl Run {
    fn slice(&self, start: u64, end: u64) -> Self {
        Self { mapping: self.mapping.slice(start, end), layer: self.layer }
    }

    pub fn position_of(&self, offset: u64) -> u64 {
        self.mapping.position_of(offset).expect("zeroed runs are dropped")
    }
}

pub(crate) fn runs_of(layer: &Layer, number: usize) -> Vec<Run> {
    layer.mappings().iter().map(|&mapping| Run { mapping, layer: number }).collect()
}

/// Returns `upper` together with what it leaves visible of `lower`. All three are ascending and disjoint.
pub(crate) fn overlay(lower: &[Run], upper: &[Run]) -> Vec<Run> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut lower = lower.iter().peekable();
    let mut show_lower = |merged: &mut Vec<Run>, gap: Range<u64>| {
        while let Some(run) = lower.peek() {
            let (start, end) = (run.mapping.start.max(gap.start), run.mapping.end.min(gap.end));
            if start < end {
                merged.push(run.slice(start, end));
            }
            if run.mapping.end > gap.end {
                break;
            }
            lower.next();
        }
    };
    let mut covered = 0;
    for run in upper {
        show_lower(&mut merged, covered..run.mapping.start);
        merged.push(*run);
        covered = run.mapping.end;
    }
    show_lower(&mut merged, covered..u64::MAX);
    merged
}
