use std::fmt;
use std::io::{self, Write};

use super::{BLOCK_CRC_SEED, Codec, FRAME, HEADER, SEALED, Summary, crc, is_block_size};

/// The level that upstream uses.
const ZSTD_LEVEL: i32 = 3;

/// Compresses a stream, normally an LSMT file, into a ZFile with a checksum on every block.
pub struct ZFileWriter<W: Write> {
    out: W,
    summary: Summary,
    /// The compressor, or `None` for LZ4, which keeps no state.
    zstd: Option<zstd::bulk::Compressor<'static>>,
    block: Vec<u8>,
    stored: Vec<u8>,
    table: Vec<u8>,
    /// After a failed write the output's length is unknown, so no table could describe it.
    failed: bool,
}

impl<W: Write> ZFileWriter<W> {
    /// Writes the header. `block_size` is a power of two from 4096 to 65536.
    ///
    /// Every read expands a whole block, so 4096 suits random access. Upstream cannot read an incompressible block
    /// of 65536 bytes.
    pub fn new(mut out: W, codec: Codec, block_size: u32) -> io::Result<Self> {
        if !is_block_size(block_size) {
            let message =
                format!("a ZFile block cannot have {block_size} bytes; use a power of two from 4096 to 65536");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let zstd = match codec {
            Codec::Lz4 => None,
            Codec::Zstd => Some(zstd::bulk::Compressor::new(ZSTD_LEVEL)?),
        };
        let mut summary = Summary {
            table_offset: 0,
            blocks: 0,
            original_size: 0,
            table_crc: None,
            block_size,
            codec,
            block_crcs: true,
        };
        out.write_all(&summary.encode(HEADER))?;
        summary.table_offset = FRAME as u64;
        let (block, stored) = (Vec::with_capacity(block_size as usize), vec![0; 2 * block_size as usize]);
        Ok(Self { out, summary, zstd, block, stored, table: Vec::new(), failed: false })
    }

    /// Writes the last block, the table and the trailer, flushes the writer and returns it.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.block.is_empty() {
            self.end_block()?;
        }
        self.summary.table_crc = Some(crc(0, &self.table));
        self.out.write_all(&self.table)?;
        self.out.write_all(&self.summary.encode(SEALED))?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn end_block(&mut self) -> io::Result<()> {
        if self.failed {
            return Err(io::Error::other("an earlier write to the ZFile failed"));
        }
        let len = match &mut self.zstd {
            Some(zstd) => zstd.compress_to_buffer(&self.block, &mut self.stored[..])?,
            None => lz4::block::compress_to_buffer(&self.block, None, false, &mut self.stored)?,
        };
        let sum = crc(BLOCK_CRC_SEED, &self.stored[..len]);
        let stored = &mut self.stored[..len + 4];
        stored[len..].copy_from_slice(&sum.to_le_bytes());
        self.out.write_all(stored).inspect_err(|_| self.failed = true)?;
        self.table.extend((stored.len() as u32).to_le_bytes());
        self.summary.table_offset += stored.len() as u64;
        self.summary.original_size += self.block.len() as u64;
        self.summary.blocks += 1;
        self.block.clear();
        Ok(())
    }
}

impl<W: Write> Write for ZFileWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let block_size = self.summary.block_size as usize;
        if self.block.len() == block_size {
            self.end_block()?;
        }
        let accepted = data.len().min(block_size - self.block.len());
        self.block.extend_from_slice(&data[..accepted]);
        Ok(accepted)
    }

    /// Holds back the current block, since only the last one may be short.
    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl<W: Write> fmt::Debug for ZFileWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ZFileWriter").field("summary", &self.summary).finish_non_exhaustive()
    }
}
