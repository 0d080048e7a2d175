//! The checksum sidecar of a stored file, since LSMT has no checksums of its own.
//!
//! Layout: magic (8 bytes), version (u32), file length (u64), one CRC-32C per 4 KiB of the file (the last block may
//! be short), and a CRC-32C of all that.

use std::fmt;
use std::io::{self, Write};

use crate::error::{require, unsupported};
use crate::fields::{checksum_holds, put, put_checksum, u32_at, u64_at};
use crate::{Source, bounds, crc};

const MAGIC: &[u8; 8] = b"AENVSUMS";
const VERSION: u32 = 1;
const VERSION_AT: usize = 8;
const LENGTH_AT: usize = 12;
const SUMS_AT: usize = 20;
const BLOCK: usize = 4096;

/// Passes bytes on to a writer and builds their sidecar.
#[derive(Debug)]
pub struct ChecksumWriter<W: Write> {
    out: W,
    sidecar: Vec<u8>,
    written: u64,
    block_crc: u32,
}

impl<W: Write> ChecksumWriter<W> {
    /// Starts a file at the current position of `out`.
    pub fn new(out: W) -> Self {
        Self { out, sidecar: vec![0; SUMS_AT], written: 0, block_crc: 0 }
    }

    /// Flushes the writer and returns it with the sidecar's bytes.
    pub fn finish(mut self) -> io::Result<(W, Vec<u8>)> {
        self.out.flush()?;
        if self.block_fill() != 0 {
            self.end_block();
        }
        put(&mut self.sidecar, 0, MAGIC);
        put(&mut self.sidecar, VERSION_AT, VERSION.to_le_bytes());
        put(&mut self.sidecar, LENGTH_AT, self.written.to_le_bytes());
        self.sidecar.extend([0; 4]);
        put_checksum(&mut self.sidecar);
        Ok((self.out, self.sidecar))
    }

    fn block_fill(&self) -> usize {
        (self.written % BLOCK as u64) as usize
    }

    fn end_block(&mut self) {
        self.sidecar.extend(self.block_crc.to_le_bytes());
        self.block_crc = 0;
    }
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let accepted = self.out.write(data)?;
        let mut rest = &data[..accepted];
        while !rest.is_empty() {
            let (part, tail) = rest.split_at(rest.len().min(BLOCK - self.block_fill()));
            self.block_crc = crc::append(self.block_crc, part);
            self.written += part.len() as u64;
            if self.block_fill() == 0 {
                self.end_block();
            }
            rest = tail;
        }
        Ok(accepted)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// A [`Source`] that verifies every byte of every read against a sidecar from [`ChecksumWriter`].
pub struct Checked {
    source: Box<dyn Source>,
    size: u64,
    sums: Box<[u32]>,
}

impl Checked {
    /// Fails if the sidecar is damaged or describes a file of another length.
    pub fn new(source: impl Source + 'static, sidecar: &[u8]) -> io::Result<Self> {
        require!(sidecar.len() >= SUMS_AT + 4 && sidecar.starts_with(MAGIC), "its checksum sidecar has no header");
        require!(checksum_holds(sidecar), "its checksum sidecar fails its own checksum");
        let version = u32_at(sidecar, VERSION_AT);
        if version != VERSION {
            return Err(unsupported(format!("version {version} of the checksum sidecar")));
        }
        let size = u64_at(sidecar, LENGTH_AT);
        require!(size == source.size(), "it has {} bytes where its checksum sidecar says {size}", source.size());
        let sums = &sidecar[SUMS_AT..sidecar.len() - 4];
        require!(sums.len() as u64 == size.div_ceil(BLOCK as u64) * 4, "its checksum sidecar has the wrong length");
        let sums = sums.chunks_exact(4).map(|sum| u32_at(sum, 0)).collect();
        Ok(Self { source: Box::new(source), size, sums })
    }

    /// Reads from a block boundary up to another, or up to the end of the file.
    fn read_blocks(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.source.read_exact_at(buf, offset)?;
        for (block, number) in buf.chunks(BLOCK).zip((offset / BLOCK as u64) as usize..) {
            require!(
                crc::checksum(block) == self.sums[number],
                "the block at byte {} fails its checksum",
                number * BLOCK
            );
        }
        Ok(())
    }
}

impl Source for Checked {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, mut buf: &mut [u8], mut offset: u64) -> io::Result<()> {
        bounds::source_bytes(offset, buf.len(), self.size)?;
        while !buf.is_empty() {
            let skip = (offset % BLOCK as u64) as usize;
            let len = if skip == 0 && buf.len() >= BLOCK {
                let len = buf.len() - buf.len() % BLOCK;
                self.read_blocks(&mut buf[..len], offset)?;
                len
            } else {
                // A short read that crosses into the next block, as that of a compressed block does, takes one call.
                let (start, end) = (offset - skip as u64, skip + buf.len());
                let span = if end > BLOCK && end <= 2 * BLOCK { 2 * BLOCK } else { BLOCK };
                let block = &mut [0; 2 * BLOCK][..(self.size - start).min(span as u64) as usize];
                self.read_blocks(block, start)?;
                let len = buf.len().min(block.len() - skip);
                buf[..len].copy_from_slice(&block[skip..skip + len]);
                len
            };
            buf = &mut buf[len..];
            offset += len as u64;
        }
        Ok(())
    }
}

impl fmt::Debug for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checked").field("size", &self.size).finish_non_exhaustive()
    }
}
