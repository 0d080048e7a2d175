//! `aenv env` prints the variables that point E2B's clients at the node.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use aenv_cli::api::Api;
use aenv_cli::credentials::{self, Credentials};
use aenv_cli::error::{Error, Result};
use reqwest::Url;

/// In a certificate bundle, the node's CA follows this line.
const MARK: &str = "\n# The CA of an aenv node\n";

pub fn plain(Credentials { url, key, .. }: &Credentials) -> Result<()> {
    export(&[("E2B_API_URL", url), ("E2B_SANDBOX_URL", url), ("E2B_VOLUME_API_URL", url), ("E2B_API_KEY", key)])
}

pub async fn tls(api: &Api) -> Result<()> {
    let (domain, authority) = (api.node().await?.domain, api.authority().await?);
    let Credentials { url, key, .. } = api.credentials();
    let address = Url::parse(url).expect("credentials hold a checked URL");
    let (host, port) = (address.host_str().unwrap_or_default(), address.port_or_known_default().unwrap_or_default());
    // Only a generated certificate is known to cover an address that is not under the domain.
    let url = &match address.scheme() {
        "https" => url.clone(),
        _ if authority.is_some() && matches!(host, "localhost" | "127.0.0.1") => format!("https://{host}:{port}"),
        _ => format!("https://api.{domain}"),
    };
    let bundle = authority.map(|authority| save_bundle(&format!("roots-{host}-{port}.pem"), &authority)).transpose()?;
    writeln!(io::stdout(), "unset E2B_SANDBOX_URL")?;
    export(&[("E2B_DOMAIN", &domain), ("E2B_API_URL", url), ("E2B_VOLUME_API_URL", url), ("E2B_API_KEY", key)])?;
    let Some(bundle) = bundle else { return Ok(()) };
    let bundle = bundle.to_str().ok_or(Error::Usage("the path of aenv's config folder is not UTF-8"))?;
    export(&[("SSL_CERT_FILE", bundle), ("NODE_EXTRA_CA_CERTS", bundle)])
}

/// Saves the node's CA together with the system's roots, because `SSL_CERT_FILE` replaces those. If that variable is
/// already set, the roots come from the file that it names.
fn save_bundle(name: &str, authority: &str) -> Result<PathBuf> {
    let read = |path: PathBuf| fs::read(&path).map_err(|source| Error::Local { action: "read", path, source });
    let roots = openssl_probe::probe().cert_file.map(read).transpose()?.unwrap_or_default();
    let roots = String::from_utf8_lossy(&roots);
    // The roots may come from an earlier bundle, whose CA must be dropped.
    let roots = roots.split(MARK).next().unwrap_or_default();
    credentials::save_config_file(name, [roots, MARK, authority].concat().as_bytes())
}

fn export(variables: &[(&str, &str)]) -> Result<()> {
    for (name, value) in variables {
        writeln!(io::stdout(), "export {name}={}", shlex::try_quote(value).map_err(io::Error::other)?)?;
    }
    Ok(())
}
