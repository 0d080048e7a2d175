//! Labels that clients put on files, kept in extended attributes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;

use axum::http::HeaderMap;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use crate::envd::error::ApiError;

pub type Labels = BTreeMap<String, String>;

const HEADER_PREFIX: &str = "x-metadata-";
const XATTR_PREFIX: &str = "user.e2b.";
/// ext4 keeps all of a file's attributes in one block.
const MAX_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 255;
/// The kernel's limit on a value, and on a list of names.
const XATTR_BYTES: usize = 64 << 10;

pub fn from_headers(headers: &HeaderMap) -> Result<Labels, ApiError> {
    let mut labels = Labels::new();
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if key.is_empty() || XATTR_PREFIX.len() + key.len() > MAX_NAME_BYTES {
            let longest = MAX_NAME_BYTES - XATTR_PREFIX.len();
            return Err(ApiError::malformed(format!("a metadata key must be 1 to {longest} bytes long")));
        }
        labels.insert(key.into(), str::from_utf8(value.as_bytes()).map_err(ApiError::malformed)?.into());
    }
    if labels.iter().map(|(key, value)| XATTR_PREFIX.len() + key.len() + value.len()).sum::<usize>() > MAX_BYTES {
        return Err(ApiError::malformed(format!("a file's metadata may take {MAX_BYTES} bytes in all")));
    }
    Ok(labels)
}

/// A file that cannot have attributes, or that has just gone, has no labels.
pub fn read(path: &Path) -> Labels {
    let names = fetch(|buffer| rustix::fs::listxattr(path, rustix::buffer::spare_capacity(buffer)));
    let label = |name: &str| {
        let value = fetch(|buffer| rustix::fs::getxattr(path, name, rustix::buffer::spare_capacity(buffer))).ok()?;
        Some((name[XATTR_PREFIX.len()..].to_owned(), String::from_utf8_lossy(&value).into_owned()))
    };
    ours(&names.unwrap_or_default()).filter_map(label).collect()
}

/// Touches nothing when there is nothing to change, so that watchers see no extra event.
pub fn replace(file: &File, labels: &Labels) -> io::Result<()> {
    let names = match fetch(|buffer| rustix::fs::flistxattr(file, rustix::buffer::spare_capacity(buffer))) {
        Err(Errno::NOTSUP) => Vec::new(),
        names => names?,
    };
    for name in ours(&names) {
        rustix::fs::fremovexattr(file, name)?;
    }
    for (key, value) in labels {
        rustix::fs::fsetxattr(file, format!("{XATTR_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}

/// Tries a small buffer first, because the kernel allocates as much memory as the buffer's size.
fn fetch(call: impl Fn(&mut Vec<u8>) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let with_room = |bytes| {
        let mut buffer = Vec::with_capacity(bytes);
        call(&mut buffer).map(|_| buffer)
    };
    with_room(256).or_else(|errno| if errno == Errno::RANGE { with_room(XATTR_BYTES) } else { Err(errno) })
}

fn ours(names: &[u8]) -> impl Iterator<Item = &str> {
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter(|name| name.starts_with(XATTR_PREFIX))
}
