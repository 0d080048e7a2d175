//! Tracks the pages of files that are mapped for writing.
//!
//! The kernel writes a dirty page back whole, which would undo what another guest has written to its other bytes. The
//! agent therefore keeps a copy of each page as the kernel read it, and sends only the bytes that differ.
//!
//! The kernel does not report which pages it has evicted. When the copies take too much memory, the agent ends a
//! *round*: it makes the kernel drop those pages, and keeps their copies for one more round. That outlasts the
//! write-backs that were already under way, which the kernel limits to a far smaller share of memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use aenv_proto::volume::{OpenFile, Request};
use procfs::{Current, Meminfo};
use rustix::io::Result;

use super::fuse::PAGE_BYTES;
use super::mount::{Mount, Requester};

/// A round has at least this many pages, which is 16 MiB.
const MIN_ROUND: usize = 4096;
/// A round lasts until its pages would fill the available memory divided by this.
const AVAILABLE_PER_ROUND: usize = 8;
/// How long a read waits for each [`MIN_ROUND`] by which reads have outrun the dropping of pages. It cannot wait for
/// that to end, which may need the pages that it has locked.
const THROTTLE: Duration = Duration::from_millis(100);

/// Pages by inode and offset.
type Pages = BTreeMap<(u64, u64), Box<[u8; PAGE_BYTES]>>;

#[derive(Default)]
pub struct Originals {
    current: Pages,
    /// The pages of the last round, which the kernel has been told to drop.
    former: Pages,
    /// The round cannot end before it has [`MIN_ROUND`] pages more than this.
    counted: usize,
    is_dropping: bool,
}

impl Originals {
    /// The kernel now has `count` bytes from `offset` on: `data`, and zeros past its end.
    fn note(&mut self, inode: u64, offset: u64, count: usize, data: &[u8]) {
        let mut parts = data.chunks(PAGE_BYTES);
        for offset in (offset..offset + count as u64).step_by(PAGE_BYTES) {
            let part = parts.next().unwrap_or_default();
            let mut page = self.former.remove(&(inode, offset)).unwrap_or_else(|| Box::new([0; PAGE_BYTES]));
            page[..part.len()].copy_from_slice(part);
            page[part.len()..].fill(0);
            self.current.insert((inode, offset), page);
        }
    }

    /// If the round is over, begins the next and returns what the kernel has to drop of each inode.
    fn end_round(&mut self, available_pages: impl FnOnce() -> usize) -> Option<BTreeMap<u64, Range<u64>>> {
        if self.is_dropping || self.current.len() < self.counted + MIN_ROUND {
            return None;
        }
        self.counted = self.current.len();
        if self.counted < available_pages() / AVAILABLE_PER_ROUND {
            return None;
        }
        (self.former, self.is_dropping) = (std::mem::take(&mut self.current), true);
        let mut ranges = BTreeMap::new();
        for &(inode, offset) in self.former.keys() {
            ranges.entry(inode).or_insert(offset..offset).end = offset + PAGE_BYTES as u64;
        }
        Some(ranges)
    }

    fn note_dropped(&mut self) {
        (self.counted, self.is_dropping) = (self.current.len(), false);
    }

    /// Returns the data of a [`Request::Patch`].
    fn patch(&self, inode: u64, offset: u64, data: &[u8]) -> Vec<u8> {
        let mut patch = Vec::with_capacity(data.len() + data.len().div_ceil(8));
        patch.extend_from_slice(data);
        for (offset, page) in (offset..).step_by(PAGE_BYTES).zip(data.chunks(PAGE_BYTES)) {
            match self.current.get(&(inode, offset)).or_else(|| self.former.get(&(inode, offset))) {
                Some(original) => patch.extend(page.chunks(8).zip(original.chunks(8)).map(differences)),
                None => patch.resize(patch.len() + page.len().div_ceil(8), u8::MAX),
            }
        }
        patch
    }

    pub fn forget(&mut self, inode: u64) {
        let before = self.current.len() + self.former.len();
        for pages in [&mut self.current, &mut self.former] {
            pages.retain(|&(of, _), _| of != inode);
        }
        self.counted = self.counted.min(self.current.len());
        if before - self.current.len() - self.former.len() >= MIN_ROUND {
            // SAFETY: it takes no pointer, and only gives the allocator's free pages back to the kernel.
            unsafe { libc::malloc_trim(0) };
        }
    }
}

/// Returns a bit for each byte that differs.
fn differences((new, old): (&[u8], &[u8])) -> u8 {
    new.iter().zip(old).rev().fold(0, |bits, (new, old)| bits << 1 | u8::from(new != old))
}

impl Mount {
    /// Records a read into the page cache.
    pub fn note_read(&self, inode: u64, offset: u64, count: u32, data: &[u8]) {
        self.note_pages(inode, offset, count, data);
        let rounds_ahead = {
            let originals = &self.state().files.originals;
            if originals.is_dropping { originals.current.len() / MIN_ROUND } else { 0 }
        };
        if rounds_ahead > 0 {
            std::thread::sleep(THROTTLE * rounds_ahead as u32);
        }
    }

    /// Ends a round if one is due. Call it only from a thread with no request to answer, as it waits for other
    /// requests.
    pub fn limit_originals(&self) {
        let available = || Meminfo::current().ok().and_then(|it| it.mem_available).unwrap_or(0) as usize / PAGE_BYTES;
        let Some(ranges) = self.state().files.originals.end_round(available) else { return };
        ranges.into_iter().for_each(|(inode, bytes)| self.device.drop_range(inode, bytes));
        self.state().files.originals.note_dropped();
    }

    fn note_pages(&self, inode: u64, offset: u64, count: u32, data: &[u8]) {
        let files = &mut self.state().files;
        files.note_pages(inode);
        if files.is_writable(inode) {
            files.originals.note(inode, offset, count as usize, data);
        }
    }

    pub fn write_back(&self, file: OpenFile, offset: u64, data: &[u8]) -> Result<()> {
        let (inode, count) = (file.inode, data.len() as u32);
        let patch = self.state().files.originals.patch(inode, offset, data);
        self.call_for(Requester { file: Some(file), writer: None }, Request::Patch { inode, offset, count }, &patch)?;
        self.note_pages(inode, offset, count, data);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_chooses_the_changed_bytes_and_all_of_an_unknown_page() {
        let (mut originals, mut data) = (Originals::default(), vec![7; PAGE_BYTES + 10]);
        originals.note(1, 0, PAGE_BYTES, &data[..20]);
        data[20..PAGE_BYTES].fill(0);
        (data[1], data[30]) = (8, 8);
        let chosen = originals.patch(1, 0, &data).split_off(data.len());
        assert_eq!(chosen, [&[0b10, 0, 0, 0b100_0000][..], &[0; 508], &[u8::MAX; 2]].concat());
    }

    #[test]
    fn a_copy_is_kept_for_a_round_after_the_kernel_has_dropped_its_page() {
        const ROUND: usize = MIN_ROUND * PAGE_BYTES;
        let knows_first = |originals: &Originals| originals.patch(1, 0, &[0])[1] == 0;
        let mut originals = Originals::default();
        originals.note(1, 0, ROUND, &[]);
        assert_eq!(originals.end_round(|| usize::MAX), None);
        originals.note(2, 4096, ROUND, &[]);
        assert_eq!(originals.end_round(|| 0), Some([(1, 0..ROUND as u64), (2, 4096..4096 + ROUND as u64)].into()));
        originals.note(3, 0, ROUND, &[]);
        assert_eq!(originals.end_round(|| 0), None);
        originals.note_dropped();
        assert!(originals.end_round(|| 0).is_none() && knows_first(&originals));
        originals.note(4, 0, ROUND, &[]);
        assert!(originals.end_round(|| 0).is_some() && !knows_first(&originals));
    }
}
