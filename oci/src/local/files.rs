//! The files of a folder, or the members of a tar, by name.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};

use tar::EntryType;

use crate::Digest;
use crate::documents::MAX_DOCUMENT_BYTES;
use crate::error::{Error, Result, printable};
use crate::fetched::Compression;
use crate::span::Span;

/// Bounds the number of members and the length of their names, which are all held in memory.
const MAX_HEADER_BYTES: u64 = 32 << 20;
const MAX_LINKS: usize = 8;

pub struct Files {
    path: PathBuf,
    /// The name that errors use. An archive may be an upload, whose path means nothing to its sender.
    pub name: String,
    /// The members of a tar, or `None` for a folder.
    members: Option<HashMap<String, Member>>,
}

enum Member {
    File(Span),
    Link(String),
}

/// Counts what is read against a limit, but not what is skipped.
struct Headers<'a>(Take<&'a File>);

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.limit() == 0 {
            return Err(io::Error::other(format!("its headers exceed the limit of {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        self.0.read(buffer)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().seek(position)
    }
}

/// Normalizes a member's name. The result is used only to look up members, so no name can lead out of the archive.
fn normalise(name: &str) -> String {
    let mut parts = Vec::new();
    for part in name.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

fn members(archive: &Span) -> io::Result<HashMap<String, Member>> {
    let mut members = HashMap::new();
    let mut tar = tar::Archive::new(Headers((&*archive.file).take(MAX_HEADER_BYTES)));
    for entry in tar.entries_with_seek()? {
        let entry = entry?;
        let name = normalise(&String::from_utf8_lossy(&entry.path_bytes()));
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        let (offset, size) = (entry.raw_file_position(), entry.size());
        let member = match entry.header().entry_type() {
            EntryType::Regular if offset.saturating_add(size) > archive.size => {
                return Err(io::Error::other(format!("it ends inside {name}")));
            }
            EntryType::Regular => Member::File(Span { file: archive.file.clone(), offset, size }),
            EntryType::Symlink if !target.starts_with('/') => Member::Link(normalise(&format!("{name}/../{target}"))),
            EntryType::Symlink | EntryType::Link => Member::Link(normalise(&target)),
            _ => continue,
        };
        members.insert(name, member);
    }
    Ok(members)
}

/// Checks the file's type before opening it, because opening a pipe would wait for a writer.
fn open_file(path: &Path) -> Result<Span> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Error::NotFound { what: path.display().to_string(), detail: String::new() },
        _ => Error::io(format!("read {}", path.display()), error),
    };
    if !fs::metadata(path).map_err(failed)?.is_file() {
        return Err(Error::format(path.display(), "it is not a regular file"));
    }
    File::open(path).and_then(Span::whole).map_err(failed)
}

impl Files {
    pub fn new(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self { path: path.to_owned(), name: path.display().to_string(), members: None });
        }
        let archive = open_file(path)?;
        let name = "the archive";
        let failed = |error| Error::decoding(name.to_owned(), error);
        if Compression::of(&archive).map_err(failed)? != Compression::None {
            return Err(Error::format(name, "it is compressed; decompress it first"));
        }
        Ok(Self { path: path.to_owned(), name: name.to_owned(), members: Some(members(&archive).map_err(failed)?) })
    }

    pub fn blob_name(digest: &Digest) -> String {
        format!("blobs/sha256/{}", digest.hex())
    }

    pub fn is_archive(&self) -> bool {
        self.members.is_some()
    }

    pub fn has(&self, name: &str) -> bool {
        self.members.as_ref().map_or_else(|| self.path.join(name).exists(), |members| members.contains_key(name))
    }

    pub fn describe(&self, name: &str) -> String {
        format!("{} in {}", printable(name), self.name)
    }

    /// Opens a file or a member. For a folder, a name from the image must first pass through `blob_name`, so that it
    /// cannot lead out of the folder.
    pub fn open(&self, name: &str) -> Result<Span> {
        let Some(members) = &self.members else { return open_file(&self.path.join(name)) };
        let mut member = members.get(&normalise(name));
        for _ in 0..=MAX_LINKS {
            match member {
                Some(Member::File(span)) => return Ok(span.clone()),
                Some(Member::Link(target)) => member = members.get(target),
                None => break,
            }
        }
        let what = self.name.clone();
        Err(Error::Corrupt { what, cause: format!("it has no file {}", printable(name)) })
    }

    pub fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut span = self.open(name)?;
        if span.size > MAX_DOCUMENT_BYTES {
            return Err(Error::LargeDocument(self.describe(name)));
        }
        let mut bytes = vec![0; span.size as usize];
        span.read_exact(&mut bytes).map_err(|error| Error::decoding(self.describe(name), error))?;
        Ok(bytes)
    }
}
