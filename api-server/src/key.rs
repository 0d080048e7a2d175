//! The node's API key.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

pub const FILE: &str = "api-key";
const SHORTEST: usize = 16;

/// Only its hash is kept, which also makes comparing it take the same time for any guess.
pub struct ApiKey([u8; 32]);

impl ApiKey {
    pub fn load_or_create(state_dir: &Path) -> io::Result<Self> {
        let path = state_dir.join(FILE);
        if !path.try_exists()? {
            // Some SDK versions accept only this form.
            let mut file = tempfile::NamedTempFile::new_in(state_dir)?;
            writeln!(file, "e2b_{}", hex::encode(rand::random::<[u8; 20]>()))?;
            file.as_file().sync_all()?;
            file.persist_noclobber(&path)?;
            tracing::info!("made an API key, in {}", path.display());
        }
        let text = fs::read_to_string(&path)?;
        let key = text.trim_start_matches('\u{feff}').trim();
        if key.len() < SHORTEST || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            let rule = format!("a key is one word of {SHORTEST} or more characters; delete the file to get a new one");
            return Err(io::Error::new(io::ErrorKind::InvalidData, rule));
        }
        Ok(Self(Sha256::digest(key).into()))
    }

    pub fn matches(&self, offered: &[u8]) -> bool {
        Sha256::digest(offered).ct_eq(&self.0).into()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_key_is_made_once_and_kept_private() {
        let dir = tempfile::tempdir().unwrap();
        ApiKey::load_or_create(dir.path()).unwrap();
        let path = dir.path().join(FILE);
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(hex::decode(text.trim().strip_prefix("e2b_").unwrap()).unwrap().len(), 20);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        let again = ApiKey::load_or_create(dir.path()).unwrap();
        assert!(again.matches(text.trim().as_bytes()));
        assert!(!again.matches(b""));
    }

    #[test]
    fn an_edited_file_reads_like_a_clean_one_and_an_empty_one_opens_nothing() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(FILE), "\u{feff}e2b_0123456789abcdef\r\n").unwrap();
        assert!(ApiKey::load_or_create(dir.path()).unwrap().matches(b"e2b_0123456789abcdef"));
        fs::write(dir.path().join(FILE), "\r\n").unwrap();
        assert!(ApiKey::load_or_create(dir.path()).is_err());
    }
}
