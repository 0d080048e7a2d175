//! Downloads the URL of an ADD. It reaches what a step's own `curl` would reach, and nothing else.

use std::error::Error as _;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aenv_egress::{LookupError, Outside};
use aenv_oci::{Digest, Fetched};
use aenv_service::tasks::run_blocking;
use reqwest::header::{LAST_MODIFIED, LOCATION};
use reqwest::{Response, Url, redirect};
use sha2::{Digest as _, Sha256};
use tokio::io::AsyncWriteExt;

use crate::model::{Error, Result, TemplateError};

const MAX_REDIRECTS: usize = 10;
const MAX_BYTES: u64 = 64 << 30;
const STALL_LIMIT: Duration = Duration::from_secs(60);

pub struct Download {
    pub content: Fetched,
    /// The server's `Last-Modified`, as the time since 1970.
    pub modified: Duration,
}

pub fn failure(url: &Url, cause: impl ToString) -> Error {
    TemplateError::Download { host: url.host_str().unwrap_or_default().to_owned(), cause: cause.to_string() }.into()
}

/// Describes the error without its URL, which may be signed.
fn broken(url: &Url, error: reqwest::Error) -> Error {
    let innermost = std::iter::successors(error.source(), |&cause| cause.source()).last().map(ToString::to_string);
    failure(url, innermost.unwrap_or_else(|| error.without_url().to_string()))
}

pub async fn download(
    outside: &Arc<Outside>,
    url: &Url,
    checksum: Option<&Digest>,
    scratch: &Path,
) -> Result<Download> {
    let mut response = follow(outside, url.clone()).await?;
    let modified = response.headers().get(LAST_MODIFIED).and_then(|time| time.to_str().ok());
    let modified = modified.and_then(|time| httpdate::parse_http_date(time).ok());
    let modified = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()).unwrap_or_default();

    let saving = || Error::io("save a download");
    let file = tokio::fs::File::from_std(tempfile::tempfile_in(scratch).map_err(saving())?);
    let (mut file, mut hash, mut bytes) = (tokio::io::BufWriter::with_capacity(1 << 20, file), Sha256::new(), 0);
    while let Some(chunk) = response.chunk().await.map_err(|error| broken(url, error))? {
        bytes += chunk.len() as u64;
        if bytes > MAX_BYTES {
            return Err(failure(url, "the file is larger than the limit of 64 GiB"));
        }
        hash.update(&chunk);
        file.write_all(&chunk).await.map_err(saving())?;
    }
    file.flush().await.map_err(saving())?;
    let digest = hex::encode(hash.finalize());
    if let Some(expected) = checksum.filter(|expected| expected.hex() != digest) {
        return Err(failure(url, format!("the file's checksum is sha256:{digest}, not {expected}")));
    }
    let content = Fetched::of_file(file.into_inner().into_std().await, "the download".to_owned())?;
    Ok(Download { content, modified })
}

/// Follows redirects one at a time, because each host must be checked before it is connected to.
async fn follow(outside: &Arc<Outside>, mut url: Url) -> Result<Response> {
    for _ in 0..=MAX_REDIRECTS {
        let response = get(outside, &url).await?;
        let next = response.headers().get(LOCATION).and_then(|next| url.join(next.to_str().ok()?).ok());
        match next {
            _ if response.status().is_success() => return Ok(response),
            Some(next) if response.status().is_redirection() => url = next,
            _ => return Err(failure(&url, format!("the server answered {}", response.status()))),
        }
    }
    Err(failure(&url, format!("there were more than {MAX_REDIRECTS} redirects")))
}

async fn get(outside: &Arc<Outside>, url: &Url) -> Result<Response> {
    let (outside, host) = (outside.clone(), url.host_str().unwrap_or_default().to_owned());
    let port = url.port_or_known_default().unwrap_or_default();
    let name = host.clone();
    let addresses = run_blocking(move || outside.locate(&name, port)).await.map_err(|error| match error {
        LookupError::Denied => {
            failure(url, "its address is closed to guests; the operator can add it to the setting open")
        }
        other => failure(url, other),
    })?;
    let addresses = Vec::from_iter(addresses.into_iter().map(SocketAddr::V4));
    let mut client = reqwest::Client::builder().user_agent("aenv").no_proxy().redirect(redirect::Policy::none());
    client = client.resolve_to_addrs(&host, &addresses).connect_timeout(STALL_LIMIT).read_timeout(STALL_LIMIT);
    if url.scheme() == "http" {
        // The host may have no certificates to load.
        client = client.tls_certs_only([]);
    }
    let client = client.build().map_err(|error| broken(url, error))?;
    client.get(url.clone()).send().await.map_err(|error| broken(url, error))
}
