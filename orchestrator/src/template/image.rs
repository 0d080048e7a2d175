//! An image in the OCI layout. The host only checks and decompresses its layers; a builder guest unpacks them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use aenv_proto::guest::Prepare;
use bytes::Bytes;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::http::Body;

/// An image with this label set to `true` has its Python kernel started before the snapshot.
const INTERPRETER_LABEL: &str = "aenv.interpreter";
const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const CHUNK_BYTES: u64 = 256 << 10;

pub struct Image {
    pub layers: Vec<Blob>,
    pub prepare: Prepare,
}

#[derive(Clone)]
pub struct Blob {
    pub sha256: String,
    path: PathBuf,
    media_type: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Manifest {
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Configuration {
    config: Option<Runtime>,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase")]
struct Runtime {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    labels: Option<BTreeMap<String, String>>,
}

fn unusable(path: &Path, cause: impl ToString) -> Error {
    Error::Image { path: path.to_owned(), cause: cause.to_string() }
}

fn document<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file = File::open(path).map_err(|error| unusable(path, error))?;
    serde_json::from_reader(BufReader::new(file.take(MAX_DOCUMENT_BYTES))).map_err(|error| unusable(path, error))
}

/// The folders in `dir`, by name. Hidden ones are still being written.
pub fn layouts(dir: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let entries = fs::read_dir(dir).map_err(|source| Error::Folder { path: dir.to_owned(), source })?;
    let named = entries.flatten().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    Ok(named.filter(|(name, path)| !name.starts_with('.') && path.is_dir()).collect())
}

impl Image {
    pub fn open(layout: &Path) -> Result<Self> {
        let index_path = layout.join("index.json");
        let blob = |descriptor: Descriptor| match descriptor.digest.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(Blob {
                sha256: hex.to_owned(),
                path: layout.join("blobs/sha256").join(hex),
                media_type: descriptor.media_type,
            }),
            _ => Err(unusable(layout, format!("{:?} is not a SHA-256 digest", descriptor.digest))),
        };
        let [manifest] = <[Descriptor; 1]>::try_from(document::<Index>(&index_path)?.manifests)
            .map_err(|_| unusable(&index_path, "it must list exactly one manifest"))?;
        let manifest: Manifest = blob(manifest)?.document()?;
        let runtime = blob(manifest.config)?.document::<Configuration>()?.config.unwrap_or_default();

        let variables = runtime.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        let prepare = Prepare {
            env: variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            user: runtime.user.filter(|user| !user.is_empty()),
            workdir: runtime.working_dir.filter(|dir| !dir.is_empty()),
            interpreter: runtime.labels.unwrap_or_default().get(INTERPRETER_LABEL).is_some_and(|value| value == "true"),
        };
        Ok(Self { layers: manifest.layers.into_iter().map(blob).collect::<Result<_>>()?, prepare })
    }
}

impl Blob {
    fn verify(&self) -> Result<()> {
        let mut hash = Sha256::new();
        File::open(&self.path)
            .and_then(|file| io::copy(&mut BufReader::with_capacity(CHUNK_BYTES as usize, file), &mut hash))
            .map_err(|error| unusable(&self.path, error))?;
        if hex::encode(hash.finalize()) != self.sha256 {
            return Err(unusable(&self.path, "it is damaged, as its content does not match its digest"));
        }
        Ok(())
    }

    fn document<T: DeserializeOwned>(&self) -> Result<T> {
        self.verify()?;
        document(&self.path)
    }

    fn decompressed(&self) -> Result<Box<dyn Read + Send>> {
        self.verify()?;
        let open = || -> io::Result<Box<dyn Read + Send>> {
            let file = File::open(&self.path)?;
            match self.media_type.rsplit(['.', '+']).next() {
                Some("tar") => Ok(Box::new(file)),
                Some("gzip") => Ok(Box::new(flate2::read::MultiGzDecoder::new(file))),
                Some("zstd") => Ok(Box::new(zstd::Decoder::new(file)?)),
                _ => Err(io::Error::other(format!("layers of type {} are not supported", self.media_type))),
            }
        };
        open().map_err(|error| unusable(&self.path, error))
    }

    /// The layer as a plain tar stream. No byte of it is sent before all of it has been checked.
    pub async fn tar(&self) -> Result<Body> {
        let blob = self.clone();
        let opened = tokio::task::spawn_blocking(move || blob.decompressed()).await;
        let mut reader = opened.map_err(|panic| unusable(&self.path, panic))??;
        let (sender, mut chunks) = tokio::sync::mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                let frame = match (&mut reader).take(CHUNK_BYTES).read_to_end(&mut chunk) {
                    Ok(0) => return,
                    outcome => outcome.map(|_| Frame::data(Bytes::from(chunk))),
                };
                if sender.blocking_send(frame).is_err() {
                    return;
                }
            }
        });
        Ok(StreamBody::new(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))).boxed_unsync())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use serde_json::{Value, json};

    use super::*;

    fn add(layout: &Path, media_type: &str, content: &[u8]) -> Value {
        let digest = hex::encode(Sha256::digest(content));
        fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
        fs::write(layout.join("blobs/sha256").join(&digest), content).unwrap();
        json!({"mediaType": media_type, "digest": format!("sha256:{digest}")})
    }

    fn layout(dir: &Path, runtime: Value, layers: &[Value]) -> Result<Image> {
        let config = add(dir, "config", json!({"config": runtime}).to_string().as_bytes());
        let manifest = add(dir, "manifest", json!({"config": config, "layers": layers}).to_string().as_bytes());
        fs::write(dir.join("index.json"), json!({"manifests": [manifest]}).to_string()).unwrap();
        Image::open(dir)
    }

    #[tokio::test]
    async fn every_compression_gives_the_same_tar_and_damage_names_the_layer() {
        let dir = tempfile::tempdir().unwrap();
        let tar = vec![7; 3 * CHUNK_BYTES as usize + 5];
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&tar).unwrap();
        let layers = [
            add(dir.path(), "application/vnd.oci.image.layer.v1.tar", &tar),
            add(dir.path(), "application/vnd.docker.image.rootfs.diff.tar.gzip", &gzip.finish().unwrap()),
            add(dir.path(), "application/vnd.oci.image.layer.v1.tar+zstd", &zstd::encode_all(&tar[..], 1).unwrap()),
        ];
        let image = layout(dir.path(), Value::Null, &layers).unwrap();
        for layer in &image.layers {
            assert!(layer.tar().await.unwrap().collect().await.unwrap().to_bytes() == tar);
        }

        fs::write(&image.layers[0].path, b"other").unwrap();
        let error = image.layers[0].tar().await.unwrap_err().to_string();
        assert!(error.contains(&image.layers[0].sha256) && error.contains("damaged"), "{error}");
    }

    #[test]
    fn the_runtime_settings_are_read() {
        let dir = tempfile::tempdir().unwrap();
        let runtime =
            json!({"Env": ["A=b=c"], "User": "", "WorkingDir": "/app", "Labels": {INTERPRETER_LABEL: "true"}});
        let expected = Prepare {
            env: [("A".into(), "b=c".into())].into(),
            user: None,
            workdir: Some("/app".into()),
            interpreter: true,
        };
        assert_eq!(layout(dir.path(), runtime, &[]).unwrap().prepare, expected);
    }

    #[test]
    fn a_digest_cannot_name_a_file_outside_the_layout() {
        let dir = tempfile::tempdir().unwrap();
        let layer = json!({"mediaType": "tar", "digest": "sha256:../../index.json"});
        assert!(matches!(layout(dir.path(), Value::Null, &[layer]), Err(Error::Image { .. })));
    }
}
