//! Memory images: storing one that a VMM saved, and serving one to the VMMs that restore it.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

use overlaybd::{LayerWriter, Stack};
use parking_lot::Mutex;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use tokio::sync::watch;

use crate::error::{Context, Error, Result};
use crate::helper::Job;

const PAGE: usize = 4096;
const CHUNK: usize = 1 << 20;
/// A helper's job travels as one argument, of at most 128 KiB. Reading in by blocks of this size keeps the list short.
const READ_IN_BLOCKS: u64 = 4096;

pub struct MemoryImage {
    stack: Stack,
    fault: watch::Sender<Option<String>>,
    read_in: Mutex<bool>,
}

impl MemoryImage {
    pub fn new(stack: Stack) -> Self {
        Self { stack, fault: watch::Sender::new(None), read_in: Mutex::new(false) }
    }

    pub fn size(&self) -> u64 {
        self.stack.size()
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> std::result::Result<(), Errno> {
        self.stack.read_at(buffer, offset).map_err(|error| {
            let errno = Errno::from_raw_os_error(error.errno());
            if errno != Errno::INVAL && self.fault.send_replace(Some(error.to_string())).is_none() {
                tracing::error!("{error}");
            }
            errno
        })
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.borrow().clone()
    }

    pub async fn faulted(&self) {
        let _ = self.fault.subscribe().wait_for(Option::is_some).await;
    }

    /// Fills the page cache of `view`, the first time only. KVM turns a fault that has to wait for a read into a
    /// private copy of the page, which siblings cannot share.
    pub fn read_in(&self, view: &Path) -> Result<()> {
        let mut done = self.read_in.lock();
        if !*done {
            let ranges = coarsen(self.stack.data_ranges(), self.size() / READ_IN_BLOCKS);
            let outcome = Job::ReadIn { path: view.to_owned(), ranges }.run(Stdio::null());
            outcome.map_err(|error| self.fault().map_or(error, Error::Fault))?;
            *done = true;
        }
        Ok(())
    }
}

/// Joins ascending ranges that are less than `gap` apart.
fn coarsen(ranges: impl Iterator<Item = Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    let mut joined: Vec<Range<u64>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start - last.end < gap => last.end = range.end,
            _ => joined.push(range),
        }
    }
    joined
}

/// Writes a whole memory image as a bottom layer, which needs neither its holes nor its pages of zeros.
pub fn write_layer(image: &File, size: u64, out: &mut dyn Write) -> Result<()> {
    let action = || "read the saved memory";
    let mut layer = LayerWriter::new(out, size)?;
    let mut buffer = vec![0; CHUNK];
    let mut offset = 0;
    while offset < size {
        offset = match rustix::fs::seek(image, SeekFrom::Data(offset)) {
            Ok(data) if data < size => data - data % PAGE as u64,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(error) => return Err(error).context(action),
        };
        let chunk = &mut buffer[..CHUNK.min((size - offset) as usize)];
        image.read_exact_at(chunk, offset).context(action)?;
        for page in chunk.chunks(PAGE) {
            if page != [0; PAGE] {
                layer.write(offset, page)?;
            }
            offset += PAGE as u64;
        }
    }
    layer.finish()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;

    #[test]
    fn a_saved_image_reads_back_and_stores_only_its_data() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let size = 8 * CHUNK;
        let mut expected = vec![0; size];
        let image = tempfile::tempfile().unwrap();
        image.set_len(size as u64).unwrap();
        for (offset, data) in [(5, &[7u8; 10][..]), (CHUNK, &[0; 3 * PAGE]), (size - PAGE - 1, &[9; PAGE + 1])] {
            image.write_all_at(data, offset as u64).unwrap();
            expected[offset..][..data.len()].copy_from_slice(data);
        }

        let layer = store.add(|out| write_layer(&image, size as u64, out)).unwrap();
        let stack = store.memory_stack(&[layer]).unwrap();
        let mut found = vec![1; size];
        stack.read_at(&mut found, 0).unwrap();
        assert!(found == expected);
        assert_eq!(stack.data_ranges().map(|range| range.end - range.start).sum::<u64>(), 3 * PAGE as u64);
    }

    #[test]
    fn near_ranges_are_joined() {
        assert_eq!(coarsen([0..1, 3..4, 14..15, 16..20].into_iter(), 10), [0..4, 14..20]);
    }
}
