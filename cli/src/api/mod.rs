//! A client of the control API. Its routes, requests and responses are those of `aenv_api_types`.

mod builds;
mod node;
mod sandboxes;
mod snapshots;
mod templates;

use std::time::Duration;

use aenv_api_types::{API_KEY_HEADER, InvalidRequest, Operation, Page, RawResponse, ResponseBody, Seconds, client};
use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, Url};
use serde_json::Value;

pub use self::builds::LOG_PAGE;
pub use self::sandboxes::{Sandbox, Session};
pub use self::templates::template_name;
use crate::credentials::Credentials;
use crate::error::{Error, Result};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: Duration = Duration::from_secs(300);
/// The time limit for calls that may boot a guest, wait for a disk or start hundreds of VMs. It is long because the
/// node enforces its own limits.
const WORK_LIMIT: Duration = Duration::from_secs(3600);
/// The size limit for a response that should be short. A guest may have written it, so it could have any length.
const MAX_SHORT_BODY: usize = 1 << 20;

#[derive(Clone)]
pub struct Api {
    client: Client,
    credentials: Credentials,
    /// The node that the operator's calls apply to, if the client talks to a gateway.
    node: Option<String>,
}

/// The client connects to the node directly, and ignores the proxy variables because they are meant for the internet.
/// It follows no redirects, since a node never sends one but a guest might.
fn client_builder() -> ClientBuilder {
    Client::builder().no_proxy().redirect(Policy::none()).connect_timeout(CONNECT_LIMIT)
}

/// Makes a client for plain HTTP. It skips the system's certificates, because loading them takes time and fails on a
/// system that has none.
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
        // The TLS library's error is wrapped, and only its text is available here.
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

pub fn seconds(count: u64) -> Result<Seconds> {
    Ok(Seconds::try_from(count).map_err(InvalidRequest)?)
}

/// Sends a request that [`Api::request`] has made for an operation of the type `O`, and reads its response.
pub async fn response<O: Operation>(request: RequestBuilder) -> Result<O::Response> {
    let mut response = send(request).await?;
    let mut raw = RawResponse::default();
    (*raw.status_mut(), *raw.headers_mut()) = (response.status(), std::mem::take(response.headers_mut()));
    *raw.body_mut() = response.bytes().await.map_err(|_| Error::Lost)?.into();
    Ok(O::Response::decode(raw)?)
}

impl Api {
    pub fn new(credentials: Credentials) -> Self {
        let is_tls = Url::parse(&credentials.url).is_ok_and(|url| url.scheme() == "https");
        // If the system has no root certificates, the first request reports that the node is not trusted.
        let client = is_tls.then(|| client_builder().build().ok()).flatten().unwrap_or_else(http_client);
        Self { client, credentials, node: None }
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Makes the HTTP request for an operation. It has the API key, and no time limit.
    pub fn request(&self, operation: &impl Operation) -> Result<RequestBuilder> {
        let (head, body) = client::request(operation)?.into_parts();
        let url = format!("{}{}", self.credentials.url.trim_end_matches('/'), head.uri);
        let request = self.client.request(head.method, url).headers(head.headers);
        Ok(request.header(API_KEY_HEADER, &self.credentials.key).body(body))
    }

    pub async fn call<O: Operation>(&self, operation: O) -> Result<O::Response> {
        self.call_within(ANSWER_LIMIT, operation).await
    }

    pub async fn call_within<O: Operation>(&self, limit: Duration, operation: O) -> Result<O::Response> {
        response::<O>(self.request(&operation)?.timeout(limit)).await
    }

    /// Calls an operation with no time limit, because the node may have to transfer any number of bytes.
    async fn call_without_limit<O: Operation>(&self, operation: O) -> Result<O::Response> {
        response::<O>(self.request(&operation)?).await
    }

    /// Reads a whole listing. `page` makes the operation from the token of the page to read.
    async fn all_pages<T, O: Operation<Response = Page<T>>>(
        &self,
        page: impl Fn(Option<String>) -> O,
    ) -> Result<Vec<T>> {
        let (mut all, mut token) = (Vec::new(), None);
        loop {
            let Page { items, next_token, .. } = self.call(page(token)).await?;
            all.extend(items);
            if next_token.is_none() {
                return Ok(all);
            }
            token = next_token;
        }
    }
}
