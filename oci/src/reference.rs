use std::fmt;
use std::str::FromStr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::error::{Error, Result, printable};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// An image's name by Docker's rules: `ubuntu` is `docker.io/library/ubuntu:latest`. A digest overrides a tag.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<Digest>,
}

impl Reference {
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn digest(&self) -> Option<&Digest> {
        self.digest.as_ref()
    }

    pub(crate) fn moved(&self, registry: &str, prefix: &str) -> Self {
        Self { registry: registry.to_owned(), repository: format!("{prefix}{}", self.repository), ..self.clone() }
    }
}

/// Normalizes `host[:port]` to lowercase, and Docker Hub's three names to one.
pub(crate) fn canonical_registry(text: &str) -> Option<String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte));
    let valid = plain && text.len() <= 255 && !text.ends_with(':') && Url::parse(&format!("http://{text}")).is_ok();
    valid.then(|| match text.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        other => other.to_owned(),
    })
}

pub(crate) fn is_component(text: &str) -> bool {
    let alphanumeric = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    let separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric) && text.split(alphanumeric).all(separator)
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |cause| Error::Reference { text: printable(text), cause };
        if text.contains("://") {
            return Err(bad("leave out the scheme"));
        }
        if Digest::from_hex(text.strip_prefix("sha256:").unwrap_or(text)).is_some() {
            return Err(bad("a digest needs a repository, as in name@sha256:..."));
        }
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let digest = digest.map(str::parse).transpose();
        let digest = digest.map_err(|_| bad("a digest is sha256: and 64 lowercase hex digits"))?;
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, digest.is_none().then_some("latest")),
        };
        if !tag.is_none_or(is_tag) {
            return Err(bad("a tag has 1 to 128 of A-Z a-z 0-9 _ . - and starts with neither . nor -"));
        }

        let is_host = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first.bytes().any(|byte| byte.is_ascii_uppercase())
        };
        let (registry, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let registry = canonical_registry(registry).ok_or_else(|| bad("a registry is host or host:port"))?;
        let official = registry == DOCKER_HUB && !path.contains('/');
        let repository = if official { format!("library/{path}") } else { path.to_owned() };
        if repository.len() > 255 || !repository.split('/').all(is_component) {
            return Err(bad("a repository has up to 255 lowercase letters and digits, with . _ - or / between them"));
        }
        Ok(Self { registry, repository, tag: tag.map(str::to_owned), digest })
    }
}

impl TryFrom<String> for Reference {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(out, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(out, "@{digest}"))
    }
}
