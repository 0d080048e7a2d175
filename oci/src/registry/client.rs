use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{ClientBuilder, Url, redirect};

use super::auth::Grants;
use super::http::causes;
use super::retry::Patience;
use crate::error::{Error, Result, printable};
use crate::reference::{DOCKER_HUB, canonical_registry};
use crate::{Credentials, Digest, Reference, Repository};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// At this many, the sessions that no `Repository` uses are forgotten.
const MAX_SESSIONS: usize = 4096;

#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    pub(crate) patience: Patience,
}

struct Shared {
    plain_http: Vec<String>,
    plain: reqwest::Client,
    /// Made on first use, because making it reads the host's CA certificates and fails if there are none.
    secure: OnceLock<reqwest::Client>,
    sessions: Mutex<HashMap<SessionKey, Arc<Session>>>,
}

/// The repository's URL, and who asks.
type SessionKey = (Url, Option<Credentials>);

/// What has been learnt about one repository with one set of credentials.
#[derive(Default)]
pub(super) struct Session {
    pub grants: Grants,
    /// Where the registry last redirected each blob to.
    pub locations: Mutex<HashMap<Digest, Url>>,
}

fn build(builder: ClientBuilder) -> Result<reqwest::Client> {
    let builder = builder.user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")));
    let builder = builder.redirect(redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT);
    builder.build().map_err(|error| Error::Setup(causes(error)))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Client {
    /// Loopback registries and those in `plain_http` (`host` or `host:port`, as references write them) are spoken to
    /// in plain HTTP, and all others in HTTPS. Only HTTPS goes through a proxy that the environment names.
    pub fn new(plain_http: Vec<String>) -> Result<Self> {
        let entries = plain_http.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty());
        let checked =
            entries.map(|entry| canonical_registry(entry).ok_or_else(|| Error::NotARegistry(printable(entry))));
        let shared = Shared {
            plain_http: checked.collect::<Result<_>>()?,
            plain: build(reqwest::Client::builder().tls_certs_only([]).no_proxy())?,
            secure: OnceLock::new(),
            sessions: Mutex::default(),
        };
        Ok(Self { shared: Arc::new(shared), patience: Patience::default() })
    }

    pub fn repository(&self, reference: &Reference, credentials: Option<Credentials>) -> Repository {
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
        let session = sessions.entry((base.clone(), credentials.clone())).or_default().clone();
        Repository { client: self.clone(), reference: reference.clone(), credentials, base, session }
    }

    pub(super) fn lists(&self, authority: &str) -> bool {
        self.shared.plain_http.iter().any(|entry| entry == authority)
    }

    pub(super) fn http(&self, url: &Url) -> Result<&reqwest::Client> {
        if url.scheme() == "http" {
            return Ok(&self.shared.plain);
        }
        if let Some(secure) = self.shared.secure.get() {
            return Ok(secure);
        }
        let secure = build(reqwest::Client::builder())?;
        Ok(self.shared.secure.get_or_init(|| secure))
    }
}
