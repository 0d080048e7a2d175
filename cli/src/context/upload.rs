//! Builds the tar that the client uploads, and the hash by which the node knows whether it already has that tar.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use super::{Entry, Error, Result, reading};

const BUFFER: usize = 256 << 10;
/// This prefix must change whenever the way of hashing entries changes.
const HASH_FORMAT: &[u8] = b"aenv files 1\0";

pub enum Upload {
    Entries(Vec<Entry>),
    /// One file, from a here-document.
    Text {
        name: String,
        text: String,
        modified: Timestamp,
    },
    /// A tar that is sent as it is, compressed or not.
    Archive(PathBuf),
}

#[derive(Clone)]
pub struct Hashes {
    /// The SHA-256 of the tar, under which it is uploaded.
    pub tar: String,
    /// The hash of names, modes and contents. It omits times and owners, so that a fresh checkout still hits the build
    /// cache.
    pub content: String,
}

impl Upload {
    pub fn hashes(&self) -> Result<Hashes> {
        let mut tar = Sha256::new();
        let content = self.write(&mut tar)?;
        Ok(Hashes { tar: hex::encode(tar.finalize()), content })
    }

    /// Returns a file with the content that `hashes` describes. The node trusts the hashes, so this fails if the files
    /// have changed since they were hashed.
    pub fn pack(&self, hashes: &Hashes) -> Result<File> {
        if let Self::Archive(path) = self {
            return File::open(path).map_err(reading(path));
        }
        let mut file = tempfile::tempfile().map_err(Error::Pack)?;
        if self.write(BufWriter::with_capacity(BUFFER, &file))? != hashes.content {
            return Err(Error::Changed);
        }
        file.rewind().map_err(Error::Pack)?;
        Ok(file)
    }

    /// Writes the tar, and returns the hash of its content.
    pub fn write(&self, mut out: impl Write) -> Result<String> {
        let mut hash = Sha256::new_with_prefix(HASH_FORMAT);
        match self {
            Self::Entries(entries) => {
                let mut tar = Builder::new(&mut out);
                entries.iter().try_for_each(|entry| append(entry, &mut tar, &mut hash))?;
                tar.finish().map_err(Error::Pack)?;
            }
            Self::Text { name, text, modified } => {
                let (mut tar, size) = (Builder::new(&mut out), text.len() as u64);
                let mut header =
                    header(EntryType::Regular, name.as_ref(), 0o644, size, modified.as_second(), &mut hash);
                hash.update(text);
                append_time(&mut tar, modified.as_second(), modified.subsec_nanosecond().into())?;
                tar.append_data(&mut header, name, text.as_bytes()).and_then(|()| tar.finish()).map_err(Error::Pack)?;
            }
            Self::Archive(path) => {
                let file = File::open(path).map_err(reading(path))?.take(u64::MAX);
                io::copy(&mut Hashed { file, hash: &mut hash }, &mut out).map_err(reading(path))?;
            }
        }
        out.flush().map_err(Error::Pack)?;
        Ok(hex::encode(hash.finalize()))
    }
}

/// Adds a PAX record with the exact modification time. A plain header has only whole seconds, so a source file could
/// seem older than an output that was built just before the source changed.
fn append_time(tar: &mut Builder<impl Write>, seconds: i64, nanoseconds: i64) -> Result<()> {
    if nanoseconds == 0 || seconds < 0 {
        return Ok(());
    }
    // A record begins with its own length, which here has two digits.
    let rest = format!(" mtime={seconds}.{nanoseconds:09}\n");
    let record = format!("{}{rest}", rest.len() + 2);
    // `append_pax_extensions` gives its header no name, which busybox takes for the archive's end.
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::XHeader);
    header.set_size(record.len() as u64);
    tar.append_data(&mut header, "PaxHeader", record.as_bytes()).map_err(Error::Pack)
}

fn header(kind: EntryType, name: &Path, mode: u32, size: u64, mtime: i64, hash: &mut Sha256) -> Header {
    hash.update([name.as_os_str().as_bytes(), &[0, kind.as_byte()], &mode.to_be_bytes(), &size.to_be_bytes()].concat());
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(mtime.try_into().unwrap_or(0));
    header
}

fn append(Entry { name, path, metadata }: &Entry, tar: &mut Builder<impl Write>, hash: &mut Sha256) -> Result<()> {
    let name = if name.as_os_str().is_empty() { Path::new(".") } else { name };
    append_time(tar, metadata.mtime(), metadata.mtime_nsec())?;
    let mut header = |kind, size| header(kind, name, metadata.mode() & 0o7777, size, metadata.mtime(), hash);
    if metadata.is_dir() {
        return tar.append_data(&mut header(EntryType::Directory, 0), name, io::empty()).map_err(Error::Pack);
    }
    if metadata.is_symlink() {
        let (mut header, target) = (header(EntryType::Symlink, 0), fs::read_link(path).map_err(reading(path))?);
        hash.update([target.as_os_str().as_bytes(), &[0]].concat());
        return tar.append_link(&mut header, name, target).map_err(Error::Pack);
    }
    let mut header = header(EntryType::Regular, metadata.len());
    let mut content = Hashed { file: File::open(path).map_err(reading(path))?.take(metadata.len()), hash };
    tar.append_data(&mut header, name, &mut content).map_err(Error::Pack)?;
    if content.file.limit() == 0 { Ok(()) } else { Err(Error::Changed) }
}

struct Hashed<'a> {
    file: io::Take<File>,
    hash: &'a mut Sha256,
}

impl Read for Hashed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

/// Returns whether ADD unpacks this file. As in Docker, the content decides and the name does not.
pub fn is_archive(path: &Path) -> Result<bool> {
    let open = || File::open(path).map_err(reading(path));
    let start = match first_block(open()?) {
        [0x1f, 0x8b, ..] => first_block(flate2::read::GzDecoder::new(open()?)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => first_block(zstd::Decoder::new(open()?).map_err(reading(path))?),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            return Err(Error::Compression(path.to_owned()));
        }
        plain => plain,
    };
    // The oldest kind of tar has no magic, but every kind has a checksum.
    let mut header = Header::from_byte_slice(&start).clone();
    let stored = header.cksum().ok();
    header.set_cksum();
    Ok(start[257..].starts_with(b"ustar") || stored.is_some() && stored == header.cksum().ok())
}

/// Reads the first 512 bytes. Bytes that cannot be read stay zero, so an unreadable file is not taken for a tar.
fn first_block(reader: impl Read) -> [u8; 512] {
    let mut block = [0; 512];
    let _ = io::copy(&mut reader.take(512), &mut &mut block[..]);
    block
}
