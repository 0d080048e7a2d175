//! Tests against Debian's `docker-registry`, with skopeo as the other client.

use std::process::{Child, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::{Client, Config, Repository};

/// The bcrypt hash of "secret".
const HTPASSWD: &str = "ann:$2y$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW";

struct Registry {
    address: String,
    process: Child,
    dir: TempDir,
}

impl Registry {
    fn start(guarded: bool) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let file = |name| dir.path().join(name);
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": file("data")}},
            "http": {"addr": "127.0.0.1:0"},
        });
        if guarded {
            fs::write(file("htpasswd"), HTPASSWD).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": file("htpasswd")}});
        }
        let (config_path, log) = (file("config.yml"), file("log"));
        fs::write(&config_path, config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(config_path).stdout(Stdio::null()).stderr(fs::File::create(&log).unwrap());
        let process = command.spawn().expect("this test needs docker-registry");

        let mut registry = Self { address: String::new(), process, dir };
        for _ in 0..3000 {
            let text = fs::read_to_string(&log).unwrap();
            if let Some((address, _)) = text.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"')) {
                registry.address = address.to_owned();
                return registry;
            }
            assert!(registry.process.try_wait().unwrap().is_none(), "{text}");
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("docker-registry did not start");
    }

    fn repository(&self, name: &str, credentials: Option<Credentials>) -> Repository {
        Client::new(Vec::new())
            .unwrap()
            .repository(&format!("{}/{name}", self.address).parse().unwrap(), credentials.map(crate::Login::Password))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[tokio::test]
async fn what_skopeo_pushes_is_pulled_in_both_formats() {
    let (registry, mut blobs) = (Registry::start(false), Blobs::default());
    let layers = [noise(300_000), noise(10)].map(|content| tar(&[("file", &content)]).into_inner().unwrap());
    let arm = on(blobs.image("arm64", &[&layers[1]]), "linux", "arm64");
    let amd = on(blobs.image("amd64", &[&layers[0], &layers[1]]), "linux", "amd64");
    let (index, layout) = (blobs.index(&[arm, amd]), registry.dir.path().join("layout"));
    blobs.write_layout(&layout, &[index]);

    for format in ["oci", "v2s2"] {
        let (from, to) = (format!("oci:{}", layout.display()), format!("docker://{}/app:{format}", registry.address));
        skopeo(&["copy", "--all", "--format", format, "--dest-tls-verify=false", "--dest-no-creds", &from, &to]);
        let image = registry.repository(&format!("app:{format}"), None).image().await.unwrap();
        assert!(tars(&image).await.unwrap() == layers);
        let pinned = registry.repository(&format!("app@{}", image.digest), None).image().await.unwrap();
        assert_eq!((pinned.digest, pinned.config), (image.digest, image.config));
    }
    for name in ["app:missing", "missing:latest"] {
        assert_fails(registry.repository(name, None).image().await, ErrorKind::NotFound, &[name, "was not found"]);
    }
}

#[tokio::test]
async fn an_overlaybd_image_is_pushed_and_read_back_behind_a_password() {
    let registry = Registry::start(true);
    let repository = registry.repository("team/disk:v1", login("ann", "secret"));
    let (content, file) = (noise(1_300_000), registry.dir.path().join("layer"));
    fs::write(&file, &content).unwrap();
    let (digest, size) = (Digest::of(&content), content.len() as u64);
    let layers = [(digest.clone(), size)];
    let config = Config {
        env: [("A".into(), "b=c".into())].into(),
        user: Some("1000:1000".into()),
        workdir: None,
        labels: [("a".into(), "b".into())].into(),
        ..Config::default()
    };

    assert_fails(repository.put_blob(&Digest::of(b"other"), &file).await, ErrorKind::Invalid, &["digest"]);
    assert_fails(repository.put_overlaybd_image(&config, &layers).await, ErrorKind::Invalid, &["blob unknown"]);
    assert!(!repository.has_blob(&digest).await.unwrap());
    repository.put_blob(&digest, &file).await.unwrap();
    assert!(repository.has_blob(&digest).await.unwrap());
    let pushed = repository.put_overlaybd_image(&config, &layers).await.unwrap();

    let image = repository.image().await.unwrap();
    assert_eq!((&image.digest, &image.config, image.layers[0].overlaybd), (&pushed, &config, true));
    assert!(tars(&image).await.unwrap() == [&content[..]]);
    assert_eq!(repository.read_range(&digest, 4096..8192).await.unwrap(), content[4096..8192]);
    for range in [size - 1..size + 1, size..size + 1] {
        assert_fails(repository.read_range(&digest, range).await, ErrorKind::Damaged, &["truncated"]);
    }
    let name = format!("docker://{}/team/disk:v1", registry.address);
    let seen = skopeo(&["inspect", "--tls-verify=false", "--creds", "ann:secret", &name]);
    let seen: Value = serde_json::from_slice(&seen).unwrap();
    assert_eq!((&seen["Digest"], &seen["Env"]), (&json!(pushed), &json!(["A=b=c"])));

    for credentials in [None, login("ann", "other")] {
        let stranger = registry.repository("team/disk:v1", credentials);
        assert_fails(stranger.image().await, ErrorKind::Denied, &["credentials"]);
        assert_fails(stranger.put_blob(&digest, &file).await, ErrorKind::Denied, &["credentials"]);
    }
}
