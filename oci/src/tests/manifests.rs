use super::mock::{Mock, Reply, hasty_client, reply};
use super::*;
use crate::Config;
use crate::documents::OVERLAYBD;

async fn pull(blobs: &Blobs, top: &Value) -> Result<Image> {
    let (blobs, top) = (blobs.clone(), top["digest"].as_str().unwrap().to_owned());
    let mock = Mock::start(move |seen| {
        let name = seen.target.rsplit('/').next().unwrap();
        blobs
            .0
            .get(if name == "v1" { top.as_str() } else { name })
            .map_or(reply(404, ""), |content| seen.serve(content))
    });
    mock.await.repository().image().await
}

#[tokio::test]
async fn linux_amd64_is_picked_from_nested_indexes() {
    let mut blobs = Blobs::default();
    let (wanted, other) = (blobs.image("amd64", &[b"wanted"]), blobs.image("amd64", &[b"other"]));
    let attestation = with(other.clone(), "annotations", json!({"vnd.docker.reference.type": "attestation-manifest"}));
    let inner = blobs.index(&[
        on(other.clone(), "windows", "amd64"),
        with(other.clone(), "platform", json!({"os": "linux", "architecture": "amd64", "variant": "v3"})),
        on(wanted.clone(), "linux", "amd64"),
    ]);
    let unmarked = blobs.image("arm64", &[b"arm"]);
    let top = blobs.index(&[attestation, on(other, "unknown", "unknown"), unmarked, inner]);

    let image = pull(&blobs, &top).await.unwrap();
    assert_eq!(json!(image.digest), wanted["digest"]);
    assert_eq!(tars(&image).await.unwrap(), [b"wanted"]);
    let env = [("A".into(), "b=c".into())].into();
    assert_eq!(image.config, Config { env, workdir: Some("/app".into()), ..Config::default() });
}

#[tokio::test]
async fn another_architecture_is_refused_with_those_on_offer() {
    let mut blobs = Blobs::default();
    let arm = blobs.image("arm64", &[]);
    assert_fails(pull(&blobs, &arm).await, ErrorKind::Invalid, &["architecture", "offers linux/arm64"]);
    let mislabelled = blobs.index(&[on(arm.clone(), "linux", "amd64"), on(arm, "linux", "s390x")]);
    assert_fails(pull(&blobs, &mislabelled).await, ErrorKind::Invalid, &["architecture", "linux/arm64, linux/s390x"]);
}

#[tokio::test]
async fn every_document_is_checked_against_its_digest() {
    let mut blobs = Blobs::default();
    let image = blobs.image("amd64", &[]);
    let top = blobs.index(&[image]);
    for digest in blobs.0.keys().filter(|digest| **digest != top["digest"]) {
        let mut damaged = blobs.clone();
        damaged.0.get_mut(digest).unwrap()[3] ^= 1;
        assert_fails(pull(&damaged, &top).await, ErrorKind::Damaged, &["digest", digest]);
    }

    let claimed = Mock::start(|_| reply(200, "{}").header("docker-content-digest", Digest::of(b"other"))).await;
    assert_fails(claimed.repository().image().await, ErrorKind::Damaged, &["digest"]);
    let mock = Mock::start(|_| reply(200, "{}")).await;
    let pinned = format!("{}/app@{}", mock.address, Digest::of(b"other")).parse().unwrap();
    assert_fails(hasty_client().repository(&pinned, None).image().await, ErrorKind::Damaged, &["digest"]);
}

#[tokio::test]
async fn sizes_and_counts_are_limited() {
    let mut blobs = Blobs::default();
    let mut top = blobs.image("amd64", &[&b"a"[..]; 127]);
    assert_eq!(pull(&blobs, &top).await.unwrap().layers.len(), 127);
    let deep = blobs.image("amd64", &[&b"a"[..]; 128]);
    assert_fails(pull(&blobs, &deep).await, ErrorKind::Invalid, &["128 layers", "127"]);

    let large = blobs.index(&[with(top.clone(), "size", json!(5 << 20))]);
    assert_fails(pull(&blobs, &large).await, ErrorKind::Invalid, &["4 MiB"]);
    let endless = Mock::start(|_| Reply { unsized_body: true, ..reply(200, vec![b' '; 5 << 20]) }).await;
    assert_fails(endless.repository().image().await, ErrorKind::Invalid, &["4 MiB"]);

    for _ in 0..32 {
        top = blobs.index(&[top]);
    }
    assert_fails(pull(&blobs, &top).await, ErrorKind::Invalid, &["first 32"]);
}

#[tokio::test]
async fn what_is_no_usable_image_is_named() {
    let mut blobs = Blobs::default();
    let chart = blobs.add("application/vnd.cncf.helm.config.v1+json", "{}");
    let encrypted = blobs.add(&format!("{OCI_LAYER}+gzip+encrypted"), "a");
    for (top, word) in [
        (blobs.add("", r#"{"schemaVersion": 1}"#), "schema 1"),
        (blobs.add("", "<html>"), "cannot be used"),
        (blobs.add("", json!({"config": chart}).to_string()), "helm"),
        (blobs.manifest(config("amd64", &[b"a"]), vec![encrypted]), "encrypted"),
        (blobs.manifest(config("amd64", &[b"a"]), vec![]), "config lists 1"),
    ] {
        assert_fails(pull(&blobs, &top).await, ErrorKind::Invalid, &[word]);
    }
}

#[tokio::test]
async fn overlaybd_layers_are_told_by_their_annotations() {
    let layer = |extra: &[(&str, &str)]| {
        let pairs = [("blob-digest", "sha256:0"), ("blob-size", "1")].into_iter().chain(extra.iter().copied());
        let annotations = pairs.map(|(key, value)| (format!("{OVERLAYBD}{key}"), value)).collect();
        with(Blobs::default().add(OCI_LAYER, "a"), "annotations", annotations)
    };
    let below = async |top: Value| {
        let mut blobs = Blobs::default();
        let manifest = blobs.manifest(config("amd64", &[b"a", b"a"]), vec![layer(&[]), top]);
        Ok(Vec::from_iter(pull(&blobs, &manifest).await?.layers.iter().map(|layer| layer.overlaybd)))
    };
    assert_eq!(below(layer(&[("blob-fs-type", "ext4")])).await.unwrap(), [true, true]);
    assert_eq!(below(layer(&[("acceleration-layer", "yes")])).await.unwrap(), [true]);
    assert_fails(below(Blobs::default().add(OCI_LAYER, "a")).await, ErrorKind::Invalid, &["mixes"]);
    assert_fails(below(layer(&[("blob-fs-type", "erofs")])).await, ErrorKind::Invalid, &["erofs", "ext4"]);
    for turbo in [("version", "0.1.0-turbo.ociv1"), ("fastoci/target-digest", "sha256:0")] {
        assert_fails(below(layer(&[turbo])).await, ErrorKind::Invalid, &["turboOCI"]);
    }
}
