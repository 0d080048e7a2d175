use std::io::{self, Write};
use std::ops::Range;

use crate::error::Named;
use crate::lsmt::{self, FRAME, Mapping};
use crate::{Error, Result, bounds};

const PAGE: u64 = 4096;

/// Streams a new LSMT layer, given whole sectors in ascending order. Ranges left out show the layers below.
///
/// The bytes depend on the content alone, not on how it was cut into calls. Each call writes straight to `out`, so
/// buffer a file if the calls are small.
#[derive(Debug)]
pub struct LayerWriter<W: Write> {
    out: W,
    name: String,
    virtual_size: u64,
    limit: u64,
    written: u64,
    mappings: Vec<Mapping>,
    /// After a failed write the output's length is unknown, so no index could describe it.
    failed: bool,
}

impl<W: Write> LayerWriter<W> {
    /// Writes the header of a layer for a disk of `virtual_size` bytes.
    pub fn new(out: W, virtual_size: u64) -> Result<Self> {
        Self::start(out, virtual_size, "the new layer".to_owned())
    }

    pub(crate) fn start(out: W, virtual_size: u64, name: String) -> Result<Self> {
        bounds::disk_size(virtual_size, 0)?;
        let mut writer =
            Self { out, name, virtual_size, limit: virtual_size, written: 0, mappings: Vec::new(), failed: false };
        writer.emit(&lsmt::commit_header(virtual_size))?;
        Ok(writer)
    }

    /// Lifts the limit on offsets, for copying a layer that states no size of its own.
    pub(crate) fn allow_any_offset(&mut self) {
        self.limit = lsmt::MAX_SIZE;
    }

    /// Stores `data` as the disk's content at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let range = self.next_range(offset, data.len() as u64)?;
        if !range.is_empty() {
            // A page of the disk then costs one page of the file: one checksum, or one compressed block.
            self.pad_to_page_offset(offset % PAGE)?;
            let position = self.written;
            self.emit(data)?;
            lsmt::push_mapping(&mut self.mappings, Mapping::data(range.start, range.end, position));
        }
        Ok(())
    }

    /// Makes a range read as zeros and hide the layers below, storing no data.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<()> {
        let range = self.next_range(offset, len)?;
        if !range.is_empty() {
            lsmt::push_mapping(&mut self.mappings, Mapping::zeroed(range.start, range.end));
        }
        Ok(())
    }

    /// Writes the index and the trailer, flushes the writer and returns it.
    pub fn finish(mut self) -> Result<W> {
        self.pad_to_page_offset(0)?;
        self.emit(&lsmt::encode_tail(&self.mappings, self.written, self.virtual_size))?;
        self.out.flush().named(&self.name)?;
        Ok(self.out)
    }

    fn next_range(&self, offset: u64, len: u64) -> Result<Range<u64>> {
        let range = bounds::sectors(offset, len, self.limit)?;
        match self.mappings.last() {
            Some(last) if offset < last.end => Err(Error::OutOfOrder { offset, next: last.end }),
            _ => Ok(range),
        }
    }

    fn pad_to_page_offset(&mut self, page_offset: u64) -> Result<()> {
        let len = (PAGE + page_offset - self.written % PAGE) % PAGE;
        self.emit(&[0; FRAME as usize][..len as usize])
    }

    fn emit(&mut self, bytes: &[u8]) -> Result<()> {
        if self.failed {
            return Err(io::Error::other("an earlier write failed")).named(&self.name);
        }
        self.out.write_all(bytes).inspect_err(|_| self.failed = true).named(&self.name)?;
        self.written += bytes.len() as u64;
        Ok(())
    }
}
