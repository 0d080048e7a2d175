use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Named;
use crate::index::{Index, Method};
use crate::runs::{Run, overlay, runs_of};
use crate::{Error, Layer, Result, Transfer, bounds, layer};

/// Upstream's limit: it numbers layers with one byte.
const MAX_LAYERS: usize = 255;

/// Read-only layers seen as one image. The highest layer that maps a sector wins; the rest reads as zeros.
///
/// The indexes are flattened once, so a read is one search however many layers there are.
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    size: u64,
    /// The runs that hold data, ascending and disjoint.
    runs: Vec<Run>,
    index: Index,
}

impl Stack {
    /// Stacks up to 255 layers, bottom first.
    pub fn new(layers: Vec<Arc<Layer>>) -> Result<Self> {
        if layers.len() > MAX_LAYERS {
            return Err(Error::TooDeep { layers: layers.len() });
        }
        let size = layers.iter().rev().map(|layer| layer.size()).find(|&size| size != 0).unwrap_or(0);
        let mut runs = flatten(&layers, 0);
        runs.retain(|run| !run.mapping.is_zeroed() && run.mapping.start < size);
        if let Some(last) = runs.last_mut() {
            last.mapping.end = last.mapping.end.min(size);
        }
        runs.shrink_to_fit();
        let index = Index::new(runs.iter().map(|run| run.mapping.end), Method::fastest());
        Ok(Self { layers, size, runs, index })
    }

    /// The size of the highest layer that states one, or zero.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The layers, with the bottom one first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    /// Streams one layer that can take the place of all these in any stack of their size. It leaves out what they hide
    /// of each other, and keeps their ranges of zeros, which hide whatever lies below.
    pub fn write_merged(&self, out: impl Write) -> Result<()> {
        let end = if self.size == 0 { u64::MAX } else { self.size };
        let parts = flatten(&self.layers, 0)
            .into_iter()
            .take_while(|run| run.mapping.start < end)
            .map(|run| (&*self.layers[run.layer], run.mapping.slice(run.mapping.start, run.mapping.end.min(end))));
        layer::copy(parts, self.size, "the merged layer".to_owned(), out)
    }

    /// Fills `buf` from `offset`. Neither needs to be aligned.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        bounds::bytes(offset, buf.len() as u64, self.size)?;
        self.read_extended(buf, offset)
    }

    /// The ranges that hold data, ascending and with neighbours joined. Everything else reads as zeros.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs
            .chunk_by(|left, right| left.mapping.end == right.mapping.start)
            .map(|joined| joined[0].mapping.start..joined[joined.len() - 1].mapping.end)
    }

    /// The ranges that cannot be read without fetching, ascending and with neighbours joined. Each layer is asked about
    /// aligned pieces of `step` bytes of its file.
    pub fn remote_ranges(&self, step: u64) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for run in &self.runs {
            let mut start = run.mapping.start;
            while start < run.mapping.end {
                let position = run.position_of(start);
                let len = (step - position % step).min(run.mapping.end - start);
                if !self.layers[run.layer].file().is_local(position..position + len) {
                    match ranges.last_mut() {
                        Some(last) if last.end == start => last.end += len,
                        _ => ranges.push(start..start + len),
                    }
                }
                start += len;
            }
        }
        ranges
    }

    /// The runs that end after `offset`.
    fn runs_from(&self, offset: u64) -> impl Iterator<Item = &Run> {
        self.runs[self.index.passed(offset)..].iter().skip_while(move |run| run.mapping.end <= offset)
    }

    pub(crate) fn read_with(&self, range: Range<u64>, transfer: impl Transfer) -> Result<bool> {
        let covers = |run: &&Run| run.mapping.start <= range.start && range.end <= run.mapping.end;
        let Some(run) = self.runs_from(range.start).next().filter(covers) else { return Ok(false) };
        let layer = &self.layers[run.layer];
        let Some(file) = layer.file().plain_file() else { return Ok(false) };
        transfer(file, run.position_of(range.start)).named(layer.name()).map(|()| true)
    }

    /// Reads as if zeros followed the image, for a disk that is larger than its layers.
    pub(crate) fn read_extended(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        let end = offset + buf.len() as u64;
        let (mut filled, mut outcome) = (0, Ok(()));
        for run @ Run { mapping, layer } in self.runs_from(offset).take_while(|run| run.mapping.start < end) {
            let start = mapping.start.max(offset);
            let part = (start - offset) as usize..(mapping.end.min(end) - offset) as usize;
            buf[filled..part.start].fill(0);
            filled = part.end;
            match self.layers[*layer].read_file(&mut buf[part], run.position_of(start)) {
                // Continuing lets all parts be fetched concurrently.
                Err(error) if error.would_block() => outcome = Err(error),
                other => other?,
            }
        }
        buf[filled..].fill(0);
        outcome
    }
}

/// Merges by halves, so each mapping is copied at most eight times rather than once per layer above it.
fn flatten(layers: &[Arc<Layer>], first: usize) -> Vec<Run> {
    match layers {
        [] => Vec::new(),
        [only] => runs_of(only, first),
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            overlay(&flatten(lower, first), &flatten(upper, first + lower.len()))
        }
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack").field("layers", &self.layers).field("size", &self.size).finish_non_exhaustive()
    }
}
