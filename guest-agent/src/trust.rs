//! Makes the image's programs trust the certificate authority with which the node signs the connections that it
//! intercepts.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::error::{Context, OsError};
use crate::paths;
use crate::sandbox::Variables;

/// Where Debian's and Alpine's `update-ca-certificates` look, so the authority outlasts an install that runs it.
const OWN_FILE: &str = "usr/local/share/ca-certificates/aenv.crt";
/// The equivalent folders of Red Hat's and SUSE's tools.
const ANCHORS: [&str; 2] = ["etc/pki/ca-trust/source/anchors", "etc/pki/trust/anchors"];
/// The known bundles. The first is created for an image that has none.
const BUNDLES: [&str; 5] = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
];

/// Returns the variables for programs that carry authorities of their own.
pub fn install(root: &Path, certificate: &str) -> Result<Variables, OsError> {
    let certificate = format!("{}\n", certificate.trim());
    if !certificate.starts_with("-----BEGIN CERTIFICATE-----") {
        return Err(io::Error::new(ErrorKind::InvalidData, "it is not in PEM")).context("trust the certificate");
    }
    let earlier = read(root, OWN_FILE)?.unwrap_or_default();
    let mut main = None;
    for bundle in BUNDLES {
        let Some(old) = read(root, bundle)? else { continue };
        main.get_or_insert(bundle);
        let mut new = without(&without(&old, &earlier), certificate.as_bytes());
        if new.last().is_some_and(|last| *last != b'\n') {
            new.push(b'\n');
        }
        new.extend(certificate.as_bytes());
        if new != old {
            write(root, bundle, &new)?;
        }
    }
    if main.is_none() {
        write(root, BUNDLES[0], certificate.as_bytes())?;
    }
    if earlier != certificate.as_bytes() {
        for folder in ANCHORS.into_iter().filter(|folder| root.join(folder).is_dir()) {
            write(root, &format!("{folder}/aenv.crt"), certificate.as_bytes())?;
        }
        write(root, OWN_FILE, certificate.as_bytes())?;
    }
    let main = main.unwrap_or(BUNDLES[0]);
    let variables = [("SSL_CERT_FILE", main), ("REQUESTS_CA_BUNDLE", main), ("NODE_EXTRA_CA_CERTS", OWN_FILE)];
    Ok(variables.into_iter().map(|(name, file)| (name.to_owned(), format!("/{file}"))).collect())
}

/// A bundle's comments need not be UTF-8.
fn without(bundle: &[u8], certificate: &[u8]) -> Vec<u8> {
    let Some(certificate) = str::from_utf8(certificate).ok().filter(|text| !text.trim().is_empty()) else {
        return bundle.to_vec();
    };
    let mut rest = Vec::with_capacity(bundle.len());
    for chunk in bundle.utf8_chunks() {
        chunk.valid().split(certificate).for_each(|part| rest.extend(part.as_bytes()));
        rest.extend(chunk.invalid());
    }
    rest
}

fn read(root: &Path, file: &str) -> Result<Option<Vec<u8>>, OsError> {
    match paths::resolve(root, Path::new(file)).and_then(fs::read) {
        Err(error) if paths::is_absent(&error) => Ok(None),
        read => read.map(Some).context(format_args!("read /{file}")),
    }
}

/// Replaces a file atomically, since programs run meanwhile. Links are followed.
fn write(root: &Path, file: &str, bytes: &[u8]) -> Result<(), OsError> {
    let written = paths::resolve(root, Path::new(file)).and_then(|path| {
        let draft = paths::make_folder(path.parent().unwrap_or(root), None)?.join(".aenv-draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path))
    });
    written.context(format_args!("write /{file}"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn pem(body: &str) -> String {
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    }

    #[test]
    fn a_linked_bundle_keeps_its_own_and_gains_only_the_latest() {
        let root = tempfile::tempdir().unwrap();
        let (root, own) = (root.path(), [b"# \xe9\n", pem("own").trim().as_bytes()].concat());
        write(root, BUNDLES[2], &own).unwrap();
        for folder in ["etc/pki/tls/certs", ANCHORS[0]] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        symlink(format!("/{}", BUNDLES[2]), root.join(BUNDLES[1])).unwrap();

        for body in ["first", "second", "second"] {
            assert_eq!(install(root, &pem(body)).unwrap()["SSL_CERT_FILE"], "/etc/pki/tls/certs/ca-bundle.crt");
            assert_eq!(fs::read(root.join(BUNDLES[2])).unwrap(), [&own, &b"\n"[..], pem(body).as_bytes()].concat());
            assert_eq!(fs::read_to_string(root.join(ANCHORS[0]).join("aenv.crt")).unwrap(), pem(body));
        }
        assert!(root.join(BUNDLES[1]).is_symlink());
    }

    #[test]
    fn an_image_without_a_bundle_gets_one() {
        let root = tempfile::tempdir().unwrap();
        assert!(install(root.path(), "text").is_err());
        for file in install(root.path(), &pem("only")).unwrap().values() {
            assert_eq!(fs::read_to_string(root.path().join(&file[1..])).unwrap(), pem("only"));
        }
    }
}
