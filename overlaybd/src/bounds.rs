//! Checks on offsets, lengths and sizes that callers supply.

use std::io;
use std::ops::Range;

use crate::lsmt::MAX_SIZE;
use crate::{Error, Result, SECTOR};

/// The bytes that a request covers, if they lie inside a disk of `size` bytes.
pub(crate) fn bytes(offset: u64, len: u64, size: u64) -> Result<Range<u64>> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(Error::OutOfRange { offset, len, size }),
    }
}

/// As [`bytes`], for a request that must cover whole sectors.
pub(crate) fn sectors(offset: u64, len: u64, size: u64) -> Result<Range<u64>> {
    if !(offset | len).is_multiple_of(SECTOR) {
        return Err(Error::Unaligned { offset, len });
    }
    bytes(offset, len, size)
}

/// As [`bytes`], for a read of a [`Source`](crate::Source).
pub(crate) fn source_bytes(offset: u64, len: usize, size: u64) -> io::Result<Range<u64>> {
    bytes(offset, len as u64, size).map_err(|_| {
        let message = format!("{len} bytes at offset {offset} reach past the end of a {size}-byte file");
        io::Error::new(io::ErrorKind::UnexpectedEof, message)
    })
}

pub(crate) fn disk_size(size: u64, min: u64) -> Result<()> {
    if size.is_multiple_of(SECTOR) && (min..=MAX_SIZE).contains(&size) {
        Ok(())
    } else {
        Err(Error::InvalidSize { size, min, max: MAX_SIZE })
    }
}
