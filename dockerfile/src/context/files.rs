//! A list of files, and the tar that carries them.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_oci::Fetched;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use super::tree::{Content, Kind, Node};
use super::{Error, Result};

/// Files, folders and links, each with its name in the tar. A folder comes before what it holds.
#[derive(Clone, Default)]
pub struct Files(pub(super) Vec<(PathBuf, Node)>);

impl Files {
    pub fn of_text(name: &str, text: String, modified: Duration) -> Self {
        Self(vec![(name.into(), Node { kind: Kind::File(Content::Text(text)), mode: 0o644, modified })])
    }

    /// As in Docker, only its owner may read a file that ADD has downloaded.
    pub fn of_download(name: &str, content: Fetched, modified: Duration) -> Self {
        Self(vec![(name.into(), Node { kind: Kind::File(Content::Fetched(content)), mode: 0o600, modified })])
    }

    pub fn append(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
    }

    /// Returns the content, if this is one file of an upload or a download, and that file is a tar.
    pub fn as_archive(&self) -> Option<&Fetched> {
        match &self.0[..] {
            [(_, Node { kind: Kind::File(Content::Fetched(content)), .. })] if content.is_tar() => Some(content),
            _ => None,
        }
    }

    /// Hashes the names, modes and contents. It omits the times, so that a fresh checkout still hits the build cache.
    pub fn content_hash(&self) -> Result<String> {
        let mut hash = Sha256::new();
        self.write_with(&mut hash, |_| Duration::ZERO)?;
        Ok(hex::encode(hash.finalize()))
    }

    /// Writes a tar in which all files are root's.
    pub fn write(&self, out: impl Write) -> Result<()> {
        self.write_with(out, |node| node.modified)
    }

    fn write_with(&self, out: impl Write, time_of: impl Fn(&Node) -> Duration) -> Result<()> {
        let mut tar = Builder::new(out);
        self.0.iter().try_for_each(|(name, node)| append(&mut tar, name, node, time_of(node)))?;
        tar.into_inner().and_then(|mut out| out.flush()).map_err(Error::Pack)
    }
}

fn append(tar: &mut Builder<impl Write>, name: &Path, node: &Node, modified: Duration) -> Result<()> {
    let name = if name.as_os_str().is_empty() { Path::new(".") } else { name };
    append_exact_time(tar, modified).map_err(Error::Pack)?;
    let header = |kind, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(node.mode);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(modified.as_secs());
        header
    };
    match &node.kind {
        Kind::Folder => tar.append_data(&mut header(EntryType::Directory, 0), name, io::empty()).map_err(Error::Pack),
        Kind::Link(target) => append_link(tar, header(EntryType::Symlink, 0), name, target).map_err(Error::Pack),
        Kind::File(content) => {
            let mut data = content.open()?.take(content.size());
            tar.append_data(&mut header(EntryType::Regular, content.size()), name, &mut data).map_err(Error::Pack)?;
            if data.limit() == 0 { Ok(()) } else { Err(Error::Changed) }
        }
    }
}

/// The library would drop each `.` and each repeated slash from a short target, so that is set as it is.
fn append_link(tar: &mut Builder<impl Write>, mut header: Header, name: &Path, target: &Path) -> io::Result<()> {
    match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
        Ok(()) => tar.append_data(&mut header, name, io::empty()),
        Err(_) => tar.append_link(&mut header, name, target),
    }
}

/// Adds a PAX record with the exact modification time. A plain header has only whole seconds, so a source file could
/// seem older than an output that was built just before the source changed.
fn append_exact_time(tar: &mut Builder<impl Write>, modified: Duration) -> io::Result<()> {
    if modified.subsec_nanos() == 0 {
        return Ok(());
    }
    // A record begins with its own length, which here has two digits.
    let rest = format!(" mtime={}.{:09}\n", modified.as_secs(), modified.subsec_nanos());
    let record = format!("{}{rest}", rest.len() + 2);
    // `append_pax_extensions` gives its header no name, which busybox takes for the archive's end.
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::XHeader);
    header.set_size(record.len() as u64);
    tar.append_data(&mut header, "PaxHeader", record.as_bytes())
}
