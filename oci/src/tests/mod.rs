//! Every server here is started by its test, on loopback.

mod archives;
mod auth;
mod confinement;
mod distribution;
mod ecr;
mod logins;
mod lookups;
mod manifests;
mod mock;
mod references;
mod transfers;

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use rand::{RngCore, SeedableRng};
use serde_json::{Value, json};

use crate::documents::{OCI_CONFIG, OCI_INDEX, OCI_LAYER, OCI_MANIFEST};
use crate::{Credentials, Digest, ErrorKind, Image, Result};

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let Err(error) = outcome else { panic!("expected an error with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

fn login(username: &str, password: &str) -> Option<Credentials> {
    Some(Credentials { username: username.into(), password: password.into() })
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    rand::rngs::SmallRng::seed_from_u64(size as u64).fill_bytes(&mut bytes);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn tar(files: &[(&str, &[u8])]) -> tar::Builder<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, name, *content).unwrap();
    }
    builder
}

fn skopeo(arguments: &[&str]) -> Vec<u8> {
    let output = Command::new("skopeo").arg("--insecure-policy").args(arguments).output();
    let output = output.expect("this test needs skopeo");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// Each layer, fetched, checked and decompressed.
async fn tars(image: &Image) -> Result<Vec<Vec<u8>>> {
    let mut tars = Vec::new();
    for layer in &image.layers {
        let tar = layer.fetch(&std::env::temp_dir(), |_| {}).await?.measure()?;
        let mut bytes = Vec::new();
        tar.reader().unwrap().read_to_end(&mut bytes).unwrap();
        assert_eq!(tar.bytes(), bytes.len() as u64);
        tars.push(bytes);
    }
    Ok(tars)
}

fn config(architecture: &str, tars: &[&[u8]]) -> Value {
    json!({
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": ["A=b=c"], "User": "", "WorkingDir": "/app", "Labels": null},
        "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(tars.iter().map(|tar| Digest::of(tar)))},
    })
}

fn with(mut document: Value, key: &str, value: Value) -> Value {
    document[key] = value;
    document
}

fn named(descriptor: Value, name: &str) -> Value {
    with(descriptor, "annotations", json!({"org.opencontainers.image.ref.name": name}))
}

fn on(descriptor: Value, os: &str, architecture: &str) -> Value {
    with(descriptor, "platform", json!({"os": os, "architecture": architecture}))
}

/// Content by digest. The methods that add to it return descriptors.
#[derive(Default, Clone)]
struct Blobs(BTreeMap<String, Vec<u8>>);

impl Blobs {
    fn add(&mut self, media_type: &str, content: impl Into<Vec<u8>>) -> Value {
        let content = content.into();
        let (digest, size) = (Digest::of(&content), content.len());
        self.0.insert(digest.to_string(), content);
        json!({"mediaType": media_type, "digest": digest, "size": size})
    }

    fn manifest(&mut self, config: Value, layers: Vec<Value>) -> Value {
        let config = self.add(OCI_CONFIG, config.to_string());
        let manifest = json!({"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": config, "layers": layers});
        self.add(OCI_MANIFEST, manifest.to_string())
    }

    fn image(&mut self, architecture: &str, tars: &[&[u8]]) -> Value {
        let layers = tars.iter().map(|tar| self.add(&format!("{OCI_LAYER}+gzip"), gzip(tar))).collect();
        self.manifest(config(architecture, tars), layers)
    }

    fn index(&mut self, entries: &[Value]) -> Value {
        self.add(OCI_INDEX, json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}).to_string())
    }

    fn write_layout(&self, dir: &Path, entries: &[Value]) {
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        for (digest, content) in &self.0 {
            fs::write(dir.join("blobs").join(digest.replace(':', "/")), content).unwrap();
        }
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        fs::write(dir.join("index.json"), json!({"schemaVersion": 2, "manifests": entries}).to_string()).unwrap();
    }
}
