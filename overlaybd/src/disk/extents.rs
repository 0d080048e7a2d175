use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges with a value each. Neighbours with equal values are always joined.
pub(super) struct Extents<V> {
    /// Maps each extent's start to its end and its value.
    by_start: BTreeMap<u64, (u64, V)>,
}

impl<V: Copy + Eq> Extents<V> {
    pub fn new() -> Self {
        Self { by_start: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.by_start.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, V)> {
        self.by_start.iter().map(|(&start, &(end, value))| (start..end, value))
    }

    /// The value at the start of a non-empty range, and the offset up to which that answer holds within it.
    pub fn first_in(&self, range: Range<u64>) -> (Option<V>, u64) {
        match self.by_start.range(..=range.start).next_back() {
            Some((_, &(end, value))) if end > range.start => (Some(value), end.min(range.end)),
            _ => (None, self.by_start.range(range.clone()).next().map_or(range.end, |(&start, _)| start)),
        }
    }

    /// Splits a range into its extents and the gaps between them.
    pub fn within(&self, mut range: Range<u64>) -> impl Iterator<Item = (Range<u64>, Option<V>)> {
        std::iter::from_fn(move || {
            let (value, end) = (!range.is_empty()).then(|| self.first_in(range.clone()))?;
            Some((std::mem::replace(&mut range.start, end)..end, value))
        })
    }

    /// Whether all of a non-empty range has this value.
    pub fn covers(&self, range: Range<u64>, value: V) -> bool {
        self.first_in(range.clone()) == (Some(value), range.end)
    }

    /// Gives a non-empty range this value.
    pub fn set(&mut self, range: Range<u64>, value: V) {
        let Range { mut start, mut end } = range;
        // From right to left, take out each extent that overlaps or touches, and put back the parts that differ.
        let mut before = range.end + 1;
        while let Some((&old_start, &(old_end, old))) = self.by_start.range(..before).next_back()
            && old_end >= range.start
        {
            before = old_start;
            self.by_start.remove(&old_start);
            if old == value {
                (start, end) = (start.min(old_start), end.max(old_end));
                continue;
            }
            if old_end > range.end {
                self.by_start.insert(range.end, (old_end, old));
            }
            if old_start < range.start {
                self.by_start.insert(old_start, (range.start, old));
            }
        }
        self.by_start.insert(start, (end, value));
    }
}
