//! Mutual TLS from one shared secret. Every member derives the same authority from it, and signs itself a certificate.

use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Error, Result};

/// The name in every member's certificate.
pub(crate) const NAME: &str = "member.aenv";
const SHORTEST: usize = 32;
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const KEY_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Clone)]
pub struct Secret {
    pub acceptor: TlsAcceptor,
    pub(crate) connector: TlsConnector,
}

impl Secret {
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(&std::fs::read_to_string(path).map_err(|error| Error::SecretFile(path.to_owned(), error))?)
    }

    pub fn new(text: &str) -> Result<Self> {
        let text = Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| text.len() >= SHORTEST);
        let seed = blake3::derive_key("aenv cluster authority 1", text.ok_or(Error::ShortSecret)?.as_bytes());
        Ok(Self::of_seed(seed).expect("any 32 bytes are a key, and all else is constant"))
    }

    fn of_seed(seed: [u8; 32]) -> std::result::Result<Self, Box<dyn std::error::Error>> {
        let authority_key = KeyPair::try_from([&KEY_PREFIX[..], &seed].concat())?;
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.distinguished_name.push(rcgen::DnType::CommonName, "aenv cluster");
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&authority_key)?.into())?;
        let (roots, key, provider) = (Arc::new(roots), KeyPair::generate()?, Arc::new(aws_lc_rs::default_provider()));
        let own = CertificateParams::new([NAME.to_owned()])?.signed_by(&key, &Issuer::new(authority, authority_key))?;
        let (chain, key) = (vec![own.into()], PrivateKeyDer::from(PrivatePkcs8KeyDer::from(key.serialize_der())));

        let members = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(members)
            .with_single_cert(chain.clone(), key.clone_key())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn meet(client: &str, server: &str) -> bool {
        let ((near, far), [client, server]) = (tokio::io::duplex(1 << 16), [client, server].map(Secret::new));
        let connecting = client.unwrap().connector.connect(NAME.try_into().unwrap(), near);
        let (connected, accepted) = tokio::join!(connecting, server.unwrap().acceptor.accept(far));
        assert_eq!(connected.is_ok(), accepted.is_ok());
        accepted.is_ok()
    }

    #[tokio::test]
    async fn only_those_with_the_same_secret_meet_however_their_files_were_saved() {
        let (ours, theirs) = ("a".repeat(32), "b".repeat(32));
        assert!(meet(&ours, &format!("\u{feff}{ours}\r\n")).await);
        assert!(!meet(&ours, &theirs).await);
        assert!(matches!(Secret::new("short\n"), Err(Error::ShortSecret)));
    }
}
