//! Finds the linux/amd64 image from an index or a manifest, in a registry or in local files.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::Digest;
use crate::config::Config;
use crate::documents::{
    Configuration, DOCKER_CONFIG, Descriptor, MAX_DOCUMENT_BYTES, MAX_LAYERS, Manifest, OCI_CONFIG, parse,
};
use crate::error::{Error, Result, check_size, printable};
use crate::layer::{Layer, Location};
use crate::local::Files;
use crate::registry::Lookup;

/// How many manifests and nested indexes are read in search of the image.
const MAX_MANIFESTS: usize = 32;

#[derive(Debug, Clone)]
pub struct Image {
    /// The digest of the linux/amd64 manifest, or of the config if there is no manifest.
    pub digest: Digest,
    pub config: Config,
    /// The layers, with the bottom one first.
    pub layers: Vec<Layer>,
}

pub(crate) enum Origin<'a> {
    Registry(&'a Lookup<'a>),
    Local(Arc<Files>),
}

impl Origin<'_> {
    pub async fn resolve(&self, name: &str, mut digest: Digest, mut manifest: Manifest) -> Result<Image> {
        let (mut pending, mut offered) = (Vec::new(), BTreeSet::new());
        for _ in 0..MAX_MANIFESTS {
            if manifest.schema_version == Some(1) {
                return Err(Error::format(name, "it has Docker's retired schema 1; push it again with a current tool"));
            }
            if let Some(config) = &manifest.config {
                let configuration = self.configuration(name, config).await?;
                if configuration.platform.fits() {
                    let layers = self.layers(name, manifest.layers, configuration.rootfs.diff_ids)?;
                    return Ok(Image { digest, config: configuration.config.into(), layers });
                }
                offered.insert(configuration.platform.to_string());
            }
            let entries = manifest.manifests.into_iter().filter(Descriptor::is_image);
            let (mut fitting, others): (Vec<_>, Vec<_>) = entries.partition(Descriptor::may_fit);
            offered.extend(others.into_iter().filter_map(|entry| Some(entry.platform?.to_string())));
            fitting.sort_by_cached_key(Descriptor::rank);
            pending.extend(fitting.into_iter().rev());

            let Some(next) = pending.pop() else {
                if offered.is_empty() {
                    return Err(Error::format(name, "it holds no container image"));
                }
                let offered = printable(&Vec::from_iter(offered).join(", "));
                return Err(Error::Architecture { image: name.to_owned(), offered });
            };
            let what = format!("a manifest of {name}");
            manifest = parse(&what, &self.document(&what, "manifests", &next).await?)?;
            digest = next.digest;
        }
        Err(Error::format(name, format!("the first {MAX_MANIFESTS} of its manifests hold no linux/amd64 image")))
    }

    async fn configuration(&self, name: &str, config: &Descriptor) -> Result<Configuration> {
        if ![OCI_CONFIG, DOCKER_CONFIG, "application/octet-stream", ""].contains(&config.media_type.as_str()) {
            let cause = format!("it is not a container image but {}", printable(&config.media_type));
            return Err(Error::format(name, cause));
        }
        let what = format!("the config of {name}");
        parse(&what, &self.document(&what, "blobs", config).await?)
    }

    async fn document(&self, what: &str, route: &str, descriptor: &Descriptor) -> Result<Vec<u8>> {
        if descriptor.size > MAX_DOCUMENT_BYTES {
            return Err(Error::LargeDocument(what.to_owned()));
        }
        let bytes = match self {
            Self::Registry(lookup) => lookup.document(what, route, descriptor).await?,
            Self::Local(files) => files.document(&Files::blob_name(&descriptor.digest))?,
        };
        check_size(what, descriptor.size, bytes.len() as u64)?;
        descriptor.digest.check(what, Digest::of(&bytes))?;
        Ok(bytes)
    }

    fn layers(&self, name: &str, descriptors: Vec<Descriptor>, diff_ids: Vec<Digest>) -> Result<Vec<Layer>> {
        check_layer_count(name, descriptors.len(), diff_ids.len())?;
        let mut layers = Vec::new();
        for (descriptor, diff_id) in descriptors.into_iter().zip(diff_ids) {
            if descriptor.overlaybd("acceleration-layer").is_some_and(|value| !matches!(value, "no" | "false")) {
                continue;
            }
            let overlaybd = is_overlaybd(&descriptor).map_err(|cause| Error::format(name, cause))?;
            let place = match self {
                Self::Registry(lookup) => Location::Registry(lookup.repository.clone()),
                Self::Local(files) => Location::Local {
                    files: files.clone(),
                    name: Files::blob_name(&descriptor.digest),
                    has_digest: true,
                },
            };
            layers.push(Layer { digest: descriptor.digest, diff_id, size: descriptor.size, overlaybd, place });
        }
        if layers.iter().any(|layer| layer.overlaybd != layers[0].overlaybd) {
            return Err(Error::format(name, "it mixes overlaybd layers with tar layers; convert all of them or none"));
        }
        Ok(layers)
    }
}

pub(crate) fn check_layer_count(name: &str, layers: usize, diff_ids: usize) -> Result<()> {
    if layers > MAX_LAYERS {
        return Err(Error::Layers(layers));
    }
    if layers != diff_ids {
        return Err(Error::format(name, format!("it has {layers} layers, but its config lists {diff_ids}")));
    }
    Ok(())
}

/// Fails for a layer that is neither a tar nor an overlaybd disk with ext4.
fn is_overlaybd(layer: &Descriptor) -> Result<bool, String> {
    let turbo_version =
        layer.overlaybd("version").is_some_and(|text| text.contains("turbo") || text.contains("fastoci"));
    if turbo_version
        || ["turbo-oci/target-digest", "fastoci/target-digest"].iter().any(|key| layer.overlaybd(key).is_some())
    {
        return Err("turboOCI images are not supported; use the original image or a native overlaybd one".to_owned());
    }
    let families = ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];
    let known = families.iter().any(|family| layer.media_type.starts_with(family))
        && matches!(layer.media_type.rsplit(['.', '+']).next(), Some("tar" | "gzip" | "zstd"));
    if !known {
        return Err(format!("layers of type {:?} are not supported", printable(&layer.media_type)));
    }
    let overlaybd = layer.overlaybd("blob-digest").is_some() && layer.overlaybd("blob-size").is_some();
    match layer.overlaybd("blob-fs-type") {
        Some(other) if overlaybd && !matches!(other, "ext4" | "") => {
            Err(format!("its overlaybd layers hold {}, and only ext4 is supported", printable(other)))
        }
        _ => Ok(overlaybd),
    }
}
