//! Writing changed pages as a layer.

use std::collections::HashMap;
use std::io::Write;

use overlaybd::LayerWriter;
use xxhash_rust::xxh3::xxh3_128;

use super::{PAGE, Pages};
use crate::error::{Context, Result};

/// A batch is small enough to stay in the CPU's cache.
const BATCH_PAGES: usize = 64;

/// The hashes of the pages in a VM's memory stack, by offset, for a VMM that cannot tell which have changed.
///
/// A page that is not in here is always taken, so a new daemon that starts with none makes one larger layer. The hash
/// need not resist a guest that looks for collisions, which could only spoil its own snapshot.
#[derive(Default)]
pub struct PageHashes(HashMap<u64, u128>);

impl PageHashes {
    /// Records the hashes of captured pages. Call this only once their layer is in the stack.
    pub fn remember(&mut self, taken: Vec<(u64, u128)>) {
        self.0.extend(taken);
    }

    /// Records the hashes of whole pages whose content equals that in the stack.
    pub(super) fn learn(&mut self, offset: u64, pages: &[u8]) {
        self.0.extend((offset..).step_by(PAGE as usize).zip(pages.chunks(PAGE as usize).map(xxh3_128)));
    }
}

/// Leaves out the pages that are `known`, and returns the hashes of the others. A `bottom` layer has nothing to hide, so
/// it leaves out pages of zeros too.
pub fn write_layer(
    pages: &Pages,
    known: Option<&PageHashes>,
    bottom: bool,
    out: &mut dyn Write,
) -> Result<Vec<(u64, u128)>> {
    let mut layer = LayerWriter::new(out, pages.size)?;
    let (mut buffer, mut taken) = (vec![0; BATCH_PAGES * PAGE as usize], Vec::new());
    for offsets in pages.offsets.chunks(BATCH_PAGES) {
        let buffer = &mut buffer[..offsets.len() * PAGE as usize];
        pages.read(offsets, buffer).context(|| "read the guest's memory")?;
        for (&offset, page) in offsets.iter().zip(buffer.chunks(PAGE as usize)) {
            if let Some(PageHashes(known)) = known {
                let hash = xxh3_128(page);
                if known.get(&offset) == Some(&hash) {
                    continue;
                }
                taken.push((offset, hash));
            }
            if page != [0; PAGE as usize] {
                layer.write(offset, page)?;
            } else if !bottom {
                layer.zero(offset, PAGE)?;
            }
        }
    }
    layer.finish()?;
    Ok(taken)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use overlaybd::{Layer, Stack};
    use rustix::fs::MemfdFlags;

    use super::*;

    #[test]
    fn each_layer_holds_what_changed_since_the_last_one_that_was_kept() {
        const SIZE: usize = 8 << 20;
        let memory = File::from(rustix::fs::memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(SIZE as u64).unwrap();
        let (mut layers, mut hashes) = (Vec::new(), PageHashes::default());
        // The pages to fill with a value, whether the layer is kept, and the pages of data in it.
        let steps = [
            (&[(0, 7), (100, 0), (101, 8), (2047, 9)][..], true, 3),
            (&[(0, 7), (101, 0), (500, 1)], true, 1),
            (&[(0, 2)], false, 1),
            (&[(1, 3)], true, 2),
            (&[], true, 0),
        ];
        for (writes, kept, data_pages) in steps {
            for (page, value) in writes {
                memory.write_all_at(&[*value; PAGE as usize], page * PAGE).unwrap();
            }
            let (pages, mut file) = (Pages::in_file(memory.try_clone().unwrap(), SIZE as u64).unwrap(), Vec::new());
            let taken = write_layer(&pages, Some(&hashes), layers.is_empty(), &mut file).unwrap();
            let layer = Arc::new(Layer::open("step", Arc::new(file)).unwrap());
            assert_eq!(layer.data_bytes(), data_pages * PAGE);
            if kept {
                hashes.remember(taken);
                layers.push(layer);
                let (mut found, mut expected) = (vec![1; SIZE], vec![1; SIZE]);
                Stack::new(layers.clone()).unwrap().read_at(&mut found, 0).unwrap();
                memory.read_exact_at(&mut expected, 0).unwrap();
                assert!(found == expected);
            }
        }
    }
}
