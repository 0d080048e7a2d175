//! A certificate authority of the node's own.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ConfigBuilder, ConfigSide, ServerConfig, WantsVerifier, WantsVersions};

const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

/// Starts a TLS configuration with our crypto provider. Pass `builder_with_provider` of either side's configuration.
pub fn with_defaults<Side: ConfigSide>(
    begin: impl FnOnce(Arc<CryptoProvider>) -> ConfigBuilder<Side, WantsVersions>,
) -> ConfigBuilder<Side, WantsVerifier> {
    begin(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions().expect("it has all versions")
}

fn named(mut parameters: CertificateParams, name: &str) -> CertificateParams {
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    /// Opens the file that holds the authority's key and certificate, and creates it if it is missing. `name` must
    /// never change.
    pub fn open(path: &Path, name: &str) -> io::Result<Self> {
        let mut parameters = named(CertificateParams::default(), name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        if !path.try_exists()? {
            let key = KeyPair::generate().map_err(io::Error::other)?;
            let certificate = parameters.self_signed(&key).map_err(io::Error::other)?;
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            write!(file, "{}{}", key.serialize_pem(), certificate.pem())?;
            file.as_file().sync_all()?;
            file.persist_noclobber(path)?;
        }
        let text = fs::read_to_string(path)?;
        let damaged = || io::Error::other("it must hold a key and then a certificate; delete it to get new ones");
        let (key, certificate) = text.split_at(text.find(CERTIFICATE_START).ok_or_else(damaged)?);
        let key = KeyPair::from_pem(key).map_err(|_| damaged())?;
        Ok(Self { issuer: Issuer::new(parameters, key), certificate: certificate.to_owned() })
    }

    /// Returns the authority's certificate in PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Returns a server configuration that has a new certificate for these names and addresses, and offers these
    /// protocols.
    pub fn server(&self, names: Vec<String>, protocols: &[&str]) -> io::Result<Arc<ServerConfig>> {
        let mut parameters = named(CertificateParams::new(names).map_err(io::Error::other)?, "aenv");
        // Python verifies strictly, and then requires both extensions.
        parameters.use_authority_key_identifier_extension = true;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = parameters.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        let mut config = with_defaults(ServerConfig::builder_with_provider)
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .map_err(io::Error::other)?;
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        Ok(config.into())
    }
}
