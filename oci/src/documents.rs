//! The JSON documents of an image. OCI's and Docker's have the same fields under different media types.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::Digest;
use crate::config::Runtime;
use crate::error::{Error, Result, printable};

pub const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub const MAX_LAYERS: usize = 127;

pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
pub const MANIFEST_TYPES: [&str; 4] = [OCI_INDEX, OCI_MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST];
pub const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";

/// An index has `manifests`; an image's manifest has `config` and `layers`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub schema_version: Option<u32>,
    #[serde(default, deserialize_with = "nullable")]
    pub manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "nullable")]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "nullable")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    #[serde(deserialize_with = "nullable")]
    variant: String,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(flatten)]
    pub platform: Platform,
    #[serde(default, deserialize_with = "nullable")]
    pub config: Runtime,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    #[serde(default, deserialize_with = "nullable")]
    pub diff_ids: Vec<Digest>,
}

/// Go writes an empty list or map as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn parse<T: DeserializeOwned>(what: impl ToString, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(without_bom(bytes)).map_err(|error| Error::format(what, printable(&error.to_string())))
}

impl Descriptor {
    /// Whether this entry of an index may lead to an image. An attestation does not.
    pub fn is_image(&self) -> bool {
        (self.media_type.is_empty() || MANIFEST_TYPES.contains(&self.media_type.as_str()))
            && !self.annotations.contains_key("vnd.docker.reference.type")
            && self.platform.as_ref().is_none_or(|platform| platform.architecture != "unknown")
    }

    pub fn may_fit(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::fits)
    }

    /// Ranks an index entry, and lower is better. A stated platform comes first, and then the most portable variant.
    pub fn rank(&self) -> (bool, String) {
        (self.platform.is_none(), self.platform.as_ref().map(|platform| platform.variant.clone()).unwrap_or_default())
    }

    pub fn overlaybd(&self, key: &str) -> Option<&str> {
        self.annotations.get(&format!("{OVERLAYBD}{key}")).map(String::as_str)
    }
}

impl Platform {
    /// Returns whether the platform is supported. An image that was assembled from bare layers states none, and is
    /// accepted.
    pub fn fits(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "") && matches!(self.architecture.as_str(), "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.os, self.architecture)?;
        if self.variant.is_empty() { Ok(()) } else { write!(out, "/{}", self.variant) }
    }
}
