use super::*;
use crate::credentials::look_up;
use crate::docker_credentials;

#[test]
fn logins_are_found_under_every_form_of_key() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("config.json");
    assert_eq!(docker_credentials(&path, "docker.io").unwrap(), None);

    let auths = json!({
        "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
        "http://a.test:5000/v2/": {"username": "ann", "password": "secret", "auth": ""},
        "b.test/team": {"auth": "aHViOmE6Yg"},
        "c.test": {},
        "d.test": {"identitytoken": "refresh"},
        "e.test": {"auth": "!"},
    });
    fs::write(&path, format!("\u{feff}{}\r\n", json!({"auths": auths}))).unwrap();
    for (registry, expected) in [
        ("docker.io", login("hub", "a:b")),
        ("a.test:5000", login("ann", "secret")),
        ("a.test", None),
        ("b.test", login("hub", "a:b")),
        ("c.test", None),
        ("d.test", login("<token>", "refresh")),
    ] {
        assert_eq!(docker_credentials(&path, registry).unwrap(), expected, "{registry}");
    }
    assert_fails(docker_credentials(&path, "e.test"), ErrorKind::Denied, &["credentials", "base64"]);
}

#[test]
fn secrets_stay_out_of_messages() {
    assert!(!format!("{:?}", login("ann", "secret")).contains("secret"));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, r#"{"auths": {"a.test": "secret"}}"#).unwrap();
    let error = docker_credentials(file.path(), "a.test").unwrap_err().to_string();
    assert!(error.contains("line 1") && !error.contains("secret"), "{error}");
}

#[test]
fn helpers_are_asked_before_the_file() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"#!/bin/sh
        server=$(cat)
        case $1:$server in
            get:none.test) echo "credentials not found in native keychain"; exit 1 ;;
            get:locked.test) echo "the keychain is locked" >&2; exit 1 ;;
            get:*) echo "{\"Username\": \"${0##*-}\", \"Secret\": \"$server\"}" ;;
        esac"#;
    fs::write(dir.path().join("script"), script).unwrap();
    for name in ["helper-store", "helper-own"] {
        // A file written by this process could still be open in another test's fork, and so not be executable.
        assert!(Command::new("install").args(["script", name]).current_dir(&dir).status().unwrap().success());
    }
    let inline = json!({"username": "ann", "password": "secret"});
    let config = json!({
        "credsStore": "store",
        "credHelpers": {"own.test": "own", "gone.test": "gone"},
        "auths": {"none.test": inline, "own.test": inline},
    });
    let path = dir.path().join("config.json");
    fs::write(&path, config.to_string()).unwrap();

    let ask = |registry| look_up(&path, registry, &format!("{}/helper-", dir.path().display()));
    assert_eq!(ask("docker.io").unwrap(), login("store", "https://index.docker.io/v1/"));
    assert_eq!(ask("own.test").unwrap(), login("own", "own.test"));
    assert_eq!(ask("none.test").unwrap(), login("ann", "secret"));
    assert_fails(ask("locked.test"), ErrorKind::Denied, &["helper-store", "keychain is locked"]);
    assert_fails(ask("gone.test"), ErrorKind::Denied, &["helper-gone"]);
}
