use std::sync::Arc;

use reqwest::header::ACCEPT;
use reqwest::{Method, Response, Url};
use serde::Deserialize;

use super::auth::Scope;
use super::client::Session;
use super::http::Request;
use super::retry::retry_after;
use crate::documents::MANIFEST_TYPES;
use crate::error::{Error, Result, printable};
use crate::{Client, Digest, Login, Reference};

#[derive(Clone)]
pub struct Repository {
    pub(super) client: Client,
    pub(super) reference: Reference,
    pub(super) login: Option<Login>,
    pub(super) reading_scope: Scope,
    pub(super) mirrors: Vec<Repository>,
    /// The repository's URL, which ends in `/v2/<repository>/`.
    pub(crate) base: Url,
    pub(super) session: Arc<Session>,
}

#[derive(Deserialize)]
struct ErrorBody {
    errors: Vec<ErrorEntry>,
}

#[derive(Deserialize)]
struct ErrorEntry {
    message: String,
}

pub(super) fn claimed_digest(response: &Response) -> Option<Digest> {
    response.headers().get("docker-content-digest")?.to_str().ok()?.parse().ok()
}

impl Repository {
    /// Sets the mirrors, which are asked first and in order for the image and its layers. Their failures are ignored.
    pub fn mirrored_by(self, mirrors: Vec<Self>) -> Self {
        Self { mirrors, ..self }
    }

    pub fn mirrors(&self) -> &[Self] {
        &self.mirrors
    }

    /// Makes every request ask for push access, even one that only reads. Quay creates a repository when a client asks
    /// for that access, and refuses all requests until then.
    pub fn for_push(self) -> Self {
        Self { reading_scope: Scope::Push, mirrors: Vec::new(), ..self }
    }

    pub(crate) fn is_confined(&self) -> bool {
        self.client.is_confined()
    }

    /// Whether the registry itself has the blob. Mirrors are not asked.
    pub async fn has_blob(&self, blob: &Digest) -> Result<bool> {
        let request = Request::new(Method::HEAD, self.url(&format!("blobs/{blob}")));
        match self.client.retry_policy.retry(|| self.call(self.reading_scope, "the blob", &request)).await {
            Ok(_) => Ok(true),
            Err(Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns a document's bytes, and the digest that the registry claims for them.
    pub(crate) async fn document(&self, what: &str, path: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        let request = self.document_request(Method::GET, path);
        let attempt = || async {
            let response = self.call(self.reading_scope, what, &request).await?;
            let claimed = claimed_digest(&response);
            Ok((self.body(what, response).await?, claimed))
        };
        self.client.retry_policy.retry(attempt).await
    }

    pub(super) fn document_request(&self, method: Method, path: &str) -> Request {
        Request::new(method, self.url(path)).header(ACCEPT, format!("{}, */*", MANIFEST_TYPES.join(", ")))
    }

    pub(super) fn url(&self, path: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{path}", self.base.path()));
        url
    }

    pub(super) fn is_registry(&self, url: &Url) -> bool {
        url.origin() == self.base.origin()
    }

    pub(super) async fn call(&self, scope: Scope, what: &str, request: &Request) -> Result<Response> {
        self.success(what, self.send(scope, request).await?).await
    }

    /// Turns any answer but a success into an error.
    pub(super) async fn success(&self, what: &str, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after = retry_after(response.headers());
        let (own, host) = (self.is_registry(response.url()), response.url().authority().to_owned());
        let detail = self.detail(response).await;
        let answer = if own { format!("{status}{detail}") } else { format!("{status} at {host}{detail}") };
        Err(match status.as_u16() {
            401 | 403 if own => self.denied(detail),
            404 => Error::NotFound { what: what.to_owned(), detail },
            408 | 429 | 500 | 502..=504 | 506.. => {
                Error::Busy { registry: self.reference.registry().to_owned(), answer, retry_after }
            }
            _ => self.protocol(format!("answered {answer} for {what}")),
        })
    }

    /// The registry's own message in brackets, or an empty string if the body is not a registry's error.
    pub(super) async fn detail(&self, response: Response) -> String {
        let body = self.body("the answer", response).await.unwrap_or_default();
        let entry = serde_json::from_slice::<ErrorBody>(&body).ok().and_then(|all| all.errors.into_iter().next());
        entry.map(|entry| format!(" ({})", printable(&entry.message))).unwrap_or_default()
    }

    pub(super) fn denied(&self, detail: String) -> Error {
        let repository = format!("{}/{}", self.reference.registry(), self.reference.repository());
        match &self.login {
            Some(login) => Error::BadCredentials { repository, username: printable(login.name()), detail },
            None => Error::NeedsCredentials { repository, detail },
        }
    }

    pub(super) fn protocol(&self, cause: impl ToString) -> Error {
        Error::Protocol { registry: self.reference.registry().to_owned(), cause: cause.to_string() }
    }
}
