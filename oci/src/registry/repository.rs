use std::sync::Arc;

use reqwest::header::ACCEPT;
use reqwest::{Method, Response, Url};
use serde::Deserialize;

use super::auth::Scope;
use super::client::Session;
use super::http::Request;
use super::retry::retry_after;
use crate::documents::{MANIFEST_TYPES, Manifest, parse};
use crate::error::{Error, Result, printable};
use crate::image::Origin;
use crate::{Client, Credentials, Digest, Image, Reference};

#[derive(Clone)]
pub struct Repository {
    pub(super) client: Client,
    pub(super) reference: Reference,
    pub(super) credentials: Option<Credentials>,
    /// Ends in `/v2/<repository>/`.
    pub(crate) base: Url,
    pub(super) session: Arc<Session>,
}

#[derive(Deserialize)]
struct Complaints {
    errors: Vec<Complaint>,
}

#[derive(Deserialize)]
struct Complaint {
    message: String,
}

impl Repository {
    /// The reference's linux/amd64 image, with the digests of its documents verified.
    pub async fn image(&self) -> Result<Image> {
        let name = self.reference.to_string();
        let (what, pinned) = (format!("the manifest of {name}"), self.reference.digest());
        let target = pinned.map_or_else(|| self.reference.tag().unwrap_or_default().to_owned(), Digest::to_string);
        let (bytes, claimed) = self.document(&format!("the image {name}"), &format!("manifests/{target}")).await?;
        let digest = Digest::of(&bytes);
        let manifest = parse::<Manifest>(&what, &bytes);
        // Schema 1 has digests of its own kind, and is refused by name later.
        let retired = manifest.as_ref().is_ok_and(|manifest| manifest.schema_version == Some(1));
        if let Some(expected) = pinned.or(claimed.as_ref()).filter(|_| !retired) {
            expected.check(&what, digest.clone())?;
        }
        Origin::Registry(Arc::new(self.clone())).resolve(&name, digest, manifest?).await
    }

    pub async fn has_blob(&self, blob: &Digest) -> Result<bool> {
        let request = Request::new(Method::HEAD, self.url(&format!("blobs/{blob}")));
        match self.client.patience.retry(|| self.call(Scope::Pull, "the blob", &request)).await {
            Ok(_) => Ok(true),
            Err(Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Its bytes, and the digest that the registry claims for them.
    pub(crate) async fn document(&self, what: &str, path: &str) -> Result<(Vec<u8>, Option<Digest>)> {
        let accepted = format!("{}, */*", MANIFEST_TYPES.join(", "));
        let request = Request::new(Method::GET, self.url(path)).header(ACCEPT, accepted);
        let attempt = || async {
            let response = self.call(Scope::Pull, what, &request).await?;
            let claimed = response.headers().get("docker-content-digest");
            let claimed = claimed.and_then(|value| value.to_str().ok()?.parse().ok());
            Ok((self.body(what, response).await?, claimed))
        };
        self.client.patience.retry(attempt).await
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

    /// The registry's own words in brackets, or nothing if the body is not a registry's error.
    pub(super) async fn detail(&self, response: Response) -> String {
        let body = self.body("the answer", response).await.unwrap_or_default();
        let complaint = serde_json::from_slice::<Complaints>(&body).ok().and_then(|all| all.errors.into_iter().next());
        complaint.map(|complaint| format!(" ({})", printable(&complaint.message))).unwrap_or_default()
    }

    pub(super) fn denied(&self, detail: String) -> Error {
        let repository = format!("{}/{}", self.reference.registry(), self.reference.repository());
        match &self.credentials {
            Some(login) => Error::BadCredentials { repository, username: login.username.clone(), detail },
            None => Error::NeedsCredentials { repository, detail },
        }
    }

    pub(super) fn protocol(&self, cause: impl ToString) -> Error {
        Error::Protocol { registry: self.reference.registry().to_owned(), cause: cause.to_string() }
    }
}
