//! The listener's certificate: the operator's, or one from an authority that the node makes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use aenv_egress::{Authority, with_defaults};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const AUTHORITY_FILE: &str = "local-ca-v1.pem";
const PROTOCOLS: [&str; 2] = ["h2", "http/1.1"];

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use {0}: {1}")]
    File(PathBuf, io::Error),
    #[error("--tls-cert and --tls-key must be a certificate chain and its key, in PEM: {0}")]
    Pair(String),
    #[error("cannot make a certificate for --domain: {0}")]
    Domain(io::Error),
}

pub struct Tls {
    pub config: Arc<ServerConfig>,
    /// The certificate that clients must trust, if the node made it.
    pub authority: Option<String>,
}

impl Tls {
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self, TlsError> {
        let read = |path: &Path| match fs::read_to_string(path) {
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').as_bytes().to_vec()),
            Err(error) => Err(TlsError::File(path.to_owned(), error)),
        };
        let unfit = |error: &dyn std::error::Error| TlsError::Pair(error.to_string());
        let chain: Result<_, _> = CertificateDer::pem_slice_iter(&read(certificate)?).collect();
        let key = PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|error| unfit(&error))?;
        let builder = with_defaults(ServerConfig::builder_with_provider).with_no_client_auth();
        let mut config =
            builder.with_single_cert(chain.map_err(|error| unfit(&error))?, key).map_err(|error| unfit(&error))?;
        config.alpn_protocols = PROTOCOLS.map(Vec::from).into();
        Ok(Self { config: config.into(), authority: None })
    }

    /// Generates a certificate for `host`, the names just below it, loopback and `address`.
    pub fn generated(state_dir: &Path, host: &str, address: std::net::IpAddr) -> Result<Self, TlsError> {
        let path = state_dir.join(AUTHORITY_FILE);
        let authority = Authority::open(&path, "aenv local CA").map_err(|error| TlsError::File(path, error))?;
        let names = [&format!("*.{host}"), host, "localhost", "127.0.0.1", "::1", &address.to_string()];
        let config = authority.server(names.map(str::to_owned).into(), &PROTOCOLS).map_err(TlsError::Domain)?;
        Ok(Self { config, authority: Some(authority.certificate().to_owned()) })
    }
}
