//! How a file is described to clients.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use jiff::Timestamp;
use serde::Serialize;

use super::metadata::{self, Labels};
use crate::accounts::Accounts;

/// This type also covers pipes, sockets, devices and dangling links, since the SDKs drop an entry of any other type.
const FILE: &str = "FILE_TYPE_FILE";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    /// Protobuf's JSON form quotes 64-bit numbers.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    metadata: Labels,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_symlink: bool,
}

impl Entry {
    /// For a link, the type and mode are its target's and the rest is its own.
    pub fn read(path: &Path, accounts: &Accounts) -> io::Result<Self> {
        let own = path.symlink_metadata()?;
        let (target, symlink_target) = if own.is_symlink() {
            let resolved = path.canonicalize().or_else(|_| fs::read_link(path).map(|to| path.with_file_name(to)));
            (path.metadata().ok(), resolved.ok().map(|target| target.to_string_lossy().into_owned()))
        } else {
            (Some(own.clone()), None)
        };
        Ok(Self {
            name: base_name(path),
            r#type: match &target {
                Some(target) if target.is_dir() => "FILE_TYPE_DIRECTORY",
                _ => FILE,
            },
            path: path.to_string_lossy().into_owned(),
            size: own.len().to_string(),
            mode: target.map_or(0, |target| target.mode() & 0o777),
            permissions: permissions(&own),
            owner: accounts.user_name(own.uid()),
            group: accounts.group_name(own.gid()),
            modified_time: own.modified().ok().and_then(|time| time.try_into().ok()).unwrap_or_default(),
            symlink_target,
            metadata: metadata::read(path),
            is_symlink: own.is_symlink(),
        })
    }

    /// Describes a file that root may not look at, such as another user's FUSE mount.
    pub fn unreadable(path: &Path) -> Self {
        let (name, path) = (base_name(path), path.to_string_lossy().into_owned());
        Self { name, r#type: FILE, path, size: "0".into(), permissions: "?".repeat(10), ..Self::default() }
    }

    pub fn is_real_directory(&self) -> bool {
        self.permissions.starts_with('d')
    }
}

pub fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// The letters for a file's kind are Go's, which is what clients of envd have always seen.
fn permissions(file: &Metadata) -> String {
    let kind = match file.file_type() {
        kind if kind.is_dir() => "d",
        kind if kind.is_symlink() => "L",
        kind if kind.is_fifo() => "p",
        kind if kind.is_socket() => "S",
        kind if kind.is_char_device() => "Dc",
        kind if kind.is_block_device() => "D",
        _ => "-",
    };
    let bits =
        "rwxrwxrwx".char_indices().map(|(at, letter)| if file.mode() & (0o400 >> at) == 0 { '-' } else { letter });
    kind.chars().chain(bits).collect()
}
