//! An image's index, manifest and configuration, each under the digest that it has after the damage.
#![no_main]

use std::fs;

use aenv_fuzz::{Damage, damaged};
use aenv_oci::{Digest, Image, Reference};
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|input: ([Damage; 3], Option<&str>)| {
    let ([of_config, of_manifest, of_index], name) = input;
    let layout = tempfile::tempdir().unwrap();
    let blobs = layout.path().join("blobs/sha256");
    fs::create_dir_all(&blobs).unwrap();
    let put = |kind: &str, bytes: Vec<u8>| {
        let digest = Digest::of(&bytes);
        fs::write(blobs.join(digest.hex()), &bytes).unwrap();
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": bytes.len()})
    };
    let text = |document: Value, damage| damaged(document.to_string().as_bytes(), damage);

    let layer = put("layer.v1.tar", vec![0; 1024]);
    let config = json!({
        "architecture": "amd64", "os": "linux", "rootfs": {"diff_ids": [layer["digest"]]},
        "config": {"Env": ["A=b"], "User": "1:2", "WorkingDir": "/", "Labels": {"a": "b"}},
    });
    let manifest =
        json!({"schemaVersion": 2, "config": put("config.v1+json", text(config, &of_config)), "layers": [layer]});
    let mut entry = put("manifest.v1+json", text(manifest, &of_manifest));
    entry["annotations"] = json!({"io.containerd.image.name": "example.test/a:b"});
    entry["platform"] = json!({"architecture": "amd64", "os": "linux", "variant": "v2"});
    fs::write(layout.path().join("index.json"), text(json!({"manifests": [entry]}), &of_index)).unwrap();

    let opened = Image::open(layout.path(), name);
    assert!(opened.is_ok() || name.is_some() || of_config.len() + of_manifest.len() + of_index.len() > 0);
    let _ = name.map(str::parse::<Reference>);
});
