//! The user on whose behalf a request acts, and what paths mean to that user.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::error::ApiError;
use crate::accounts::{Accounts, User};
use crate::error::blocking;
use crate::paths;
use crate::sandbox::{Sandbox, Settings};

pub struct Caller {
    pub settings: Arc<Settings>,
    pub accounts: Accounts,
    pub user: User,
}

/// A caller who is not yet looked up, since that reads files.
#[derive(Clone)]
pub struct Claim {
    settings: Arc<Settings>,
    name: Option<String>,
}

impl Claim {
    pub fn new(sandbox: &Sandbox, name: Option<String>) -> Self {
        Self { settings: sandbox.settings(), name: name.filter(|name| !name.is_empty()) }
    }

    pub fn from_headers(sandbox: &Sandbox, headers: &HeaderMap) -> Result<Self, ApiError> {
        let Some(encoded) =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
        else {
            return Ok(Self::new(sandbox, None));
        };
        let decoded = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let credentials = decoded.ok_or_else(|| ApiError::malformed("Authorization is not base64 of `<user>:`"))?;
        let name = credentials.rsplit_once(':').map_or(credentials.as_str(), |(name, _password)| name);
        Ok(Self::new(sandbox, Some(name.to_owned())))
    }

    /// Looks the user up and does `work` in a single trip off the runtime's thread.
    pub async fn act<T: Send + 'static>(
        self,
        work: impl FnOnce(Caller) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        blocking(move || {
            let accounts = Accounts::read()?;
            let user = accounts.user(self.name.as_deref().unwrap_or(self.settings.default_user()))?;
            work(Caller { settings: self.settings, accounts, user })
        })
        .await
    }
}

impl Caller {
    /// Relative paths and `~` start at the user's home. Only the empty path means the image's working directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = if path.is_empty() { self.settings.workdir().unwrap_or_default() } else { path };
        let path = Path::new(path);
        let mut resolved = PathBuf::new();
        for component in Path::new(&self.user.home).join(path.strip_prefix("~").unwrap_or(path)).components() {
            match component {
                Component::ParentDir => _ = resolved.pop(),
                other => resolved.push(other),
            }
        }
        resolved
    }
}

/// `/proc/self`, and the links into it, lead nowhere for the agent. The workload's first process stands in for it.
pub fn with_own_proc(path: &Path) -> PathBuf {
    let resolved = paths::resolve(Path::new("/"), path).unwrap_or_else(|_| path.into());
    resolved.strip_prefix("/proc/self").map_or_else(|_| path.into(), |rest| Path::new("/proc/1").join(rest))
}
