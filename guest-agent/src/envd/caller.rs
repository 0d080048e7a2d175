//! The user on whose behalf a request acts.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::error::ApiError;
use crate::error::blocking;
use crate::execution::ExecContext;
use crate::sandbox::{Sandbox, Settings};

/// The user that a request names. The account has not been looked up yet, since that reads files.
#[derive(Clone)]
pub struct Caller {
    settings: Arc<Settings>,
    name: Option<String>,
}

impl Caller {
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

    /// Makes the caller's [`ExecContext`] and runs `work` in it, in a single trip off the runtime's thread.
    pub async fn act<T: Send + 'static>(
        self,
        work: impl FnOnce(ExecContext) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        blocking(move || work(ExecContext::new::<ApiError>(self.settings, self.name.as_deref())?)).await
    }
}
