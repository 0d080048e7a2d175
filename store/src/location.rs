//! Turns the store's location, as the operator writes it, into a client.

use std::io::ErrorKind;
use std::sync::Arc;

use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use url::Url;

use crate::clouds::Cloud;
use crate::folder::{Folder, other_owner};
use crate::{Error, Result};

pub struct Backend {
    pub location: String,
    /// A client whose root is `v1/`.
    pub client: Box<dyn ObjectStore>,
    pub folder: Option<Arc<Folder>>,
}

/// Errors never quote a URL that was refused, since it may hold a password.
pub fn open(location: &str, variables: impl IntoIterator<Item = (String, String)>) -> Result<Backend> {
    let unknown = || {
        let forms = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, file:///path or a path";
        Error::Invalid(format!("the store's location must be {forms}"))
    };
    let lacks_slashes = location.split_once(':').is_some_and(|(scheme, _)| Cloud::of_scheme(scheme).is_some());
    match location.split_once("://") {
        Some(("file", _)) => folder(&plain_url(location).and_then(|url| url.to_file_path().ok()).ok_or_else(unknown)?),
        Some((scheme, rest)) => {
            bucket(Cloud::of_scheme(scheme).ok_or_else(unknown)?, scheme, rest, variables.into_iter().collect())
        }
        None if location.is_empty() || lacks_slashes => Err(unknown()),
        None => folder(location.as_ref()),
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

fn bucket(cloud: Cloud, scheme: &str, rest: &str, variables: Vec<(String, String)>) -> Result<Backend> {
    let invalid = |rule: &str| Error::Invalid(format!("a location with {scheme}:// {rule}"));
    let in_variables = format!("in the {}* variables", cloud.prefix());
    if rest.contains(['@', '?', '#']) {
        return Err(invalid(&format!("takes no credentials or options; they go {in_variables}")));
    }
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if !is_host_label(bucket) {
        return Err(invalid(&format!("starts with a bucket's name; a server goes {in_variables}")));
    }
    let prefix = Path::parse(prefix).map_err(|_| invalid("cannot have empty, `.` or `..` parts in its prefix"))?;
    Ok(Backend {
        location: format!("{scheme}://{bucket}/{prefix}").trim_end_matches('/').to_owned(),
        client: Box::new(PrefixStore::new(cloud.client(bucket, variables)?, prefix.join("v1"))),
        folder: None,
    })
}

pub fn plain_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    (url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none())
        .then_some(url)
}

pub fn is_host_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}
