//! Keeps a client from connecting to closed (forbidden) addresses, whether a reference, a redirect or a token service
//! leads there.

use std::env;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];

#[derive(Debug, thiserror::Error)]
#[error("its address is closed")]
pub struct ClosedAddress;

/// Serves as a client's resolver, so it checks exactly the addresses that the client then connects to.
#[derive(Clone)]
pub struct Confinement {
    /// The exempt hosts, each as `host:port`, or as `host` for all its ports.
    listed: Arc<[String]>,
    is_closed: Arc<dyn Fn(IpAddr) -> bool + Send + Sync>,
    /// The hosts of the environment's proxies, which are usually private.
    proxies: Arc<[String]>,
}

fn proxy_host(variable: &str) -> Option<String> {
    let text = env::var(variable).ok()?;
    let url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") }).ok()?;
    url.host_str().map(str::to_owned)
}

impl Confinement {
    pub fn new(listed: Vec<String>, is_closed: impl Fn(IpAddr) -> bool + Send + Sync + 'static) -> Self {
        let proxies = PROXY_VARIABLES.into_iter().filter_map(proxy_host).collect();
        Self { listed: listed.into(), is_closed: Arc::new(is_closed), proxies }
    }

    pub fn lists(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
        self.listed.iter().any(|entry| entry == host || *entry == with_port)
    }

    /// Checks the hosts that the resolver is not asked about: an IP address, and a name that a proxy may connect to.
    pub async fn check(&self, url: &Url) -> Result<(), ClosedAddress> {
        let host = url.host_str().unwrap_or_default();
        let is_closed = match host.trim_matches(['[', ']']).parse() {
            Ok(address) => (self.is_closed)(address),
            Err(_) if self.proxies.is_empty() => false,
            // Behind a proxy, this host may be unable to resolve any public name.
            Err(_) => {
                let mut found = tokio::net::lookup_host((host, 0)).await.into_iter().flatten();
                found.any(|address| (self.is_closed)(address.ip()))
            }
        };
        if is_closed { Err(ClosedAddress) } else { Ok(()) }
    }
}

impl Resolve for Confinement {
    fn resolve(&self, name: Name) -> Resolving {
        let this = self.clone();
        Box::pin(async move {
            let is_proxy = this.proxies.iter().any(|proxy| proxy == name.as_str());
            let mut found: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            found.retain(|address| is_proxy || !(this.is_closed)(address.ip()));
            if found.is_empty() {
                return Err(ClosedAddress.into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}
