//! Local bytes, and the tar stream that they decompress to.

use std::fs::File;
use std::io::{self, BufReader, Read};

use liblzma::stream::{CONCATENATED, Stream};
use sha2::{Digest as _, Sha256};

use crate::Digest;
use crate::error::{Error, Result};
use crate::span::Span;

/// A layer that expands to at most this size is accepted at any compression ratio.
const RATIO_EXEMPT_BYTES: u64 = 1 << 30;
const MAX_RATIO: u64 = 100;
const MAX_TAR_BYTES: u64 = 256 << 30;
const BUFFER_BYTES: usize = 256 << 10;
const TAR_BLOCK_BYTES: usize = 512;
/// `xz -9` needs 65 MiB to decompress.
const MAX_XZ_MEMORY_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone)]
pub struct Fetched {
    pub(crate) span: Span,
    pub(crate) name: String,
    /// The digest that was computed from the bytes.
    pub(crate) digest: Option<Digest>,
    pub(crate) diff_id: Option<Digest>,
}

#[derive(Debug, Clone)]
pub struct Tar {
    span: Span,
    compression: Compression,
    bytes: u64,
    files: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    pub fn of(span: &Span) -> io::Result<Self> {
        let mut head = Vec::new();
        span.clone().take(6).read_to_end(&mut head)?;
        Ok(match head[..] {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            // A zstd stream may start with a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0] => Self::Xz,
            [b'B', b'Z', b'h', _, b'1', b'A'] => Self::Bzip2,
            _ => Self::None,
        })
    }

    fn decode(self, span: &Span) -> io::Result<Box<dyn Read + Send>> {
        let input = BufReader::with_capacity(BUFFER_BYTES, span.clone());
        Ok(match self {
            Self::None => Box::new(input),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
            Self::Xz => {
                let stream = Stream::new_stream_decoder(MAX_XZ_MEMORY_BYTES, CONCATENATED)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(input, stream))
            }
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        })
    }
}

/// Judges a tar block by its magic and its type alone. Hard links and extended headers do not count as files.
fn looks_like_a_file_header(block: &[u8]) -> bool {
    block[257..].starts_with(b"ustar") && matches!(block[156], 0 | b'0' | b'2'..=b'6')
}

pub(crate) fn expansion_limit(size: u64) -> u64 {
    size.saturating_mul(MAX_RATIO).clamp(RATIO_EXEMPT_BYTES, MAX_TAR_BYTES)
}

impl Fetched {
    /// Wraps the whole file, whatever its current position. Errors call it `name`.
    pub fn of_file(file: File, name: String) -> Result<Self> {
        let span = Span::whole(file).map_err(|error| Error::io(format!("read {name}"), error))?;
        Ok(Self { span, name, digest: None, diff_id: None })
    }

    pub fn raw(&self) -> impl Read + Send + 'static + use<> {
        self.span.clone()
    }

    pub fn size(&self) -> u64 {
        self.span.size
    }

    /// Returns whether the data is a tar, compressed or not. As in Docker, the content decides and no name does.
    pub fn is_tar(&self) -> bool {
        let mut first = [0; TAR_BLOCK_BYTES];
        let decoded = Compression::of(&self.span).and_then(|compression| compression.decode(&self.span));
        if decoded.and_then(|mut reader| reader.read_exact(&mut first)).is_err() {
            return false;
        }
        // The oldest kind of tar has no magic, but every kind has a checksum.
        let mut header = tar::Header::from_byte_slice(&first).clone();
        let stored = header.cksum().ok();
        header.set_cksum();
        stored.is_some() && stored == header.cksum().ok()
    }

    /// Decompresses the data once to learn its size, and checks a layer's diff id. Stops early at a decompression bomb.
    /// This call blocks.
    pub fn measure(&self) -> Result<Tar> {
        let failed = |error| Error::decoding(&self.name, error);
        let compression = Compression::of(&self.span).map_err(failed)?;
        let plain = compression == Compression::None;
        let limit = expansion_limit(self.span.size);
        let unchecked = self.diff_id.as_ref().filter(|_| !plain || self.digest != self.diff_id);
        if plain && unchecked.is_none() && self.span.size <= limit {
            return Ok(Tar { span: self.span.clone(), compression, bytes: self.span.size, files: 0 });
        }

        let mut reader = compression.decode(&self.span).map_err(failed)?;
        let (mut hash, mut bytes, mut files, mut buffer) = (Sha256::new(), 0, 0, Vec::with_capacity(BUFFER_BYTES));
        while let count @ 1.. = reader.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut buffer).map_err(failed)? {
            bytes += count as u64;
            files +=
                buffer.chunks_exact(TAR_BLOCK_BYTES).filter(|block| looks_like_a_file_header(block)).count() as u64;
            if bytes > limit {
                return Err(Error::Bomb { name: self.name.clone(), size: self.span.size, limit });
            }
            if unchecked.is_some() {
                hash.update(&buffer);
            }
            buffer.clear();
        }
        if let Some(diff_id) = unchecked {
            diff_id.check(format!("the uncompressed content of {}", self.name), Digest::finish(hash))?;
        }
        Ok(Tar { span: self.span.clone(), compression, bytes, files })
    }
}

impl Tar {
    /// The uncompressed size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Estimates the number of files without parsing the tar. Returns zero if measuring did not have to read the tar.
    pub fn estimated_files(&self) -> u64 {
        self.files
    }

    pub fn reader(&self) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.compression.decode(&self.span)?.take(self.bytes)))
    }
}
