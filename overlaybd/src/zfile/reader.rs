use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{BLOCK_CRC_SEED, Codec, FRAME, Summary, crc};
use crate::error::require;
use crate::fields::u32_at;
use crate::{Source, bounds};

/// Uncompressed bytes per read of the source: few round trips to a remote one, and a small buffer per thread.
const BATCH_BYTES: usize = 256 << 10;
const TABLE_READ_BYTES: u64 = 1 << 20;

/// The uncompressed content of a ZFile.
pub(crate) struct ZFile {
    source: Arc<dyn Source>,
    summary: Summary,
    /// Where each block starts, and then where the last one ends.
    positions: Vec<u64>,
}

#[derive(Default)]
struct Scratch {
    stored: Vec<u8>,
    block: Vec<u8>,
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

thread_local! {
    // A read takes these buffers out instead of borrowing them, because a source may itself read a compressed layer.
    static SCRATCH: Cell<Scratch> = Cell::default();
}

impl ZFile {
    pub fn open(source: Arc<dyn Source>) -> io::Result<Self> {
        require!(source.size() >= 2 * FRAME as u64, "it is too short for a ZFile header and trailer");
        let trailer_at = source.size() - FRAME as u64;
        let (mut header, mut trailer) = ([0; FRAME], [0; FRAME]);
        source.read_exact_at(&mut header, 0)?;
        source.read_exact_at(&mut trailer, trailer_at)?;
        let summary = Summary::decode(&header, &trailer)?;
        let Summary { table_offset, blocks, original_size, .. } = summary;
        require!(
            (FRAME as u64..=trailer_at).contains(&table_offset) && blocks <= (trailer_at - table_offset) / 4,
            "its ZFile table of {blocks} blocks at byte {table_offset} does not fit between header and trailer"
        );
        require!(
            blocks == original_size.div_ceil(summary.block_size.into()),
            "its ZFile has {blocks} blocks for {original_size} bytes"
        );
        let positions = load_table(&*source, &summary)?;
        Ok(Self { source, summary, positions })
    }

    /// Where the blocks that hold this range of the content are.
    fn stored_range(&self, range: Range<u64>) -> Range<u64> {
        let block_size = u64::from(self.summary.block_size);
        self.positions[(range.start / block_size) as usize]..self.positions[range.end.div_ceil(block_size) as usize]
    }

    /// Copies out of `blocks` whatever falls inside `buf`, which holds the content from `offset` on.
    fn read_batch(&self, scratch: &mut Scratch, blocks: Range<usize>, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let Scratch { stored, block, zstd } = scratch;
        let base = self.positions[blocks.start];
        let stored = sized(stored, self.positions[blocks.end] - base);
        self.source.read_exact_at(stored, base)?;
        let block_size = u64::from(self.summary.block_size);
        for number in blocks {
            let stored =
                &stored[(self.positions[number] - base) as usize..(self.positions[number + 1] - base) as usize];
            let start = number as u64 * block_size;
            let len = block_size.min(self.summary.original_size - start);
            let (from, to) = (start.max(offset), (start + len).min(offset + buf.len() as u64));
            let wanted = &mut buf[(from - offset) as usize..(to - offset) as usize];
            if to - from == len {
                self.expand(zstd, number, stored, wanted)?;
            } else {
                let block = sized(block, len);
                self.expand(zstd, number, stored, block)?;
                wanted.copy_from_slice(&block[(from - start) as usize..(to - start) as usize]);
            }
        }
        Ok(())
    }

    fn expand(
        &self,
        zstd: &mut Option<zstd::bulk::Decompressor<'static>>,
        number: usize,
        mut stored: &[u8],
        out: &mut [u8],
    ) -> io::Result<()> {
        if self.summary.block_crcs {
            let (body, sum) = stored.split_at(stored.len() - 4);
            require!(crc(BLOCK_CRC_SEED, body) == u32_at(sum, 0), "its ZFile block {number} fails its checksum");
            stored = body;
        }
        let expanded = match (self.summary.codec, zstd) {
            (Codec::Lz4, _) => lz4::block::decompress_to_buffer(stored, Some(out.len() as i32), out).ok(),
            (Codec::Zstd, Some(zstd)) => zstd.decompress_to_buffer(stored, out).ok(),
            (Codec::Zstd, unset) => {
                unset.insert(zstd::bulk::Decompressor::new()?).decompress_to_buffer(stored, out).ok()
            }
        };
        require!(expanded == Some(out.len()), "its ZFile block {number} does not expand to {} bytes", out.len());
        Ok(())
    }
}

impl Source for ZFile {
    fn size(&self) -> u64 {
        self.summary.original_size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = bounds::source_bytes(offset, buf.len(), self.size())?;
        if range.is_empty() {
            return Ok(());
        }
        let block_size = u64::from(self.summary.block_size);
        let (first, end) = ((range.start / block_size) as usize, range.end.div_ceil(block_size) as usize);
        let batch = BATCH_BYTES / block_size as usize;
        let mut scratch = SCRATCH.take();
        let result = (first..end)
            .step_by(batch)
            .try_for_each(|from| self.read_batch(&mut scratch, from..end.min(from + batch), buf, offset));
        SCRATCH.set(scratch);
        result
    }

    fn prefetch(&self, range: Range<u64>) {
        self.source.prefetch(self.stored_range(range));
    }

    fn is_local(&self, range: Range<u64>) -> bool {
        self.source.is_local(self.stored_range(range))
    }

    fn distrust(&self) {
        self.source.distrust();
    }
}

fn sized(buffer: &mut Vec<u8>, len: u64) -> &mut [u8] {
    if buffer.len() < len as usize {
        buffer.resize(len as usize, 0);
    }
    &mut buffer[..len as usize]
}

fn load_table(source: &dyn Source, summary: &Summary) -> io::Result<Vec<u64>> {
    // There is no uncompressed form, so a block can grow, but neither codec comes near doubling one.
    let plausible = if summary.block_crcs { 5 } else { 1 }..=2 * summary.block_size;
    let len = summary.blocks * 4;
    source.prefetch(summary.table_offset..summary.table_offset + len);
    let mut buf = vec![0; len.min(TABLE_READ_BYTES) as usize];
    let mut position = FRAME as u64;
    let mut positions = vec![position];
    let mut table_crc = 0;
    for done in (0..len).step_by(TABLE_READ_BYTES as usize) {
        let entries = &mut buf[..(len - done).min(TABLE_READ_BYTES) as usize];
        source.read_exact_at(entries, summary.table_offset + done)?;
        table_crc = crc(table_crc, entries);
        for stored_len in entries.chunks_exact(4).map(|entry| u32_at(entry, 0)) {
            require!(plausible.contains(&stored_len), "its ZFile table lists a block of {stored_len} bytes");
            position += u64::from(stored_len);
            require!(position <= summary.table_offset, "its ZFile blocks run into their table");
            positions.push(position);
        }
    }
    require!(summary.table_crc.is_none_or(|stated| stated == table_crc), "its ZFile table fails its checksum");
    positions.shrink_to_fit();
    Ok(positions)
}
