use super::*;
use crate::Fetched;
use crate::fetched::expansion_limit;

/// Opens an image from a temporary file, which is deleted before the image is used.
fn open(archive: &[u8], name: Option<&str>) -> Result<Image> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, archive).unwrap();
    Image::open(file.path(), name)
}

fn measure(bytes: &[u8]) -> Result<u64> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Ok(Fetched::of_file(file, "the upload".into())?.measure()?.bytes())
}

/// The old `docker save` of two images. The first has the same layer twice, the second time as a link to `target`.
fn old_save(architecture: &str, layer: &[u8], target: &str) -> Vec<u8> {
    let (first, second) = (config(architecture, &[b"one", b"one"]).to_string(), config("amd64", &[]).to_string());
    let [first_name, second_name] = [&first, &second].map(|text| format!("{}.json", Digest::of(text.as_bytes()).hex()));
    let manifest = json!([
        {"Config": first_name, "RepoTags": ["app:1", "app:latest"], "Layers": ["a/layer.tar", "b/layer.tar"]},
        {"Config": second_name, "RepoTags": null, "Layers": []},
    ]);
    let mut builder = tar(&[
        ("a/layer.tar", layer),
        (&first_name, first.as_bytes()),
        (&second_name, second.as_bytes()),
        ("manifest.json", manifest.to_string().as_bytes()),
    ]);
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Symlink);
    header.set_size(0);
    builder.append_link(&mut header, "b/layer.tar", target).unwrap();
    builder.into_inner().unwrap()
}

#[tokio::test]
async fn an_old_docker_save_is_read_through_its_links() {
    for layer in [b"one".to_vec(), gzip(b"one")] {
        let archive = old_save("amd64", &layer, "../a/layer.tar");
        for name in ["app", "docker.io/library/app:1"] {
            assert_eq!(tars(&open(&archive, Some(name)).unwrap()).await.unwrap(), [b"one", b"one"]);
        }
        assert_fails(open(&archive, None), ErrorKind::Invalid, &["several", "app:1", "sha256:"]);
        assert_fails(open(&archive, Some("app:2")), ErrorKind::NotFound, &["app:2 was not found", "app:1"]);
    }
    for layer in [b"two".to_vec(), gzip(b"two")] {
        let image = open(&old_save("amd64", &layer, "../a/layer.tar"), Some("app")).unwrap();
        assert_fails(tars(&image).await, ErrorKind::Damaged, &["digest"]);
    }
    let arm = old_save("arm64", b"one", "../a/layer.tar");
    assert_fails(open(&arm, Some("app")), ErrorKind::Invalid, &["architecture", "arm64"]);
}

#[test]
fn nothing_in_an_image_names_a_file_outside_it() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    fs::write(&outside, "one").unwrap();
    let outside = outside.path().to_str().unwrap();
    for target in [outside, &format!("../../../..{outside}"), "layer.tar"] {
        assert_fails(open(&old_save("amd64", b"one", target), Some("app")), ErrorKind::Damaged, &["no file b/layer"]);
    }
    let dir = tempfile::tempdir().unwrap();
    Blobs::default().write_layout(dir.path(), &[json!({"digest": "sha256:../../index.json", "size": 1})]);
    assert_fails(Image::open(dir.path(), None), ErrorKind::Invalid, &["not a digest"]);
}

#[test]
fn unusable_archives_name_their_cause() {
    let archive = old_save("amd64", &noise(5000), "../a/layer.tar");
    for length in [100, 3000] {
        assert_fails(open(&archive[..length], None), ErrorKind::Damaged, &["truncated"]);
    }
    assert_fails(open(&gzip(&archive), None), ErrorKind::Invalid, &["decompress"]);
    assert_fails(open(&noise(2000), None), ErrorKind::Damaged, &["the archive is damaged"]);
    assert_fails(open(&tar(&[("a", b"b")]).into_inner().unwrap(), None), ErrorKind::Invalid, &["manifest.json"]);
    let large = tar(&[("index.json", &vec![b' '; 5 << 20])]).into_inner().unwrap();
    assert_fails(open(&large, None), ErrorKind::Invalid, &["4 MiB"]);

    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(1 << 30);
    header.set_cksum();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(header.as_bytes()).unwrap();
    file.as_file().set_len(2 << 30).unwrap();
    assert_fails(Image::open(file.path(), None), ErrorKind::Damaged, &["32 MiB"]);
}

#[tokio::test]
async fn a_new_docker_save_may_lack_other_platforms_and_repeat_an_image() {
    let (mut blobs, dir) = (Blobs::default(), tempfile::tempdir().unwrap());
    let (absent, present) = (Blobs::default().image("arm64", &[b"arm"]), blobs.image("amd64", &[b"one"]));
    let index = blobs.index(&[on(absent, "linux", "arm64"), on(present, "linux", "amd64")]);
    let entries = ["1", "2"].map(|tag| {
        let mut entry = named(index.clone(), tag);
        entry["annotations"]["io.containerd.image.name"] = json!(format!("docker.io/library/app:{tag}"));
        entry
    });
    blobs.write_layout(dir.path(), &entries);
    let mut builder = tar(&[("manifest.json", b"[]")]);
    builder.append_dir_all(".", &dir).unwrap();
    let archive = builder.into_inner().unwrap();
    for name in [None, Some("app:2"), Some("1")] {
        assert_eq!(tars(&open(&archive, name).unwrap()).await.unwrap(), [b"one"]);
    }
}

#[tokio::test]
async fn the_archives_that_skopeo_writes_are_read() {
    let (mut blobs, dir) = (Blobs::default(), tempfile::tempdir().unwrap());
    let layer = tar(&[("file", b"content")]).into_inner().unwrap();
    let entry = blobs.image("amd64", &[&layer, &layer]);
    blobs.write_layout(dir.path(), &[entry]);
    for format in ["docker-archive", "oci-archive"] {
        let path = dir.path().join(format);
        skopeo(&["copy", &format!("oci:{}", dir.path().display()), &format!("{format}:{}:app:1", path.display())]);
        assert_eq!(tars(&Image::open(&path, Some("app:1")).unwrap()).await.unwrap(), [&layer[..], &layer]);
    }
}

#[tokio::test]
async fn a_layout_opens_without_its_layers_being_read() {
    let (mut blobs, dir) = (Blobs::default(), tempfile::tempdir().unwrap());
    let content = noise(3000);
    let members = [gzip(&content[..1000]), gzip(&content[1000..])].concat();
    let skippable = [&[0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0], &zstd::encode_all(&content[..], 1).unwrap()[..]].concat();
    let layers = [content.clone(), members, skippable].map(|blob| blobs.add(OCI_LAYER, blob));
    let entries = [
        named(blobs.manifest(config("amd64", &[&content[..]; 3]), layers.to_vec()), "good"),
        named(blobs.manifest(config("amd64", &[b"other"]), layers[..1].to_vec()), "false"),
    ];
    blobs.write_layout(dir.path(), &entries);
    let open = |name| Image::open(dir.path(), name);
    assert_fails(open(None), ErrorKind::Invalid, &["false, good"]);
    assert_eq!(tars(&open(Some("good")).unwrap()).await.unwrap(), [&content[..]; 3]);
    assert_fails(tars(&open(Some("false")).unwrap()).await, ErrorKind::Damaged, &["uncompressed", "digest"]);

    for (size, word) in [(3000, "digest"), (2999, "truncated")] {
        fs::write(dir.path().join("blobs/sha256").join(Digest::of(&content).hex()), vec![0; size]).unwrap();
        assert_fails(tars(&open(Some("good")).unwrap()).await, ErrorKind::Damaged, &[word]);
    }
}

#[test]
fn a_bomb_is_refused_as_soon_as_it_shows() {
    let frame = zstd::encode_all(&vec![0; 4 << 20][..], 1).unwrap();
    assert_eq!(measure(&frame.repeat(256)).unwrap(), 1 << 30);
    // The data ends in garbage, so a reader that did not stop early would fail with a different error.
    let bomb = [frame.repeat(257), b"not a frame".to_vec()].concat();
    assert_fails(measure(&bomb), ErrorKind::Invalid, &["the upload", "decompression bomb"]);
    assert_eq!([1 << 30, 3 << 30, u64::MAX].map(expansion_limit), [100 << 30, 256 << 30, 256 << 30]);
}

#[test]
fn a_cut_stream_is_refused() {
    assert_eq!(measure(b"").unwrap(), 0);
    for whole in [gzip(&noise(5000)), zstd::encode_all(&noise(5000)[..], 1).unwrap()] {
        assert_fails(measure(&whole[..whole.len() - 1]), ErrorKind::Damaged, &["truncated"]);
    }
}
