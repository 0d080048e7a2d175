//! Resolves a reference to its image with as few pulls as possible. Docker Hub counts a manifest's GET, but no HEAD.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::repository::claimed_digest;
use crate::documents::{Descriptor, Manifest, parse};
use crate::error::Result;
use crate::image::Origin;
use crate::{Digest, ErrorKind, Image, Repository};

/// The cache keeps documents up to this size. A larger one is fetched each time.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// A registry's last answer for one reference: its index, manifest and config. It must be reused only for the same
/// caller, because the registry accepted only that caller's login.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LastAnswer {
    /// The reference's digest, or `None` if the reference is known to have moved or gone since.
    digest: Option<Digest>,
    documents: BTreeMap<Digest, String>,
}

impl LastAnswer {
    fn document(&self, digest: &Digest) -> Option<Vec<u8>> {
        self.documents.get(digest).map(|text| text.as_bytes().to_vec()).filter(|bytes| Digest::of(bytes) == *digest)
    }
}

/// One search for an image's documents.
pub struct Lookup<'a> {
    /// The repository that the layers will come from.
    pub repository: Arc<Repository>,
    /// The repository that the documents come from, which is that one or one of its mirrors.
    source: &'a Repository,
    known: &'a LastAnswer,
    used: Mutex<BTreeMap<Digest, String>>,
}

impl Lookup<'_> {
    /// Fetches a document. The caller checks it against the descriptor.
    pub async fn document(&self, what: &str, route: &str, descriptor: &Descriptor) -> Result<Vec<u8>> {
        let bytes = match self.known.document(&descriptor.digest) {
            Some(bytes) => bytes,
            None => self.source.document(what, &format!("{route}/{}", descriptor.digest)).await?.0,
        };
        self.keep(&descriptor.digest, &bytes);
        Ok(bytes)
    }

    fn keep(&self, digest: &Digest, bytes: &[u8]) {
        if let Some(text) = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_KEPT_BYTES) {
            self.used.lock().insert(digest.clone(), text.to_owned());
        }
    }
}

impl Repository {
    /// The reference's linux/amd64 image, with the digests of its documents verified.
    pub async fn image(&self) -> Result<Image> {
        self.look_up(&mut LastAnswer::default()).await
    }

    /// Like [`Self::image`], but fetches only the documents that `last` lacks. It updates `last` even if the lookup
    /// fails.
    pub async fn look_up(&self, last: &mut LastAnswer) -> Result<Image> {
        for mirror in &self.mirrors {
            match self.look_up_at(mirror, last).await {
                Ok(image) => return Ok(image),
                Err(error) => tracing::info!("a mirror did not give {}: {error}", self.reference),
            }
        }
        let outcome = self.look_up_at(self, last).await;
        if outcome.as_ref().is_err_and(|error| matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound)) {
            last.digest = None;
        }
        outcome
    }

    /// Returns the image of that answer without asking the registry, unless the answer is known to be out of date.
    pub async fn recall(&self, last: &LastAnswer) -> Option<Image> {
        let manifest = last.document(last.digest.as_ref()?)?;
        self.resolve(self, &manifest, last).await.ok().map(|(image, _)| image)
    }

    async fn look_up_at(&self, source: &Self, last: &mut LastAnswer) -> Result<Image> {
        let current = if last.digest.is_some() { source.current_digest().await? } else { None };
        if current.is_some() && current != last.digest {
            last.digest = None;
        }
        let manifest = match current.and_then(|digest| last.document(&digest)) {
            Some(manifest) => manifest,
            None => source.manifest().await?,
        };
        last.digest.take_if(|digest| *digest != Digest::of(&manifest));
        let image;
        (image, *last) = self.resolve(source, &manifest, last).await?;
        Ok(image)
    }

    async fn resolve(&self, source: &Self, manifest: &[u8], known: &LastAnswer) -> Result<(Image, LastAnswer)> {
        let (name, digest) = (self.reference.to_string(), Digest::of(manifest));
        let lookup = Lookup { repository: Arc::new(self.clone()), source, known, used: Mutex::default() };
        lookup.keep(&digest, manifest);
        let manifest = parse(format!("the manifest of {name}"), manifest)?;
        let image = Origin::Registry(&lookup).resolve(&name, digest.clone(), manifest).await?;
        Ok((image, LastAnswer { digest: Some(digest), documents: lookup.used.into_inner() }))
    }

    /// Returns `None` if only a GET can tell. Not every registry states a digest, and a refused HEAD gives no reason.
    async fn current_digest(&self) -> Result<Option<Digest>> {
        let what = format!("the image {}", self.reference);
        let request = self.document_request(Method::HEAD, &self.manifest_path());
        match self.client.retry_policy.retry(|| self.call(self.reading_scope, &what, &request)).await {
            Ok(response) => Ok(self.reference.digest().cloned().or_else(|| claimed_digest(&response))),
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            Err(_) => Ok(None),
        }
    }

    async fn manifest(&self) -> Result<Vec<u8>> {
        let name = &self.reference;
        let (bytes, claimed) = self.document(&format!("the image {name}"), &self.manifest_path()).await?;
        let what = format!("the manifest of {name}");
        // Schema 1 has digests of its own kind, and is refused by name later.
        let retired = parse::<Manifest>(&what, &bytes).is_ok_and(|manifest| manifest.schema_version == Some(1));
        if let Some(expected) = name.digest().or(claimed.as_ref()).filter(|_| !retired) {
            expected.check(&what, Digest::of(&bytes))?;
        }
        Ok(bytes)
    }

    fn manifest_path(&self) -> String {
        match self.reference.digest() {
            Some(digest) => format!("manifests/{digest}"),
            None => format!("manifests/{}", self.reference.tag().unwrap_or_default()),
        }
    }
}
