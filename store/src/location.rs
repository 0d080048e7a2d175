//! From the operator's words to a client.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig};
use url::Url;

use crate::folder::{Folder, other_owner};
use crate::{Error, Result};

pub struct Backend {
    pub location: String,
    /// Rooted at `v1/`.
    pub client: Box<dyn ObjectStore>,
    pub folder: Option<Arc<Folder>>,
}

/// Errors never quote a URL that was refused, since it may hold a password.
pub fn open(location: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Backend> {
    let unknown = || invalid("the store's location must be s3://bucket/prefix, file:///path or a path");
    match location.split_once("://") {
        Some(("s3", rest)) => bucket(rest, variables),
        Some(("file", _)) => folder(&plain_url(location).and_then(|url| url.to_file_path().ok()).ok_or_else(unknown)?),
        None if !location.is_empty() && !location.starts_with("s3:") => folder(location.as_ref()),
        _ => Err(unknown()),
    }
}

fn folder(path: &std::path::Path) -> Result<Backend> {
    let location = path.display().to_string();
    let unusable = |cause: String| Error::Unavailable { location: location.clone(), cause };
    let folder = Folder::open(path).map_err(|error| {
        let other_owner = other_owner(&location).filter(|_| error.kind() == ErrorKind::PermissionDenied);
        other_owner.unwrap_or_else(|| unusable(format!("cannot make its folder: {error}")))
    })?;
    let client = LocalFileSystem::new_with_prefix(folder.root()).map_err(|error| unusable(error.to_string()))?;
    Ok(Backend { location, client: Box::new(client.with_fsync(true)), folder: Some(Arc::new(folder)) })
}

fn bucket(rest: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Backend> {
    if rest.contains(['@', '?', '#']) {
        return Err(invalid(
            "an s3:// location takes no credentials or options; set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and \
             AWS_ENDPOINT_URL",
        ));
    }
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if !is_host_label(bucket) {
        return Err(invalid("an s3:// location starts with a bucket's name; a server goes in AWS_ENDPOINT_URL"));
    }
    let prefix = Path::parse(prefix)
        .map_err(|_| invalid("the prefix of an s3:// location cannot have empty, `.` or `..` parts"))?;

    // Callers have their own patience, so a store that is down should say so at once.
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_millis(400), base: 3.0 };
    let mut builder = AmazonS3Builder::new()
        .with_retry(RetryConfig { backoff, max_retries: 3, retry_timeout: Duration::from_secs(2) })
        .with_config(Key::Client(ClientConfigKey::ConnectTimeout), "2500ms");
    for (name, value) in variables {
        let Some(key) = name.starts_with("AWS_").then(|| name.to_ascii_lowercase().parse().ok()).flatten() else {
            continue;
        };
        let mut value = value.trim().to_owned();
        // object_store panics on values that fit no URL or header.
        match key {
            Key::Endpoint | Key::S3Endpoint | Key::Region | Key::DefaultRegion | Key::Token if value.is_empty() => {
                continue;
            }
            Key::Endpoint | Key::S3Endpoint => {
                let url = plain_url(&value).filter(|url| matches!(url.scheme(), "http" | "https"));
                let url = url.ok_or_else(|| {
                    Error::Invalid(format!("{name} must be an http:// or https:// URL without credentials or a query"))
                })?;
                if url.scheme() == "http" {
                    builder = builder.with_allow_http(true);
                }
                value = url.as_str().trim_end_matches('/').to_owned();
            }
            Key::Region | Key::DefaultRegion if !is_host_label(&value) => {
                return Err(Error::Invalid(format!("{name} must be a region's name, such as us-east-1")));
            }
            Key::AccessKeyId | Key::Token if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err(Error::Invalid(format!("{name} must be printable ASCII without spaces")));
            }
            _ => {}
        }
        builder = builder.with_config(key, value);
    }
    let client = builder.with_bucket_name(bucket).build();
    let client = client.map_err(|error| Error::Invalid(format!("the AWS_* variables are not usable: {error}")))?;
    Ok(Backend {
        location: format!("s3://{bucket}/{prefix}").trim_end_matches('/').to_owned(),
        client: Box::new(PrefixStore::new(client, prefix.join("v1"))),
        folder: None,
    })
}

fn plain_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    (url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none())
        .then_some(url)
}

fn is_host_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

fn invalid(message: &str) -> Error {
    Error::Invalid(message.to_owned())
}
