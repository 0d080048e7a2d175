//! Restoring a snapshot on the view of an ancestor.
//!
//! A VMM maps one file, and the page cache goes by file. So the view of a new snapshot starts cold, although nearly all
//! of it is cached in the view that it came from. Where the two differ by little, the VMM maps the old one, and gets the
//! difference written into its private mapping before the guest runs.

use std::io::{self, BufRead, BufWriter, Write};

use overlaybd::Stack;
use serde::{Deserialize, Serialize};

use super::{Mapped, MemoryImage, PAGE, PageHashes};
use crate::error::{Context, Result};
use crate::helper::Job;
use crate::ids::BlobId;
use crate::isolation::cgroup::Cgroup;
use crate::storage::store::BlobStore;

const MAX_RUN_PAGES: usize = 64;

pub struct Patch {
    /// The layers that the view lacks.
    stack: Stack,
    /// The ascending offsets of the pages in those layers.
    offsets: Vec<u64>,
}

/// A bit for each page.
#[derive(Clone, Default)]
struct PageSet {
    words: Vec<u64>,
    bytes: u64,
}

impl PageSet {
    fn insert(&mut self, page: u64) {
        let (index, bit) = ((page / 64) as usize, 1 << (page % 64));
        self.words.resize(self.words.len().max(index + 1), 0);
        self.bytes += if self.words[index] & bit == 0 { PAGE } else { 0 };
        self.words[index] |= bit;
    }

    fn offsets(&self) -> Vec<u64> {
        let used = self.words.iter().zip(0..).filter(|(word, _)| **word != 0);
        used.flat_map(|(word, index)| {
            (0..64).filter(move |bit| word >> bit & 1 != 0).map(move |bit| (index * 64 + bit) * PAGE)
        })
        .collect()
    }
}

impl Patch {
    /// Splits a memory stack into the layers to map and a patch of at most `limit` bytes.
    pub fn plan<'a>(
        layers: &'a [BlobId],
        limit: u64,
        store: &BlobStore,
        is_cached: impl Fn(&[BlobId]) -> bool,
    ) -> Result<(&'a [BlobId], Option<Self>)> {
        let (mut mapped, mut pages, mut above) = (layers.len(), PageSet::default(), Vec::new());
        // A new view leaves out half of the limit, so that it also serves earlier snapshots and their other branches.
        let mut best = (mapped, pages.clone());
        // The kernel reads each page before it is patched, and that must not cost a fetch for every page.
        let is_local = || layers.iter().all(|layer| store.is_local(layer));
        let is_local = std::cell::LazyCell::new(is_local);
        while mapped > 1 && !is_cached(&layers[..mapped]) {
            mapped -= 1;
            let layer = store.layer(&layers[mapped])?;
            for page in layer.ranges().flat_map(|range| range.start / PAGE..range.end.div_ceil(PAGE)) {
                pages.insert(page);
                if pages.bytes > limit {
                    break;
                }
            }
            above.push(layer);
            if pages.bytes > limit {
                break;
            }
            if is_cached(&layers[..mapped]) || (pages.bytes <= limit / 2 && *is_local) {
                best = (mapped, pages.clone());
            }
        }
        let (mapped, pages) = best;
        above.truncate(layers.len() - mapped);
        above.reverse();
        layers[mapped..].iter().for_each(|layer| store.prefetch(layer));
        let patch = Self { stack: Stack::new(above)?, offsets: pages.offsets() };
        Ok((&layers[..mapped], Some(patch).filter(|patch| !patch.offsets.is_empty())))
    }

    pub fn apply(&self, vmm: &Cgroup, uid: u32, view: &MemoryImage, hashes: Option<&mut PageHashes>) -> Result<()> {
        ApplyPatch { cgroup: vmm.clone(), uid, inode: view.inode(), size: view.size() }
            .feed(|out| self.send(out, hashes))
    }

    /// Each run of pages comes after its offset and its length.
    fn send(&self, out: &mut dyn Write, mut hashes: Option<&mut PageHashes>) -> Result<()> {
        let action = || "pass on a guest's pages";
        let mut buffer = vec![0; MAX_RUN_PAGES * PAGE as usize];
        let mut out = BufWriter::with_capacity(buffer.len(), out);
        for run in self.offsets.chunk_by(|a, b| a + PAGE == *b).flat_map(|run| run.chunks(MAX_RUN_PAGES)) {
            let data = &mut buffer[..run.len() * PAGE as usize];
            self.stack.read_at(data, run[0])?;
            hashes.iter_mut().for_each(|hashes| hashes.learn(run[0], data));
            let head = [run[0], data.len() as u64].map(u64::to_ne_bytes);
            out.write_all(head.as_flattened()).and_then(|()| out.write_all(data)).context(action)?;
        }
        out.flush().context(action)
    }
}

/// Writes the pages on its standard input into the VMM in `cgroup`, where that has mapped a view.
#[derive(Serialize, Deserialize)]
pub struct ApplyPatch {
    cgroup: Cgroup,
    uid: u32,
    inode: u64,
    size: u64,
}

impl Job for ApplyPatch {
    const NAME: &str = "ApplyPatch";

    fn work(self) -> Result<()> {
        let mapped = Mapped::find(&self.cgroup, self.inode, self.size)?;
        receive_patch(&mapped, self.uid, io::stdin().lock()).context(|| "patch a guest's memory")
    }
}

fn receive_patch(mapped: &Mapped, uid: u32, input: impl BufRead) -> io::Result<()> {
    let writer = mapped.writer()?;
    // This process's reads of the view then count as the VM's, and stop waiting when the VM is destroyed.
    nix::unistd::setfsuid(uid.into());
    receive(input, writer)
}

fn receive(mut input: impl BufRead, mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut head, mut data) = ([[0; 8]; 2], vec![0; MAX_RUN_PAGES * PAGE as usize]);
    while !input.fill_buf()?.is_empty() {
        input.read_exact(head.as_flattened_mut())?;
        let [offset, len] = head.map(u64::from_ne_bytes);
        input.read_exact(&mut data[..len as usize])?;
        write(offset, &data[..len as usize])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use overlaybd::LayerWriter;

    use super::*;

    const SIZE: u64 = 256 * PAGE;

    #[test]
    fn the_nearest_cached_view_within_the_limit_is_patched_into_the_whole_stack() {
        let dir = tempfile::tempdir().unwrap();
        let store = BlobStore::for_test(dir.path());
        let layer = |(pages, value): (Range<u64>, u8)| {
            let (offset, len) = (pages.start * PAGE, (pages.end - pages.start) * PAGE);
            let staged = store.stage(|out| {
                let mut layer = LayerWriter::new(out, SIZE)?;
                if value == 0 {
                    layer.zero(offset, len)?
                } else {
                    layer.write(offset, &vec![value; len as usize])?
                }
                Ok(layer.finish().map(drop)?)
            });
            staged.unwrap().keep()
        };
        let layers = [(0..256, 1), (100..200, 2), (0..10, 3), (5..15, 0), (8..12, 5)].map(layer);
        let image = |layers: &[BlobId]| {
            let mut bytes = vec![0; SIZE as usize];
            store.stack(layers).unwrap().read_at(&mut bytes, 0).map(|()| bytes).unwrap()
        };
        // Each case has the limit in pages, the depths of the cached views, and the expected depth and patch size.
        for (limit, cached, expected) in [
            (0, &[1][..], (5, 0)),
            (200, &[1, 5], (5, 0)),
            (200, &[1], (1, 115)),
            (200, &[1, 3], (3, 10)),
            (15, &[2], (2, 15)),
            (14, &[2], (4, 4)),
            (100, &[1], (2, 15)),
        ] {
            let (mapped, patch) =
                Patch::plan(&layers, limit * PAGE, &store, |view| cached.contains(&view.len())).unwrap();
            assert_eq!((mapped.len(), patch.as_ref().map_or(0, |patch| patch.offsets.len())), expected);
            let (mut sent, mut memory) = (Vec::new(), image(mapped));
            patch.iter().for_each(|patch| patch.send(&mut sent, None).unwrap());
            receive(&sent[..], |offset, data| (&mut memory[offset as usize..]).write_all(data)).unwrap();
            assert!(memory == image(&layers));
        }
    }
}
