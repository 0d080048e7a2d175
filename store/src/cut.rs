//! Splits a blob into pieces.

use std::io::ErrorKind;
use std::ops::Range;

use bytes::Bytes;

use crate::{BlobSource, Error, Result};

pub const MAX_READ: u64 = 4 << 20;
const BLOCK: usize = 4096;
const SMALLEST: usize = 512 << 10;
const LARGEST: usize = 8 << 20;
const LARGE: usize = 16 << 20;
/// One block in this many ends a piece, which with [`SMALLEST`] makes 2 MiB on average.
const DIVISOR: u64 = 384;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Pieces of 0.5 to 8 MiB that end after certain 4 KiB blocks, so that equal data gives equal pieces anywhere.
    ByContent,
    /// Pieces of 16 MiB, for a blob that is always read whole.
    Large,
}

impl Cut {
    fn ends(self, piece: &[u8]) -> bool {
        match self {
            Self::Large => piece.len() >= LARGE,
            Self::ByContent if piece.len() < SMALLEST => false,
            Self::ByContent => {
                piece.len() >= LARGEST || fingerprint(&piece[piece.len() - BLOCK..]) % DIVISOR == DIVISOR - 1
            }
        }
    }
}

/// Hashes only a sample of the block, so that it is cheap enough for an async thread. Zeros give 0, so they make the
/// largest pieces. After a change here, old blobs stay readable, but new ones no longer share their pieces.
fn fingerprint(block: &[u8]) -> u64 {
    block.as_chunks::<8>().0.iter().step_by(17).fold(0, |hash, word| {
        let mixed = (hash ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mixed ^ (mixed >> 32)
    })
}

/// A blob that is being uploaded.
#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub id: &'a str,
    pub source: &'a dyn BlobSource,
    pub cut: Cut,
}

impl Blob<'_> {
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let failed = |cause, transient| Error::Source { id: self.id.to_owned(), cause, transient };
        let size = range.end - range.start;
        match self.source.read(range).await {
            Ok(bytes) if bytes.len() as u64 == size => Ok(bytes),
            Ok(bytes) => Err(failed(format!("a read of {size} bytes gave {}", bytes.len()), false)),
            Err(error) => {
                use ErrorKind::{InvalidData, InvalidInput, NotFound, UnexpectedEof};
                let lasting = matches!(error.kind(), InvalidData | InvalidInput | NotFound | UnexpectedEof);
                Err(failed(error.to_string(), !lasting))
            }
        }
    }
}

pub struct Cutter<'a> {
    blob: Blob<'a>,
    /// The range that is not in a piece yet. `buffer` holds its start.
    rest: Range<u64>,
    buffer: Bytes,
}

impl<'a> Cutter<'a> {
    pub fn new(blob: Blob<'a>, range: Range<u64>) -> Self {
        Self { blob, rest: range, buffer: Bytes::new() }
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    /// Returns the next piece's range in the blob, and its bytes.
    pub async fn next(&mut self) -> Result<(Range<u64>, Vec<u8>)> {
        let (start, mut piece) = (self.rest.start, Vec::new());
        while !self.is_done() && !self.blob.cut.ends(&piece) {
            if self.buffer.is_empty() {
                self.buffer = self.blob.read(self.rest.start..self.rest.end.min(self.rest.start + MAX_READ)).await?;
            }
            let block = self.buffer.split_to(BLOCK.min(self.buffer.len()));
            piece.extend_from_slice(&block);
            self.rest.start += block.len() as u64;
        }
        Ok((start..self.rest.start, piece))
    }
}
