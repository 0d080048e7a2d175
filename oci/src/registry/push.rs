use std::path::Path;

use reqwest::Method;
use serde_json::{Value, json};

use super::auth::Scope;
use super::http::Request;
use crate::documents::{MAX_LAYERS, OCI_CONFIG, OCI_LAYER, OCI_MANIFEST, OVERLAYBD};
use crate::error::{Error, Result};
use crate::{Config, Digest, Repository};

const OCTET_STREAM: &str = "application/octet-stream";

fn overlaybd_layer((digest, size): &(Digest, u64)) -> Value {
    let annotations = json!({
        format!("{OVERLAYBD}blob-digest"): digest,
        format!("{OVERLAYBD}blob-size"): size.to_string(),
        format!("{OVERLAYBD}blob-fs-type"): "ext4",
        format!("{OVERLAYBD}version"): "0.1.0",
    });
    json!({"mediaType": OCI_LAYER, "digest": digest, "size": size, "annotations": annotations})
}

impl Repository {
    /// Sends the file in one request, which starts over if it breaks. The registry checks the digest.
    pub async fn put_blob(&self, blob: &Digest, file: &Path) -> Result<()> {
        self.upload(blob, |request| request.file(OCTET_STREAM, file)).await
    }

    /// Writes the config and the manifest under the reference's tag. The overlaybd layers, listed bottom first, must
    /// already be in the registry.
    pub async fn put_overlaybd_image(&self, config: &Config, layers: &[(Digest, u64)]) -> Result<Digest> {
        let (Some(tag), None) = (self.reference.tag(), self.reference.digest()) else {
            return Err(Error::format(&self.reference, "a push needs a tag and no digest"));
        };
        if layers.len() > MAX_LAYERS {
            return Err(Error::Layers(layers.len()));
        }
        let runtime = config.to_json();
        let rootfs = json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|(digest, _)| digest))});
        let config = json!({"architecture": "amd64", "os": "linux", "config": runtime, "rootfs": rootfs}).to_string();
        let config_digest = Digest::of(config.as_bytes());
        self.upload(&config_digest, |request| request.bytes(OCTET_STREAM, config.clone())).await?;

        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": {"mediaType": OCI_CONFIG, "digest": config_digest, "size": config.len()},
            "layers": Vec::from_iter(layers.iter().map(overlaybd_layer)),
        })
        .to_string();
        let digest = Digest::of(manifest.as_bytes());
        let what = format!("the manifest of {}", self.reference);
        let request = Request::new(Method::PUT, self.url(&format!("manifests/{tag}"))).bytes(OCI_MANIFEST, manifest);
        self.client.retry_policy.retry(|| self.call(Scope::Push, &what, &request)).await?;
        Ok(digest)
    }

    async fn upload(&self, blob: &Digest, fill: impl Fn(Request) -> Request) -> Result<()> {
        let what = format!("the upload of {blob} to {}", self.reference);
        let start = Request::new(Method::POST, self.url("blobs/uploads/")).bytes(OCTET_STREAM, "");
        let attempt = || async {
            let mut url = self.location(&self.call(Scope::Push, &what, &start).await?)?;
            url.query_pairs_mut().append_pair("digest", &blob.to_string());
            self.call(Scope::Push, &what, &fill(Request::new(Method::PUT, url))).await.map(drop)
        };
        self.client.retry_policy.retry(attempt).await
    }
}
