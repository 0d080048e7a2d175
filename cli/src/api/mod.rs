//! A client of a node's public control API.

mod builds;
mod images;
mod logs;
mod node;
mod states;
mod templates;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::builds::{Build, BuildStatus, LOG_PAGE, Login, Progress, Reason, Recipe, Shape, Step, UploadLink};
pub use self::images::{Drive, NewSandbox};
pub use self::logs::{LogEntry, SANDBOX_LOG_PAGE};
pub use self::node::{Checked, Drained, Failed, ListedNode, Memory, Pool, Problem, RecoveredFrom};
pub use self::states::{Durability, Kind, NewSnapshot, Origin, Session, Snapshot};
pub use self::templates::{Collected, Collection, ListedTemplate, Pushed, Storage, Warmed};
use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::process::Envd;

pub const PAUSED: &str = "paused";
const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: Duration = Duration::from_secs(300);
/// For calls that may boot a guest, wait for a disk or start hundreds of machines. The node has limits of its own.
const WORK_LIMIT: Duration = Duration::from_secs(3600);
/// For answers that may be a guest's, and so of any length.
const MAX_SHORT_BODY: usize = 1 << 20;

#[derive(Clone)]
pub struct Api {
    client: Client,
    credentials: Credentials,
    node: Option<String>,
}

#[derive(Clone, Deserialize)]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "envdAccessToken")]
    pub token: String,
}

/// What becomes of a sandbox that nobody attends to. By default its timeout kills it.
#[derive(Clone, Copy, Default)]
pub struct Lifecycle {
    pub pause_on_timeout: bool,
    pub resume_on_traffic: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    pub state: String,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    /// When a paused sandbox is deleted, if ever.
    pub expires_at: Option<Timestamp>,
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    /// A gateway tells the operator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    pub version: String,
    #[serde(default)]
    pub domain: String,
    pub vmm: String,
    pub vmm_version: String,
    pub vmm_reason: String,
    pub emulated: bool,
    pub disks: String,
    pub disks_reason: String,
    pub templates: Vec<Template>,
    #[serde(default)]
    pub pool: Pool,
    #[serde(default)]
    pub memory: Memory,
}

#[derive(Serialize, Deserialize)]
pub struct Template {
    pub name: String,
    pub status: String,
    pub detail: Option<String>,
}

/// A node is addressed directly, so a proxy that the shell names for the internet is not used. It never redirects,
/// but a guest might.
fn client_builder() -> ClientBuilder {
    Client::builder().no_proxy().redirect(Policy::none()).connect_timeout(CONNECT_LIMIT)
}

/// For plain HTTP, the system's certificates are not loaded: that takes time, and fails where there are none.
pub fn http_client() -> Client {
    client_builder().tls_certs_only([]).build().expect("a client without certificates needs no set-up")
}

pub(crate) async fn short_body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|_| Error::Lost)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_SHORT_BODY {
            return Err(Error::Oversized(MAX_SHORT_BODY));
        }
    }
    Ok(body)
}

/// Sends a request, and turns an error status into the message that came with it.
pub async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(|error| {
        let url = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        // The TLS library's error comes wrapped, and only as text.
        if cause.contains("peer certificate") {
            Error::Untrusted { url, cause }
        } else {
            Error::Unreachable { url, cause }
        }
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body: Value = serde_json::from_slice(&short_body(response).await.unwrap_or_default()).unwrap_or_default();
    let message = body["message"].as_str().map_or_else(|| format!("the server answered {status}"), str::to_owned);
    Err(Error::Refused { status: status.as_u16(), message })
}

async fn parse<T: DeserializeOwned>(response: Response) -> Result<T> {
    Ok(serde_json::from_slice(&response.bytes().await.map_err(|_| Error::Lost)?)?)
}

impl Api {
    pub fn new(credentials: Credentials) -> Self {
        let is_tls = Url::parse(&credentials.url).is_ok_and(|url| url.scheme() == "https");
        // With no roots at all, the first request tells that the node is not trusted.
        let client = is_tls.then(|| client_builder().build().ok()).flatten().unwrap_or_else(http_client);
        Self { client, credentials, node: None }
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Each of `path`'s parts is escaped, so an id stays an id.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.unlimited(method, path).timeout(ANSWER_LIMIT)
    }

    fn unlimited(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = Url::parse(&self.credentials.url).expect("credentials hold a checked URL");
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(path);
        if let Some(node) = &self.node {
            url.query_pairs_mut().append_pair("node", node);
        }
        self.client.request(method, url).header("x-api-key", &self.credentials.key)
    }

    /// A POST that may take minutes.
    async fn work(&self, path: &[&str], body: Value) -> Result<Response> {
        send(self.request(Method::POST, path).timeout(WORK_LIMIT).json(&body)).await
    }

    /// A POST that may move any number of bytes, and so has no time limit.
    async fn transfer<T: DeserializeOwned>(&self, path: &[&str], body: &impl Serialize) -> Result<T> {
        parse(send(self.unlimited(Method::POST, path).json(body)).await?).await
    }

    async fn pages<T: DeserializeOwned>(&self, path: &[&str], filter: &[(&str, Option<&str>)]) -> Result<Vec<T>> {
        let (mut all, mut token) = (Vec::new(), None);
        loop {
            let page = send(self.request(Method::GET, path).query(filter).query(&[("nextToken", token)])).await?;
            token = page.headers().get("x-next-token").and_then(|token| token.to_str().ok()).map(str::to_owned);
            all.extend(parse::<Vec<T>>(page).await?);
            if token.is_none() {
                return Ok(all);
            }
        }
    }

    pub async fn node(&self) -> Result<NodeInfo> {
        parse(send(self.request(Method::GET, &["node"])).await?).await
    }

    /// The CA that the node made for itself, as PEM. `None` if it was given a certificate.
    pub async fn authority(&self) -> Result<Option<String>> {
        match send(self.request(Method::GET, &["ca.pem"])).await {
            Err(Error::Refused { status: 404, .. }) => Ok(None),
            answer => Ok(Some(String::from_utf8_lossy(&short_body(answer?).await?).into_owned())),
        }
    }

    /// `template` may be a snapshot's id or name.
    pub async fn create(&self, template: &str, timeout_seconds: u64) -> Result<Sandbox> {
        self.create_with(template, timeout_seconds, Lifecycle::default()).await
    }

    pub async fn create_with(&self, template: &str, timeout_seconds: u64, lifecycle: Lifecycle) -> Result<Sandbox> {
        let new = NewSandbox { template: Some(template.to_owned()), ..NewSandbox::default() };
        self.create_new(&new, timeout_seconds, lifecycle).await
    }

    /// Unlike connecting, this leaves the sandbox's timeout alone.
    pub async fn get(&self, id: &str) -> Result<Sandbox> {
        parse(send(self.request(Method::GET, &["sandboxes", id])).await?).await
    }

    pub async fn list(&self) -> Result<Vec<Listed>> {
        self.pages(&["v2", "sandboxes"], &[]).await
    }

    pub async fn set_timeout(&self, id: &str, seconds: u64) -> Result<()> {
        send(self.request(Method::POST, &["sandboxes", id, "timeout"]).json(&json!({"timeout": seconds})))
            .await
            .map(drop)
    }

    /// Makes sure that a running sandbox lives at least this much longer. It resumes nothing.
    pub async fn refresh(&self, id: &str, seconds: u64) -> Result<()> {
        self.work(&["sandboxes", id, "refreshes"], json!({"duration": seconds})).await.map(drop)
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        send(self.request(Method::DELETE, &["sandboxes", id])).await.map(drop)
    }

    pub async fn is_paused(&self, id: &str) -> Result<bool> {
        let detail: Listed = parse(send(self.request(Method::GET, &["sandboxes", id])).await?).await?;
        Ok(detail.state == PAUSED)
    }

    pub fn envd(&self, sandbox: &Sandbox) -> Envd {
        Envd::new(self.client.clone(), self.credentials.url.clone(), sandbox.clone()).on(self.clone())
    }
}
