//! Sends one request, with its redirects and time limits. The HTTP library's own read timeout would also end a long
//! upload that is making progress, and its own redirects would hide a blob's location.

use std::error::Error as _;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::TryStreamExt;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, LOCATION};
use reqwest::{Body, Method, Response, Url};
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::confinement::ClosedAddress;
use crate::Repository;
use crate::documents::MAX_DOCUMENT_BYTES;
use crate::error::{Error, Result, printable};

const MAX_REDIRECTS: usize = 10;
/// A registry may copy a whole blob before it answers an upload, so that answer gets this many stall periods.
const COMMIT_PERIODS: u32 = 10;
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

pub struct Request {
    method: Method,
    pub url: Url,
    headers: Vec<(HeaderName, String)>,
    payload: Payload,
}

enum Payload {
    None,
    Bytes(Bytes),
    File(PathBuf),
}

impl Request {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), payload: Payload::None }
    }

    pub fn header(mut self, name: HeaderName, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn bytes(self, media_type: &str, bytes: impl Into<Bytes>) -> Self {
        Self { payload: Payload::Bytes(bytes.into()), ..self.header(CONTENT_TYPE, media_type) }
    }

    pub fn file(self, media_type: &str, path: impl Into<PathBuf>) -> Self {
        Self { payload: Payload::File(path.into()), ..self.header(CONTENT_TYPE, media_type) }
    }
}

/// Describes the error without its URL, which may be signed.
pub fn causes(error: reqwest::Error) -> String {
    let chain: Vec<_> =
        std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string).collect();
    if chain.is_empty() { error.without_url().to_string() } else { printable(&chain.join(": ")) }
}

fn is_closed(error: &reqwest::Error) -> bool {
    std::iter::successors(error.source(), |&cause| cause.source()).any(|cause| cause.is::<ClosedAddress>())
}

impl Repository {
    /// Follows redirects. `authorization` goes only to the scheme, host and port of the request's own URL.
    pub(super) async fn follow(&self, request: &Request, authorization: Option<&HeaderValue>) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let own = url.origin() == request.url.origin();
            // A POST is not redirected to another origin, because its body may be a secret.
            if !own && request.method == Method::POST {
                return Err(self.protocol(format!("redirects a POST to another host, {}", url.authority())));
            }
            let response = self.exchange(request, url, authorization.filter(|_| own)).await?;
            if !matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308) {
                return Ok(response);
            }
            url = self.location(&response)?;
            self.detail(response).await;
        }
        Err(self.protocol(format!("redirects more than {MAX_REDIRECTS} times")))
    }

    pub(super) fn location(&self, response: &Response) -> Result<Url> {
        let header = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let url = header.and_then(|text| response.url().join(text).ok());
        let url =
            url.ok_or_else(|| self.protocol(format!("answered {} without a valid Location", response.status())))?;
        self.check_scheme(url)
    }

    fn check_scheme(&self, url: Url) -> Result<Url> {
        match url.scheme() {
            "https" => Ok(url),
            "http" if self.base.scheme() == "http" || self.client.lists(url.authority()) => Ok(url),
            scheme => Err(self.protocol(format!(
                "points to {scheme}://{}, which neither uses HTTPS nor is listed as insecure",
                url.authority()
            ))),
        }
    }

    async fn exchange(&self, request: &Request, url: Url, authorization: Option<&HeaderValue>) -> Result<Response> {
        let mut builder = self.client.http(&url).await?.request(request.method.clone(), url.clone());
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        if let Some(authorization) = authorization {
            builder = builder.header(AUTHORIZATION, authorization);
        }
        let (sent, mut upload_size) = (Arc::new(AtomicU64::new(0)), None);
        builder = match &request.payload {
            Payload::None => builder,
            Payload::Bytes(bytes) => builder.header(CONTENT_LENGTH, bytes.len()).body(bytes.clone()),
            Payload::File(path) => {
                let failed = |error| Error::io(format!("read {}", path.display()), error);
                let file = tokio::fs::File::open(path).await.map_err(failed)?;
                let size = *upload_size.insert(file.metadata().await.map_err(failed)?.len());
                let sent = sent.clone();
                let chunks = ReaderStream::with_capacity(file, UPLOAD_CHUNK_BYTES).inspect_ok(move |chunk| {
                    sent.fetch_add(chunk.len() as u64, Ordering::Relaxed);
                });
                builder.header(CONTENT_LENGTH, size).body(Body::wrap_stream(chunks))
            }
        };

        let mut answer = pin!(builder.send());
        let (mut seen, mut idle_periods) = (0, 0);
        loop {
            if let Ok(outcome) = timeout(self.client.retry_policy.stall, &mut answer).await {
                return outcome
                    .map_err(|error| if is_closed(&error) { Error::closed(&url) } else { self.transport(error) });
            }
            let now = sent.load(Ordering::Relaxed);
            idle_periods = if now == seen { idle_periods + 1 } else { 0 };
            seen = now;
            if idle_periods >= if upload_size == Some(now) { COMMIT_PERIODS } else { 1 } {
                return Err(self.stalled());
            }
        }
    }

    pub(super) async fn chunk(&self, response: &mut Response) -> Result<Option<Bytes>> {
        let chunk = timeout(self.client.retry_policy.stall, response.chunk()).await.map_err(|_| self.stalled())?;
        chunk.map_err(|error| self.transport(error))
    }

    pub(super) async fn body(&self, what: &str, mut response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = self.chunk(&mut response).await? {
            if (body.len() + chunk.len()) as u64 > MAX_DOCUMENT_BYTES {
                return Err(Error::LargeDocument(what.to_owned()));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    fn transport(&self, error: reqwest::Error) -> Error {
        let registry = self.reference.registry().to_owned();
        if error.is_connect() {
            Error::Unreachable { registry, cause: causes(error) }
        } else {
            Error::Broken { registry, cause: causes(error) }
        }
    }

    fn stalled(&self) -> Error {
        let cause = format!("the connection stalled for {:?}", self.client.retry_policy.stall);
        Error::Unreachable { registry: self.reference.registry().to_owned(), cause }
    }
}

#[cfg(test)]
mod tests {
    use crate::Client;

    #[test]
    fn https_is_left_only_for_a_listed_host() {
        let client = Client::new(vec!["Store.test:9000".into()]).unwrap();
        let repository = client.repository(&"registry.test/a".parse().unwrap(), None);
        let allowed = |url: &str| repository.check_scheme(url.parse().unwrap()).is_ok();
        assert!(allowed("https://cdn.test/a") && allowed("http://store.test:9000/a"));
        assert!(!allowed("http://store.test/a") && !allowed("http://127.0.0.1/a") && !allowed("file:///a"));
    }
}
