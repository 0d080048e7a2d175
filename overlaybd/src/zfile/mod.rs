//! ZFile, compression with random access: a header, independent blocks, a table of their lengths and a trailer.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::io;

pub(crate) use reader::ZFile;
pub use writer::ZFileWriter;

use crate::error::{require, unsupported};
use crate::fields::{put, u32_at, u64_at};

pub(crate) const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";
/// The length of the header and of the trailer.
const FRAME: usize = 512;

const USED_LEN_AT: usize = 24;
const DIGEST_AT: usize = 28;
const FLAGS_AT: usize = 32;
const TABLE_OFFSET_AT: usize = 40;
const BLOCKS_AT: usize = 48;
const ORIGINAL_SIZE_AT: usize = 56;
const TABLE_CRC_AT: usize = 64;
const BLOCK_SIZE_AT: usize = 72;
const CODEC_AT: usize = 76;
const DICTIONARY_SIZE_AT: usize = 84;
const VERIFY_AT: usize = 88;
const USED_LEN: u32 = 96;

// Old files hold junk above these five bits.
const HEADER: u64 = 1;
const DATA_FILE: u64 = 2;
const SEALED: u64 = 4;
const HEADER_IS_FINAL: u64 = 8;
const HAS_DIGESTS: u64 = 16;

const BLOCK_CRC_SEED: u32 = 100_007;

/// How the blocks of a ZFile are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// LZ4 is faster to read, and is upstream's default.
    Lz4 = 1,
    /// Zstandard gives smaller files.
    Zstd = 2,
}

/// Upstream's CRC: the CRC-32C polynomial without the inversions at either end.
fn crc(seed: u32, bytes: &[u8]) -> u32 {
    !crate::crc::append(!seed, bytes)
}

fn is_block_size(size: u32) -> bool {
    size.is_power_of_two() && (4096..=65536).contains(&size)
}

/// The fields of a header or a trailer.
#[derive(Clone, Copy, Debug)]
struct Summary {
    table_offset: u64,
    blocks: u64,
    original_size: u64,
    table_crc: Option<u32>,
    block_size: u32,
    codec: Codec,
    block_crcs: bool,
}

impl Summary {
    fn encode(&self, flags: u64) -> [u8; FRAME] {
        let mut frame = [0; FRAME];
        put(&mut frame, 0, MAGIC);
        put(&mut frame, USED_LEN_AT, USED_LEN.to_le_bytes());
        put(&mut frame, FLAGS_AT, (flags | DATA_FILE | HAS_DIGESTS).to_le_bytes());
        put(&mut frame, TABLE_OFFSET_AT, self.table_offset.to_le_bytes());
        put(&mut frame, BLOCKS_AT, self.blocks.to_le_bytes());
        put(&mut frame, ORIGINAL_SIZE_AT, self.original_size.to_le_bytes());
        put(&mut frame, TABLE_CRC_AT, self.table_crc.unwrap_or(0).to_le_bytes());
        put(&mut frame, BLOCK_SIZE_AT, self.block_size.to_le_bytes());
        frame[CODEC_AT] = self.codec as u8;
        frame[VERIFY_AT] = self.block_crcs.into();
        let digest = crc(0, &frame);
        put(&mut frame, DIGEST_AT, digest.to_le_bytes());
        frame
    }

    fn decode(header: &[u8; FRAME], trailer: &[u8; FRAME]) -> io::Result<Self> {
        let header_flags = verified_flags(header, "header")?;
        require!(header_flags & HEADER != 0, "its ZFile header has wrong flags");
        // The trailer is checked even if the header is final, so that a truncated file fails now and not at a later
        // read.
        let trailer_flags = verified_flags(trailer, "trailer")?;
        require!(
            trailer_flags & (HEADER | DATA_FILE | SEALED) == DATA_FILE | SEALED,
            "its ZFile trailer has wrong flags"
        );

        let (frame, flags) =
            if header_flags & HEADER_IS_FINAL != 0 { (header, header_flags) } else { (trailer, trailer_flags) };
        let codec = match frame[CODEC_AT] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(unsupported(format!("ZFile compression method {other}"))),
        };
        if u32_at(frame, DICTIONARY_SIZE_AT) != 0 {
            return Err(unsupported("a ZFile dictionary"));
        }
        let block_size = u32_at(frame, BLOCK_SIZE_AT);
        require!(is_block_size(block_size), "its ZFile block size of {block_size} is impossible");
        Ok(Self {
            table_offset: u64_at(frame, TABLE_OFFSET_AT),
            blocks: u64_at(frame, BLOCKS_AT),
            original_size: u64_at(frame, ORIGINAL_SIZE_AT),
            table_crc: (flags & HAS_DIGESTS != 0).then(|| u32_at(frame, TABLE_CRC_AT)),
            block_size,
            codec,
            block_crcs: frame[VERIFY_AT] != 0,
        })
    }
}

fn verified_flags(frame: &[u8; FRAME], part: &str) -> io::Result<u64> {
    require!(frame.starts_with(MAGIC), "it has no ZFile {part}, so it is cut short or overwritten");
    let flags = u64_at(frame, FLAGS_AT);
    if flags & HAS_DIGESTS != 0 {
        let mut blanked = *frame;
        put(&mut blanked, DIGEST_AT, [0; 4]);
        require!(crc(0, &blanked) == u32_at(frame, DIGEST_AT), "its ZFile {part} fails its checksum");
    }
    Ok(flags)
}
