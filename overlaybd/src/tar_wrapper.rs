//! The tar archive of one member in which registries hold a layer.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use tar::{EntryType, Header, PaxExtensions};

use crate::error::{damaged, require, unsupported};
use crate::{Source, bounds};

const BLOCK: u64 = 512;
const CHECKSUM_FIELD: Range<usize> = 148..156;
/// The most that eleven octal digits hold. Only the PAX record can state a longer payload.
const MAX_USTAR_SIZE: u64 = (1 << 33) - 1;
/// This is far more than a size record and some attributes need.
const MAX_PAX_BYTES: u64 = 64 << 10;

type Block = [u8; BLOCK as usize];

/// Whether this is a POSIX tar header with a correct checksum.
pub(crate) fn is_header(block: &Block) -> bool {
    let header = Header::from_byte_slice(block);
    let summed = |(at, &byte): (usize, &u8)| u32::from(if CHECKSUM_FIELD.contains(&at) { b' ' } else { byte });
    header.as_ustar().is_some() && header.cksum().is_ok_and(|sum| sum == block.iter().enumerate().map(summed).sum())
}

/// The first member of the archive that starts with the header `first`.
pub(crate) fn payload(archive: Arc<dyn Source>, first: &Block) -> io::Result<Arc<dyn Source>> {
    let mut block = *first;
    let mut start = BLOCK;
    let mut pax_size = None;
    if Header::from_byte_slice(&block).entry_type().is_pax_local_extensions() {
        let len = stated_size(&block)?;
        require!(len <= MAX_PAX_BYTES, "its tar wrapper has {len} bytes of PAX records");
        let header_at = BLOCK + len.next_multiple_of(BLOCK);
        start = header_at + BLOCK;
        require!(start <= archive.size(), "its tar wrapper ends inside the headers");
        let mut records = vec![0; len as usize];
        archive.read_exact_at(&mut records, BLOCK)?;
        pax_size = size_record(&records)?;
        archive.read_exact_at(&mut block, header_at)?;
        require!(is_header(&block), "its tar wrapper has no valid file header");
    }
    if !Header::from_byte_slice(&block).entry_type().is_file() {
        return Err(unsupported("a tar archive that does not start with a file, as an ordinary OCI layer does"));
    }
    let size = pax_size.map_or_else(|| stated_size(&block), Ok)?;
    require!(start.saturating_add(size) <= archive.size(), "its tar wrapper ends inside the {size}-byte payload");
    Ok(Arc::new(Member { archive, start, size }))
}

fn stated_size(block: &Block) -> io::Result<u64> {
    Header::from_byte_slice(block).entry_size().map_err(|_| damaged("its tar header has an unreadable size"))
}

fn size_record(records: &[u8]) -> io::Result<Option<u64>> {
    let unreadable = || damaged("its tar wrapper has an unreadable PAX record");
    let mut size = None;
    for record in PaxExtensions::new(records) {
        let record = record.map_err(|_| unreadable())?;
        if record.key_bytes() == b"size" {
            size = Some(record.value().ok().and_then(|value| value.trim().parse().ok()).ok_or_else(unreadable)?);
        }
    }
    Ok(size)
}

struct Member {
    archive: Arc<dyn Source>,
    start: u64,
    size: u64,
}

impl Source for Member {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        bounds::source_bytes(offset, buf.len(), self.size)?;
        self.archive.read_exact_at(buf, self.start + offset)
    }

    fn prefetch(&self, range: Range<u64>) {
        self.archive.prefetch(self.start + range.start..self.start + range.end);
    }

    fn is_local(&self, range: Range<u64>) -> bool {
        self.archive.is_local(self.start + range.start..self.start + range.end)
    }

    fn distrust(&self) {
        self.archive.distrust();
    }
}

/// Wraps an LSMT file or a ZFile of known length in the tar archive that upstream pushes to registries.
#[derive(Debug)]
pub struct TarWriter<W: Write> {
    out: W,
    len: u64,
    written: u64,
}

impl<W: Write> TarWriter<W> {
    /// Writes the headers for a payload of exactly `len` bytes.
    pub fn new(mut out: W, len: u64) -> io::Result<Self> {
        // A record counts its own length, which takes two digits at any width that a u64 needs.
        let record = format!(" size={len:02}\n");
        let record = format!("{}{record}", record.len() + 2);
        let mut records = [0; BLOCK as usize];
        records[..record.len()].copy_from_slice(record.as_bytes());
        out.write_all(header("overlaybd.pax", EntryType::XHeader, record.len() as u64)?.as_bytes())?;
        out.write_all(&records)?;
        let stated = if len <= MAX_USTAR_SIZE { len } else { 0 };
        out.write_all(header("overlaybd.commit", EntryType::Regular, stated)?.as_bytes())?;
        Ok(Self { out, len, written: 0 })
    }

    /// Ends the archive, flushes the writer and returns it. Fails if the payload is incomplete.
    pub fn finish(mut self) -> io::Result<W> {
        if self.written != self.len {
            return Err(self.wrong_length(self.written));
        }
        let zeros = self.len.next_multiple_of(BLOCK) - self.len + 2 * BLOCK;
        self.out.write_all(&[0; 3 * BLOCK as usize][..zeros as usize])?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn wrong_length(&self, given: u64) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidInput, format!("a tar payload of {} bytes was given {given}", self.len))
    }
}

impl<W: Write> Write for TarWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let total = self.written + data.len() as u64;
        if total > self.len {
            return Err(self.wrong_length(total));
        }
        self.out.write(data).inspect(|&accepted| self.written += accepted as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

fn header(name: &str, kind: EntryType, size: u64) -> io::Result<Header> {
    let mut header = Header::new_ustar();
    header.set_path(name)?;
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    Ok(header)
}
