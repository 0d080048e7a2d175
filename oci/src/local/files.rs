//! The files of a folder, or the members of a tar, by name.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::documents::MAX_DOCUMENT_BYTES;
use crate::error::{Error, Result, printable};
use crate::fetched::Compression;
use crate::span::Span;
use crate::{Digest, Fetched, MemberKind};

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
    let archive = Fetched { span: archive.clone(), name: String::new(), digest: None, diff_id: None };
    let named = |crate::Member { name, kind, .. }| {
        let name = normalise(&name.to_string_lossy());
        let member = match kind {
            MemberKind::File(file) => Member::File(file.span),
            MemberKind::Symlink(target) if target.is_relative() => {
                Member::Link(normalise(&format!("{name}/../{}", target.display())))
            }
            MemberKind::Symlink(target) | MemberKind::HardLink(target) => {
                Member::Link(normalise(&target.to_string_lossy()))
            }
            MemberKind::Folder => return None,
        };
        Some((name, member))
    };
    Ok(archive.members(MAX_HEADER_BYTES)?.into_iter().filter_map(named).collect())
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
