//! The pages of a stopped guest that may have changed, and where to read them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::{Mapped, PAGE};
use crate::error::{Context, Result};

pub struct Pages {
    pub(super) size: u64,
    /// Ascending offsets in the guest's memory.
    pub(super) offsets: Vec<u64>,
    source: Source,
}

enum Source {
    File(File),
    Process(Mapped),
}

impl Pages {
    /// Finds the pages for which a sparse file has data. The file must be on a tmpfs without huge pages, where that is
    /// exact: a page of zeros that was never written would hide a good one in the layer below.
    pub fn in_file(file: File, size: u64) -> Result<Self> {
        let action = || "read the saved memory";
        let (mut offsets, mut end) = (Vec::new(), 0);
        loop {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                Ok(start) if start < size => start - start % PAGE,
                Ok(_) | Err(Errno::NXIO) => return Ok(Self { size, offsets, source: Source::File(file) }),
                Err(error) => return Err(error).context(action),
            };
            end = rustix::fs::seek(&file, SeekFrom::Hole(start)).context(action)?.max(start + 1).next_multiple_of(PAGE);
            offsets.extend((start..end.min(size)).step_by(PAGE as usize));
        }
    }

    /// Finds the pages that a VMM has copied on write. A page that has reverted to the file was reported free, so its
    /// guest relies on nothing in it.
    pub fn private_to(mapped: Mapped) -> Result<Self> {
        let offsets = mapped.private_pages().context(|| "find the pages that the guest has changed")?;
        Ok(Self { size: mapped.size(), offsets, source: Source::Process(mapped) })
    }

    /// Fills `buffer` with the pages at up to 1,024 `offsets`.
    pub(super) fn read(&self, offsets: &[u64], mut buffer: &mut [u8]) -> io::Result<()> {
        let runs = offsets.chunk_by(|a, b| a + PAGE == *b).map(|run| (run[0], run.len() * PAGE as usize));
        match &self.source {
            Source::File(file) => runs.into_iter().try_for_each(|(offset, len)| {
                file.read_exact_at(buffer.split_off_mut(..len).expect("the buffer fits the pages"), offset)
            }),
            Source::Process(mapped) => mapped.read(runs, buffer),
        }
    }
}
