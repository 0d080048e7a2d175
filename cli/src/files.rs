//! A client of a sandbox's file service. Every response comes from the guest, so the caller must not trust it.

use reqwest::header::CONTENT_TYPE;
use reqwest::{Body, Method, RequestBuilder, Response};
use serde::Deserialize;
use serde_json::json;

use crate::api::{send, short_body};
use crate::error::{Error, Result};
use crate::process::Envd;

/// The files of a sandbox. Relative paths start in the user's home, and the user owns new files.
pub struct Files {
    pub envd: Envd,
    /// `None` selects the template's default user.
    pub user: Option<String>,
}

/// A file's metadata. For a symbolic link, the type and the mode are those of its target.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// The absolute path.
    pub path: String,
    pub mode: u32,
    r#type: String,
}

#[derive(Deserialize)]
struct EntryResponse {
    entry: Entry,
}

impl Entry {
    pub fn is_folder(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }
}

impl Files {
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        self.describe("Stat", path).await
    }

    /// Creates a folder and its parents. It succeeds if the folder already exists.
    pub async fn make_folder(&self, path: &str) -> Result<Entry> {
        match self.describe("MakeDir", path).await {
            Err(Error::Refused { status: 409, .. }) => self.stat(path).await,
            made => made,
        }
    }

    /// Starts a download. The response's body ends in an error if it does not hold the whole file.
    pub async fn read(&self, path: &str) -> Result<Response> {
        send(self.content(Method::GET, path)).await
    }

    pub async fn write(&self, path: &str, content: Body) -> Result<()> {
        let request = self.content(Method::POST, path).header(CONTENT_TYPE, "application/octet-stream");
        send(request.body(content)).await.map(drop)
    }

    fn content(&self, method: Method, path: &str) -> RequestBuilder {
        self.envd.route(method, "files").query(&[("path", Some(path)), ("username", self.user.as_deref())])
    }

    async fn describe(&self, method: &str, path: &str) -> Result<Entry> {
        let mut request = self.envd.rpc(&format!("filesystem.Filesystem/{method}")).json(&json!({"path": path}));
        if let Some(user) = &self.user {
            request = request.basic_auth(user, Some(""));
        }
        Ok(serde_json::from_slice::<EntryResponse>(&short_body(send(request).await?).await?)?.entry)
    }
}
