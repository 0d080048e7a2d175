//! Images in layout folders and archives.

mod files;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

pub use files::Files;
use futures_util::FutureExt;
use serde::Deserialize;

use crate::documents::{Configuration, Descriptor, Manifest, nullable, parse};
use crate::error::{Error, Result, printable};
use crate::fetched::Compression;
use crate::image::{Origin, check_layer_count};
use crate::layer::Location;
use crate::{Digest, Image, Layer, Reference};

const INDEX: &str = "index.json";
const SAVED: &str = "manifest.json";
/// The full name comes first. Docker and containerd put only the tag in the second.
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// An entry in the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaveEntry {
    config: String,
    #[serde(default, deserialize_with = "nullable")]
    repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "nullable")]
    layers: Vec<String>,
}

impl Image {
    /// Opens a folder in the OCI layout or an uncompressed tar: an OCI archive or the output of `docker save`. Layers
    /// stay where they are and are checked when fetched. `name` picks among several images. This call blocks.
    pub fn open(path: &Path, name: Option<&str>) -> Result<Self> {
        let files = Arc::new(Files::new(path)?);
        if files.has(INDEX) {
            let bytes = files.document(INDEX)?;
            let index: Manifest = parse(files.describe(INDEX), &bytes)?;
            if !index.manifests.is_empty() {
                return from_index(files, Digest::of(&bytes), index, name);
            }
        }
        if files.is_archive() && files.has(SAVED) {
            return from_saved(files, name);
        }
        let cause = "it is truncated or no image: an OCI layout lists images in index.json, and a tar from \
                     `docker save` in manifest.json";
        Err(Error::format(&files.name, cause))
    }
}

fn list(labels: impl Iterator<Item = String>) -> String {
    printable(&Vec::from_iter(labels.collect::<BTreeSet<_>>()).join(", "))
}

/// Keeps the entries that have the name `wanted`. Each entry has at least one name, and messages show the first.
fn keep_named<T>(place: &str, entries: &mut Vec<T>, wanted: Option<&str>, names: fn(&T) -> Vec<String>) -> Result<()> {
    let Some(wanted) = wanted else { return Ok(()) };
    let reference = wanted.parse::<Reference>().ok();
    let matches = |name: &String| name == wanted || (reference.is_some() && name.parse().ok() == reference);
    let offered = list(entries.iter().map(|entry| names(entry).remove(0)));
    entries.retain(|entry| names(entry).iter().any(matches));
    if entries.is_empty() {
        let detail = format!(" in {place}, which holds: {offered}");
        return Err(Error::NotFound { what: format!("the image {}", printable(wanted)), detail });
    }
    Ok(())
}

fn from_index(files: Arc<Files>, digest: Digest, mut index: Manifest, wanted: Option<&str>) -> Result<Image> {
    let names = |entry: &Descriptor| -> Vec<String> {
        let given = NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.get(*key).cloned());
        given.chain([entry.digest.to_string()]).collect()
    };
    index.manifests.retain(Descriptor::is_image);
    keep_named(&files.name, &mut index.manifests, wanted, names)?;
    let fitting = || index.manifests.iter().filter(|entry| entry.may_fit());
    if fitting().map(|entry| &entry.digest).collect::<BTreeSet<_>>().len() > 1 {
        let offered = list(fitting().map(|entry| names(entry).remove(0)));
        return Err(Error::Ambiguous { place: files.name.clone(), offered });
    }
    let name = files.name.clone();
    Origin::Local(files).resolve(&name, digest, index).now_or_never().expect("local files are read without waiting")
}

/// The digest in a name such as `<hex>.json`, `sha256:<hex>` or `blobs/sha256/<hex>`.
fn digest_in(name: &str) -> Option<Digest> {
    Digest::from_hex(name.rsplit(['/', ':']).next()?.split('.').next()?)
}

fn from_saved(files: Arc<Files>, wanted: Option<&str>) -> Result<Image> {
    let image = files.name.clone();
    let names = |entry: &DockerSaveEntry| -> Vec<String> {
        let id = digest_in(&entry.config).map_or_else(|| entry.config.clone(), String::from);
        entry.repo_tags.iter().cloned().chain([id]).collect()
    };
    let mut entries: Vec<DockerSaveEntry> = parse(files.describe(SAVED), &files.document(SAVED)?)?;
    keep_named(&files.name, &mut entries, wanted, names)?;
    if entries.iter().any(|entry| entry.config != entries[0].config) {
        let offered = list(entries.iter().map(|entry| names(entry).remove(0)));
        return Err(Error::Ambiguous { place: files.name.clone(), offered });
    }
    let saved = entries.pop().ok_or_else(|| Error::format(&image, "it holds no container image"))?;

    let bytes = files.document(&saved.config)?;
    let digest = Digest::of(&bytes);
    if let Some(expected) = digest_in(&saved.config) {
        expected.check(format!("the config of {image}"), digest.clone())?;
    }
    let configuration: Configuration = parse(files.describe(&saved.config), &bytes)?;
    if !configuration.platform.fits() {
        return Err(Error::Architecture { image, offered: printable(&configuration.platform.to_string()) });
    }
    check_layer_count(&image, saved.layers.len(), configuration.rootfs.diff_ids.len())?;

    let layer = |(name, diff_id): (String, Digest)| {
        let span = files.open(&name)?;
        let digest = match Compression::of(&span).map_err(|error| Error::decoding(files.describe(&name), error))? {
            Compression::None => Some(diff_id.clone()),
            _ => digest_in(&name).filter(|named| *named != diff_id),
        };
        let place = Location::Local { files: files.clone(), name, has_digest: digest.is_some() };
        Ok(Layer { digest: digest.unwrap_or(diff_id.clone()), diff_id, size: span.size, overlaybd: false, place })
    };
    let layers = saved.layers.into_iter().zip(configuration.rootfs.diff_ids).map(layer).collect::<Result<_>>()?;
    Ok(Image { digest, config: configuration.config.into(), layers })
}
