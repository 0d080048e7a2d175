//! The header and the checksum that wrap every object except a piece.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const VERSION: u32 = 1;

pub type Digest = [u8; 32];

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub fn to_json(content: &impl Serialize) -> Bytes {
    serde_json::to_vec(&Versioned { version: VERSION, content }).expect("maps here have text keys").into()
}

pub fn from_json<T: DeserializeOwned>(object: &str, bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Head {
        version: u32,
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let head: Head = serde_json::from_slice(bytes).map_err(|error| Error::corrupt(object, error))?;
    check_version(object, head.version)?;
    serde_json::from_slice(bytes).map_err(|error| Error::corrupt(object, error))
}

/// Puts `magic` and the version before `body`, and a digest of all three after it.
pub fn seal(magic: &[u8; 8], body: &[u8]) -> Bytes {
    let mut bytes = [magic, &VERSION.to_le_bytes()[..], body].concat();
    bytes.extend_from_slice(blake3::hash(&bytes).as_bytes());
    bytes.into()
}

pub fn unseal<'a>(magic: &[u8; 8], object: &str, bytes: &'a [u8]) -> Result<&'a [u8]> {
    let parts = bytes.split_last_chunk::<32>().and_then(|(sealed, digest)| {
        let (version, body) = sealed.strip_prefix(magic)?.split_first_chunk()?;
        (blake3::hash(sealed) == *digest).then_some((u32::from_le_bytes(*version), body))
    });
    let (version, body) = parts.ok_or_else(|| Error::corrupt(object, "it is truncated or fails its checksum"))?;
    check_version(object, version)?;
    Ok(body)
}

fn check_version(object: &str, version: u32) -> Result<()> {
    match version {
        VERSION => Ok(()),
        0 => Err(Error::corrupt(object, "its version is 0")),
        _ => Err(Error::LaterFormat { object: object.to_owned(), version }),
    }
}
