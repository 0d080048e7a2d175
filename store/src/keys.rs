//! Escapes record keys of any text into object names that every store keeps unchanged.

use crate::{Error, Result};

pub const RECORDS: &str = "records";
/// S3 allows 1024 bytes in a name, and the store's prefix takes some of them.
const MAX_NAME: usize = 800;
/// A file name has at most 255 bytes, so a longer part continues in a subfolder.
const MAX_PART: usize = 200;
const CONTINUED: &str = "!-/-";

pub fn object_name(key: &str) -> Result<String> {
    let name = format!("{RECORDS}/{}", Vec::from_iter(key.split('/').map(escape)).join("/"));
    if key.is_empty() || name.len() > MAX_NAME {
        return Err(Error::Invalid(format!(
            "a record's key must not be empty, nor longer than {MAX_NAME} bytes once escaped; this one has {}",
            key.len()
        )));
    }
    Ok(name)
}

/// Unescapes an object's name. Returns `None` for a name that [`object_name`] never produces.
pub fn key(name: &str) -> Option<String> {
    let escaped = name.strip_prefix(RECORDS)?.strip_prefix('/')?.replace(CONTINUED, "");
    let key = escaped.split('/').map(unescape).collect::<Option<Vec<_>>>()?.join("/");
    (object_name(&key).ok()? == name).then_some(key)
}

fn escape(part: &str) -> String {
    if part.is_empty() {
        return "!".to_owned();
    }
    let mut text = String::new();
    for (at, byte) in part.bytes().enumerate() {
        match byte {
            b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'_' => text.push(byte.into()),
            b'.' if at != 0 => text.push('.'),
            _ => text += &format!("!{byte:02x}"),
        }
    }
    Vec::from_iter(text.as_bytes().chunks(MAX_PART).map(String::from_utf8_lossy)).join(CONTINUED)
}

fn unescape(part: &str) -> Option<String> {
    if part == "!" {
        return Some(String::new());
    }
    let mut runs = part.split('!');
    let mut bytes = runs.next()?.as_bytes().to_vec();
    for run in runs {
        let (digits, rest) = run.split_at_checked(2)?;
        bytes.extend(hex::decode(digits).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
