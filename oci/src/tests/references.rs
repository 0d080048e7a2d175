use super::*;
use crate::{Client, Reference};

#[test]
fn short_names_are_completed_as_docker_does() {
    let digest = Digest::of(b"");
    for (short, full) in [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("ubuntu:22.04", "docker.io/library/ubuntu:22.04"),
        ("index.docker.io/ubuntu", "docker.io/library/ubuntu:latest"),
        ("team/a__b--c.d:V_1", "docker.io/team/a__b--c.d:V_1"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("localhost/a", "localhost/a:latest"),
        ("Registry.test:5000/a/b/c", "registry.test:5000/a/b/c:latest"),
        ("[::1]:5000/a:b", "[::1]:5000/a:b"),
        (&format!("a@{digest}"), &format!("docker.io/library/a@{digest}")),
        (&format!("a:b@{digest}"), &format!("docker.io/library/a:b@{digest}")),
    ] {
        let reference: Reference = short.parse().unwrap();
        assert_eq!(json!(reference), full);
        assert_eq!(serde_json::from_value::<Reference>(json!(full)).unwrap(), reference);
    }
}

#[test]
fn malformed_names_are_refused() {
    let digest = Digest::of(b"");
    let names =
        ["", "Ubuntu", "a:", "a:-b", "a b", "a//b", "a/", "a..b", "a.test/../b", "a.test/b?c", "é", "a@sha256:1"];
    let hosts = ["https://a.test/b", "a.test:99999/b", "a.test:/b", "u@a.test/b", "999.1.1.1/b", "[zz]/b"];
    for text in names.into_iter().chain(hosts).chain([digest.hex(), &digest.to_string(), &"a".repeat(256)]) {
        assert_fails(text.parse::<Reference>(), ErrorKind::Invalid, &["not an image reference"]);
    }
}

#[test]
fn only_loopback_and_listed_registries_get_plain_http() {
    let client = Client::new(vec!["plain.test:5000".into()]).unwrap();
    for (name, url) in [
        ("ubuntu", "https://registry-1.docker.io/v2/library/ubuntu/"),
        ("localhost/a", "http://localhost/v2/a/"),
        ("127.1.2.3:5000/a", "http://127.1.2.3:5000/v2/a/"),
        ("[::1]:5000/a", "http://[::1]:5000/v2/a/"),
        ("plain.test:5000/a", "http://plain.test:5000/v2/a/"),
        ("plain.test/a", "https://plain.test/v2/a/"),
        ("127.0.0.1.test/a", "https://127.0.0.1.test/v2/a/"),
    ] {
        assert_eq!(client.repository(&name.parse().unwrap(), None).base.as_str(), url);
    }
    assert_fails(Client::new(vec!["http://plain.test".into()]), ErrorKind::Invalid, &["no scheme"]);
}
