//! An image of one's own, through the builder guest of whichever VMM the node has.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_api_types::CollectOptions;
use aenv_cli::api::seconds;
use aenv_integration_tests::{SERVER, TestNode, entries, eventually, run, sha256};
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{LIFE_SECONDS, idle_node, refusal, start};

fn blob(layout: &Path, descriptor: &Value) -> Result<PathBuf> {
    Ok(layout.join("blobs").join(descriptor["digest"].as_str().context("no digest")?.replace(':', "/")))
}

fn add(layout: &Path, media_type: &str, content: &[u8]) -> Result<Value> {
    let descriptor =
        json!({"mediaType": media_type, "digest": format!("sha256:{}", sha256(content)), "size": content.len()});
    fs::write(blob(layout, &descriptor)?, content)?;
    Ok(descriptor)
}

/// `base`, with one more layer and other defaults. Returns that layer's file.
fn derive_image(images: &Path, layout: &Path) -> Result<PathBuf> {
    run(Command::new("cp").arg("-al").arg(images.join("base")).arg(layout))?;
    let read = |path: PathBuf| Ok::<Value, anyhow::Error>(serde_json::from_slice(&fs::read(path)?)?);
    let mut manifest = read(blob(layout, &read(layout.join("index.json"))?["manifests"][0])?)?;

    let tree = tempfile::tempdir()?;
    let script = "mkdir -p app usr/bin; echo added >app/note; touch usr/bin/.wh.git; tar -cf layer app usr";
    run(Command::new("sh").args(["-ec", script]).current_dir(&tree))?;
    let layer = add(layout, "application/vnd.oci.image.layer.v1.tar", &fs::read(tree.path().join("layer"))?)?;
    manifest["layers"].as_array_mut().context("no layers")?.push(layer.clone());
    let mut config = read(blob(layout, &manifest["config"])?)?;
    config["config"] = json!({"Env": ["FROM_IMAGE=yes"], "User": "root", "WorkingDir": "/app"});
    config["rootfs"]["diff_ids"].as_array_mut().context("no diff ids")?.push(layer["digest"].clone());
    manifest["config"] = add(layout, "application/vnd.oci.image.config.v1+json", config.to_string().as_bytes())?;
    let index = json!({"manifests": [add(layout, "application/vnd.oci.image.manifest.v1+json", manifest.to_string().as_bytes())?]});
    // It is a link to the original.
    fs::remove_file(layout.join("index.json"))?;
    fs::write(layout.join("index.json"), index.to_string())?;
    blob(layout, &layer)
}

async fn restart_server(node: &TestNode) -> Result<()> {
    node.pid(SERVER)?.end(Signal::TERM).await?;
    node.script("start").await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn an_image_becomes_a_template_that_shares_its_base_and_goes_with_it() -> Result<()> {
    let node = idle_node().await?;
    let collect = async || {
        let zero = Some(seconds(0)?);
        node.api
            .collect_garbage(CollectOptions { dry_run: None, min_age_seconds: zero, keep_cache_seconds: zero })
            .await
    };
    collect().await?;
    let before = node.footprint()?;
    let images = PathBuf::from(std::env::var("AENV_IMAGES_DIR")?);
    let layout = images.join("derived");
    let layer = derive_image(&images, &layout)?;

    let sound = fs::read(&layer)?;
    fs::write(&layer, [b"x", &sound[1..]].concat())?;
    assert!(restart_server(&node).await.is_err());
    let (status, message) = refusal(node.api.create("derived", LIFE_SECONDS).await)?;
    assert!(status == 500 && message.contains(&sha256(&sound)) && message.contains("digest"), "{message}");
    assert!(entries(&node.vms_dir()).is_empty());

    fs::write(&layer, &sound)?;
    restart_server(&node).await?;
    let (derived, base) = (node.api.create("derived", LIFE_SECONDS).await?, start(&node).await?.0);
    let seen = node.api.envd(&derived).run("echo $FROM_IMAGE $(id -un) $PWD $(cat note) $(type -p git curl)").await?;
    assert_eq!(seen, "yes root /app added /usr/bin/curl\n");
    assert_eq!(node.record(&derived.id)?.disk_layers()[..2], node.record(&base.id)?.disk_layers()[..2]);

    node.api.kill(&derived.id).await?;
    node.api.kill(&base.id).await?;
    fs::remove_dir_all(layout)?;
    restart_server(&node).await?;
    eventually(async || {
        collect().await?;
        ensure!(node.footprint()? == before, "its data is still there");
        Ok(())
    })
    .await
}
