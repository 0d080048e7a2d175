//! The registries that images come from, and the credentials for them.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_oci::{Client, Credentials, Digest, ErrorKind, Image, Reference, Repository};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;

use crate::catalog::{Catalog, Table};
use crate::error::Result;
use crate::flights::blocking;

/// A burst of creates asks a registry once, as registries limit that.
const TAG_TRUSTED_FOR: Duration = Duration::from_secs(30);
const REMEMBERED_TAGS: usize = 4096;

/// An image in a registry.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct ImageName {
    pub reference: Reference,
    /// Without them, the node's Docker configuration is asked.
    pub credentials: Option<Credentials>,
}

pub struct Registries {
    client: Client,
    docker_config: Option<PathBuf>,
    catalog: Catalog,
    /// By repository. They never go to the store.
    logins: Mutex<HashMap<String, Credentials>>,
    readers: Mutex<HashMap<String, Repository>>,
    tags: Mutex<HashMap<ImageName, (Instant, Arc<Image>)>>,
}

fn repository_of(reference: &Reference) -> String {
    format!("{}/{}", reference.registry(), reference.repository())
}

impl Registries {
    pub async fn open(plain_http: Vec<String>, docker_config: Option<PathBuf>, catalog: Catalog) -> Result<Self> {
        let logins = Mutex::new(catalog.all(Table::Logins).await?);
        let (readers, tags) = Default::default();
        Ok(Self { client: Client::new(plain_http)?, docker_config, catalog, logins, readers, tags })
    }

    /// Whether a request without credentials may get the operator's.
    pub fn has_logins(&self) -> bool {
        self.docker_config.is_some()
    }

    pub async fn repository(&self, name: &ImageName) -> Result<Repository> {
        let credentials = match (name.credentials.clone(), self.docker_config.clone()) {
            (None, Some(config)) => {
                let registry = name.reference.registry().to_owned();
                blocking(move || aenv_oci::docker_credentials(&config, &registry)).await?
            }
            (given, _) => given,
        };
        Ok(self.client.repository(&name.reference, credentials))
    }

    /// What the name means now.
    pub async fn look_up(&self, name: &ImageName) -> Result<Arc<Image>> {
        let image = Arc::new(self.repository(name).await?.image().await?);
        if let Some(credentials) = &name.credentials
            && image.layers.iter().any(|layer| layer.overlaybd)
        {
            // Its layers are read for as long as anything made from it lives.
            let repository = repository_of(&name.reference);
            self.catalog.put(Table::Logins, &repository, credentials).await?;
            self.logins.lock().insert(repository.clone(), credentials.clone());
            self.readers.lock().remove(&repository);
        }
        self.remember(name, &image);
        Ok(image)
    }

    /// What the name meant a moment ago or, while its registry is down, when that last answered.
    pub async fn recall(&self, name: &ImageName) -> Result<Arc<Image>> {
        let known = self.tags.lock().get(name).cloned();
        match known {
            Some((when, image)) if when.elapsed() < TAG_TRUSTED_FOR => Ok(image),
            _ => match (self.look_up(name).await, known) {
                (Err(crate::Error::Image(error)), Some((_, image))) if error.kind() == ErrorKind::Unavailable => {
                    tracing::warn!("taking {} to be {} still: {error}", name.reference, image.digest);
                    self.remember(name, &image);
                    Ok(image)
                }
                (outcome, _) => outcome,
            },
        }
    }

    /// The name has been given a new meaning.
    pub fn forget(&self, reference: &Reference) {
        self.tags.lock().retain(|name, _| name.reference != *reference);
    }

    pub(super) async fn read(&self, reference: &Reference, layer: &Digest, range: Range<u64>) -> Result<Bytes> {
        let name = repository_of(reference);
        let known = self.readers.lock().get(&name).cloned();
        if let Some(reader) = known {
            // The next attempt reads the Docker configuration again.
            return Ok(reader
                .read_range(layer, range)
                .await
                .inspect_err(|_| drop(self.readers.lock().remove(&name)))?);
        }
        let read_with = async |credentials| {
            let reader = self.repository(&ImageName { reference: reference.clone(), credentials }).await?;
            let bytes = reader.read_range(layer, range.clone()).await?;
            self.readers.lock().insert(name.clone(), reader);
            Ok(bytes)
        };
        let login = self.logins.lock().get(&name).cloned();
        match read_with(login.clone()).await {
            // A login expires, and the operator may have a better one.
            Err(crate::Error::Image(error)) if error.kind() == ErrorKind::Denied && login.is_some() => {
                read_with(None).await.map_err(|_| error.into())
            }
            outcome => outcome,
        }
    }

    fn remember(&self, name: &ImageName, image: &Arc<Image>) {
        let mut tags = self.tags.lock();
        if tags.len() >= REMEMBERED_TAGS {
            tags.retain(|_, (when, _)| when.elapsed() < TAG_TRUSTED_FOR);
        }
        tags.insert(name.clone(), (Instant::now(), image.clone()));
    }
}
