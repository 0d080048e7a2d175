//! The ids of VMs and blobs, which are the only names that a caller can give. A parsed id is safe as a path component.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
pub enum InvalidId {
    #[error("a VM's id must be 1 to 40 of a-z and 0-9")]
    Vm,
    #[error("a blob's id must be 32 lower-case hex digits")]
    Blob,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct VmId(String);

impl VmId {
    pub fn parse(text: &str) -> Result<Self, InvalidId> {
        if (1..=40).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9')) {
            return Ok(Self(text.to_owned()));
        }
        Err(InvalidId::Vm)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VmId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The permanent name of a layer or a device state. It is random, because hashing would make a capture wait for all of
/// its data.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct BlobId(String);

impl BlobId {
    pub fn fresh() -> Self {
        Self(hex::encode(rand::random::<[u8; 16]>()))
    }

    pub fn parse_all(texts: Vec<String>) -> Result<Vec<Self>, InvalidId> {
        texts.into_iter().map(Self::try_from).collect()
    }

    pub fn bytes(&self) -> [u8; 16] {
        hex::FromHex::from_hex(&self.0).expect("an id is 32 hex digits")
    }

    pub fn texts(ids: &[Self]) -> Vec<String> {
        ids.iter().map(Self::to_string).collect()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for BlobId {
    type Error = InvalidId;

    fn try_from(text: String) -> Result<Self, InvalidId> {
        if text.len() == 32 && text.bytes().all(|byte| matches!(byte, b'a'..=b'f' | b'0'..=b'9')) {
            return Ok(Self(text));
        }
        Err(InvalidId::Blob)
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_leave_a_folder_is_a_name() {
        for text in ["", ".", "..", "a/b", "a\0", "A", "-x", &"a".repeat(41)] {
            assert!(VmId::parse(text).is_err(), "{text:?}");
        }
        assert!(VmId::parse("abc123").is_ok());
        assert!(BlobId::try_from(format!("../{}", "a".repeat(29))).is_err());
        assert!(BlobId::try_from(BlobId::fresh().to_string()).is_ok());
    }
}
