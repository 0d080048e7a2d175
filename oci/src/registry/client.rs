use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Url, redirect};

use super::auth::{Grants, Scope};
use super::confinement::Confinement;
use super::http::causes;
use super::retry::RetryPolicy;
use crate::error::{Error, Result, printable};
use crate::reference::{DOCKER_HUB, canonical_registry};
use crate::{Digest, Login, Reference, Repository};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// At this many sessions, the client forgets those that no `Repository` uses.
const MAX_SESSIONS: usize = 4096;

#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    confined: Option<Arc<(Confinement, Pools)>>,
    pub(super) ecr_endpoint: Option<Url>,
    pub(crate) retry_policy: RetryPolicy,
}

struct Shared {
    plain_http: Vec<String>,
    pools: Pools,
    sessions: Mutex<HashMap<SessionKey, Arc<Session>>>,
}

/// Connection pools, each made on first use. Making the HTTPS one fails if the host has no CA certificates.
#[derive(Default)]
struct Pools {
    plain: OnceLock<reqwest::Client>,
    secure: OnceLock<reqwest::Client>,
}

/// The repository's URL, and the login that is used for it.
type SessionKey = (Url, Option<Login>);

/// The state that the client caches for one repository and one set of credentials.
#[derive(Default)]
pub(super) struct Session {
    pub grants: Grants,
    /// Where the registry last redirected each blob to.
    pub locations: Mutex<HashMap<Digest, Url>>,
}

impl Pools {
    fn get(&self, url: &Url, resolver: Option<&Confinement>) -> Result<&reqwest::Client> {
        let is_plain = url.scheme() == "http";
        let pool = if is_plain { &self.plain } else { &self.secure };
        if let Some(made) = pool.get() {
            return Ok(made);
        }
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        if is_plain {
            builder = builder.tls_certs_only([]).no_proxy();
        }
        if let Some(resolver) = resolver {
            builder = builder.dns_resolver(resolver.clone());
        }
        let made = builder.build().map_err(|error| Error::Setup(causes(error)))?;
        Ok(pool.get_or_init(|| made))
    }
}

/// Returns a registry's host as [`Reference::registry`] has it.
pub fn registry_name(host: &str) -> Result<String> {
    canonical_registry(host).ok_or_else(|| Error::NotARegistry(printable(host)))
}

fn registries(entries: &[String]) -> Result<Vec<String>> {
    let entries = entries.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty());
    entries.map(registry_name).collect()
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Client {
    /// Makes a client. It uses plain HTTP for loopback registries and for those in `plain_http` (`host` or `host:port`,
    /// as references write them), and HTTPS for all others. Only HTTPS goes through a proxy that the environment names.
    pub fn new(plain_http: Vec<String>) -> Result<Self> {
        let shared =
            Shared { plain_http: registries(&plain_http)?, pools: Pools::default(), sessions: Mutex::default() };
        Ok(Self { shared: Arc::new(shared), confined: None, ecr_endpoint: None, retry_policy: RetryPolicy::default() })
    }

    /// Gets ECR's passwords from this URL, whatever the region.
    pub fn with_ecr_endpoint(self, url: &str) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| Error::format("the endpoint for ECR", "it is no http:// or https:// URL"))?;
        Ok(Self { ecr_endpoint: Some(url), ..self })
    }

    /// Returns a client that connects to no closed address. The exceptions are the registries that the operator lists
    /// as plain HTTP, and the hosts in `listed` (`host:port`, or `host` for all its ports).
    pub fn confined(
        &self,
        listed: &[String],
        is_closed: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let confinement = Confinement::new(registries(listed)?, is_closed);
        Ok(Self { confined: Some(Arc::new((confinement, Pools::default()))), ..self.clone() })
    }

    pub(super) fn unconfined(&self) -> Self {
        Self { confined: None, ..self.clone() }
    }

    pub(super) fn is_confined(&self) -> bool {
        self.confined.is_some()
    }

    pub fn repository(&self, reference: &Reference, login: Option<Login>) -> Repository {
        let registry = reference.registry();
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        let url = |scheme| {
            Url::parse(&format!("{scheme}://{host}/v2/{}/", reference.repository()))
                .expect("a reference has a valid host and path")
        };
        let plain = self.lists(registry) || is_loopback(&url("http"));
        let base = url(if plain { "http" } else { "https" });

        let mut sessions = self.shared.sessions.lock();
        if sessions.len() >= MAX_SESSIONS {
            sessions.retain(|_, session| Arc::strong_count(session) > 1);
        }
        let session = sessions.entry((base.clone(), login.clone())).or_default().clone();
        let (client, reference) = (self.clone(), reference.clone());
        Repository { client, reference, login, reading_scope: Scope::Pull, mirrors: Vec::new(), base, session }
    }

    pub(super) fn lists(&self, authority: &str) -> bool {
        self.shared.plain_http.iter().any(|entry| entry == authority)
    }

    pub(super) async fn http(&self, url: &Url) -> Result<&reqwest::Client> {
        match self.confined.as_deref() {
            Some((confinement, pools)) if !confinement.lists(url) && !self.lists(url.authority()) => {
                confinement.check(url).await.map_err(|_| Error::closed(url))?;
                pools.get(url, Some(confinement))
            }
            _ => self.shared.pools.get(url, None),
        }
    }
}
