//! Loads and saves the node's URL and the API key.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const FORMAT: u32 = 1;
const FILE: &str = "credentials.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    version: u32,
    pub url: String,
    pub key: String,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder() -> Result<PathBuf> {
    let folder = variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    Ok(folder.ok_or(Error::NotSignedIn)?.join("aenv"))
}

impl Credentials {
    pub fn new(url: &str, key: &str) -> Result<Self> {
        if !reqwest::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            return Err(Error::Url(url.to_owned()));
        }
        let key = key.trim_start_matches('\u{feff}').trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Key);
        }
        Ok(Self { version: FORMAT, url: url.trim().trim_end_matches('/').to_owned(), key: key.to_owned() })
    }

    /// Uses the SDKs' variables if both are set, and otherwise what `aenv auth` saved. A key without a URL is ignored,
    /// because it may be meant for E2B's cloud.
    pub fn load() -> Result<Self> {
        if let (Some(url), Some(key)) = (variable("E2B_API_URL"), variable("E2B_API_KEY")) {
            return Self::new(&url, &key);
        }
        let path = folder()?.join(FILE);
        let parse = |text: String| Ok(serde_json::from_str::<Self>(text.trim_start_matches('\u{feff}'))?);
        match fs::read_to_string(&path).and_then(parse) {
            Ok(saved) if saved.version == FORMAT => Self::new(&saved.url, &saved.key),
            Ok(_) => Err(Error::Credentials { path, source: io::Error::other("it is from a later release") }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::NotSignedIn),
            Err(source) => Err(Error::Credentials { path, source }),
        }
    }

    pub fn save(&self) -> Result<PathBuf> {
        save_config_file(FILE, &serde_json::to_vec_pretty(self)?)
    }
}

/// Replaces a file in the config folder atomically. Only this user can read the new file.
pub fn save_config_file(name: &str, content: &[u8]) -> Result<PathBuf> {
    let folder = std::path::absolute(folder()?)?;
    let path = folder.join(name);
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(content)?;
        Ok(file.persist(&path).map(drop)?)
    };
    write().map_err(|source| Error::Local { action: "write", path: path.clone(), source })?;
    Ok(path)
}
