//! The registries that images come from, and who may ask which.

mod answers;
mod logins;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_egress::Closed;
use aenv_oci::{Client, Digest, ErrorKind, Image, Login, Mirror, Reference, Repository};
use aenv_service::tasks::run_blocking;
use aenv_store::Store;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;

use self::answers::StoredAnswer;
use self::logins::Logins;
use crate::catalog::Catalog;
use crate::model::{Result, Team};

/// A burst of creates asks a registry once, as registries limit that.
const TAG_TRUSTED_FOR: Duration = Duration::from_secs(30);
const REMEMBERED_TAGS: usize = 4096;

/// An image in a registry, and who asks for it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct ImageName {
    pub reference: Reference,
    /// If the request has no credentials, they come from the node's Docker configuration.
    pub credentials: Option<Login>,
    pub team: Team,
}

impl ImageName {
    /// Names an image on behalf of the operator, without credentials.
    pub fn new(reference: Reference) -> Self {
        Self { reference, credentials: None, team: Team::Operator }
    }
}

#[derive(Debug, Clone, Default)]
pub struct RegistrySettings {
    /// The registries that speak plain HTTP, besides those on loopback. Teams may name them.
    pub insecure: Vec<String>,
    /// The further hosts that teams may reach although their addresses are `closed`.
    pub private: Vec<String>,
    pub closed: Closed,
    pub mirrors: Vec<Mirror>,
    /// Docker's `config.json`, for requests that bring no credentials.
    pub docker_config: Option<PathBuf>,
    /// This endpoint replaces Amazon's own in every region.
    pub ecr_endpoint: Option<String>,
}

#[derive(Clone)]
struct Tag {
    asked: Instant,
    image: Arc<Image>,
    stored: StoredAnswer,
}

pub struct Registries {
    /// The client for the operator's requests.
    client: Client,
    /// The client for the teams' requests.
    confined: Client,
    mirrors: Vec<Mirror>,
    docker_config: Option<PathBuf>,
    store: Store,
    logins: Logins,
    /// What has last given a range, by repository and whether it is confined.
    readers: Mutex<HashMap<(String, bool), Repository>>,
    tags: Mutex<HashMap<ImageName, Tag>>,
}

fn repository_of(reference: &Reference) -> String {
    format!("{}/{}", reference.registry(), reference.repository())
}

impl Registries {
    pub async fn open(settings: RegistrySettings, store: Store, catalog: Catalog) -> Result<Self> {
        let RegistrySettings { insecure, private, closed, mirrors, docker_config, ecr_endpoint } = settings;
        let mut client = Client::new(insecure)?;
        if let Some(url) = ecr_endpoint {
            client = client.with_ecr_endpoint(&url)?;
        }
        let confined = client.confined(&private, move |address| closed.contains(address))?;
        let (logins, (readers, tags)) = (Logins::open(catalog).await?, Default::default());
        Ok(Self { client, confined, mirrors, docker_config, store, logins, readers, tags })
    }

    /// Whether a request without credentials may get the operator's.
    pub fn has_logins(&self) -> bool {
        self.docker_config.is_some()
    }

    pub async fn repository(&self, name: &ImageName) -> Result<Repository> {
        let repository = self.unmirrored(&name.reference, name.credentials.clone(), !name.team.is_operator()).await?;
        Ok(repository.mirrored_by(self.mirrors_of(&name.reference).await?))
    }

    /// What the name means now.
    pub async fn look_up(&self, name: &ImageName) -> Result<Arc<Image>> {
        self.ask(name, false).await
    }

    /// What the name meant a moment ago or, while its registry is down, when that last answered any node.
    pub async fn recall(&self, name: &ImageName) -> Result<Arc<Image>> {
        if let Some(tag) = self.tags.lock().get(name).filter(|tag| tag.asked.elapsed() < TAG_TRUSTED_FOR) {
            return Ok(tag.image.clone());
        }
        self.ask(name, true).await
    }

    /// The name has been given a new meaning.
    pub fn forget(&self, reference: &Reference) {
        self.tags.lock().retain(|name, _| name.reference != *reference);
    }

    /// `confined` is set for a layer that a team has named.
    pub(super) async fn read(
        &self,
        reference: &Reference,
        layer: &Digest,
        confined: bool,
        range: Range<u64>,
    ) -> Result<Bytes> {
        let key = (repository_of(reference), confined);
        let known = self.readers.lock().get(&key).cloned();
        if let Some(reader) = known {
            match reader.read_range(layer, range.clone()).await {
                Ok(bytes) => return Ok(bytes),
                Err(_) => drop(self.readers.lock().remove(&key)),
            }
        }
        let read_with = async |reader: Repository| {
            let bytes = reader.read_range(layer, range.clone()).await?;
            self.readers.lock().insert(key.clone(), reader);
            Ok::<_, aenv_oci::Error>(bytes)
        };
        for mirror in self.mirrors_of(reference).await? {
            if let Ok(bytes) = read_with(mirror).await {
                return Ok(bytes);
            }
        }
        // Logins expire and are revoked. Another team, or else the operator, may have one that still works.
        let mut failures = Vec::new();
        for login in self.logins.of(&key.0).into_iter().map(Some).chain([None]) {
            match read_with(self.unmirrored(reference, login, confined).await?).await {
                Ok(bytes) => return Ok(bytes),
                Err(error) => failures.push(error),
            }
        }
        // Some registries hide a repository from strangers, so "not found" says the least.
        failures.sort_by_key(|error| error.kind() == ErrorKind::NotFound);
        Err(failures.swap_remove(0).into())
    }

    async fn ask(&self, name: &ImageName, may_recall: bool) -> Result<Arc<Image>> {
        let repository = self.repository(name).await?;
        let known = self.tags.lock().get(name).map(|tag| tag.stored.clone());
        let mut stored = match known {
            Some(stored) => stored,
            None => StoredAnswer::load(&self.store, name).await?,
        };
        let mut answer = stored.answer.clone();
        let outcome = match repository.look_up(&mut answer).await {
            Err(error) if may_recall && error.kind() == ErrorKind::Unavailable => {
                let warn =
                    |image: &Image| tracing::warn!("taking {} to be {} still: {error}", name.reference, image.digest);
                repository.recall(&answer).await.inspect(warn).ok_or(error)
            }
            outcome => outcome,
        };
        if outcome.is_err() && answer != stored.answer {
            self.tags.lock().remove(name);
        }
        stored.update(&self.store, name, answer)?;
        let image = Arc::new(outcome?);
        if let Some(login) = &name.credentials
            && image.layers.iter().any(|layer| layer.overlaybd)
        {
            // Its layers are read for as long as anything made from it lives.
            self.logins.add(&name.team, &repository_of(&name.reference), login).await?;
        }
        let mut tags = self.tags.lock();
        if tags.len() >= REMEMBERED_TAGS {
            tags.retain(|_, tag| tag.asked.elapsed() < TAG_TRUSTED_FOR);
        }
        tags.insert(name.clone(), Tag { asked: Instant::now(), image: image.clone(), stored });
        Ok(image)
    }

    async fn unmirrored(&self, reference: &Reference, login: Option<Login>, confined: bool) -> Result<Repository> {
        let login = match (login, self.docker_config.clone()) {
            (None, Some(config)) => {
                let registry = reference.registry().to_owned();
                run_blocking(move || aenv_oci::docker_credentials(&config, &registry)).await?.map(Login::Password)
            }
            (given, _) => given,
        };
        Ok(if confined { &self.confined } else { &self.client }.repository(reference, login))
    }

    /// They are the operator's choice, and get the operator's logins. A request's credentials are for its registry alone.
    async fn mirrors_of(&self, reference: &Reference) -> Result<Vec<Repository>> {
        let mut mirrors = Vec::new();
        for mirror in &self.mirrors {
            if let Some(name) = mirror.name_of(reference) {
                mirrors.push(self.unmirrored(&name, None, false).await?);
            }
        }
        Ok(mirrors)
    }
}
