//! Holds each of a guest's requests to one host, and adds a rule's headers, whose values never enter the guest.

use std::collections::HashMap;
use std::io::{self, Cursor};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use hyper::header::{HeaderName, HeaderValue};
use hyper::{StatusCode, Uri};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::authority::{Authority, with_defaults};
use crate::exchange::{self, Refusal};
use crate::gateway::Context;
use crate::greeting::{Greeting, host_of};
use crate::http::Request;
use crate::relay::Peer;
use crate::wire::Wire;

const KEPT_CERTIFICATES: usize = 1024;

/// Trusts what the host does, or what `SSL_CERT_FILE` names.
static UPSTREAM: LazyLock<TlsConnector> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(with_defaults(ClientConfig::builder_with_provider).with_root_certificates(roots).with_no_client_auth())
        .into()
});

/// Poses as the hosts that have rules.
pub struct Interceptor {
    pub authority: Authority,
    servers: Mutex<HashMap<String, Arc<ServerConfig>>>,
}

impl Interceptor {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { authority: Authority::open(path, "aenv egress CA")?, servers: Mutex::default() })
    }

    fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut servers = self.servers.lock();
        if !servers.contains_key(name) {
            if servers.len() == KEPT_CERTIFICATES {
                servers.clear();
            }
            servers.insert(name.to_owned(), self.authority.server(vec![name.to_owned()], &["http/1.1"])?);
        }
        Ok(servers[name].clone().into())
    }
}

/// Carries a connection whose greeting names the host `name`, which `connect` leads to.
pub async fn serve(
    context: &Context,
    guest: Wire,
    greeting: &Greeting,
    name: &str,
    connect: impl Future<Output = io::Result<Wire>>,
) -> io::Result<()> {
    let is_tls = greeting.is_tls();
    let guest = if is_tls {
        let stream = tokio::io::join(Cursor::new(greeting.bytes.clone()).chain(guest.clone()), guest.clone());
        Peer::tls(guest, context.outside.interceptor.acceptor(name)?.accept(stream).await?)
    } else {
        Peer::plain(guest, &greeting.bytes)
    };
    let server = async {
        let wire = connect.await?;
        if !is_tls {
            return io::Result::Ok(Peer::plain(wire, &[]));
        }
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        Ok(Peer::tls(wire.clone(), UPSTREAM.connect(name, wire).await?))
    };
    match server.await {
        Ok(server) => exchange::converse(guest, server, |request| check(context, name, is_tls, request)).await,
        Err(error) if context.policy().headers_for(name).is_some() => {
            exchange::refuse(guest, Refusal(StatusCode::BAD_GATEWAY, format!("{name}: {error}"))).await
        }
        Err(error) => Err(error),
    }
}

fn check(context: &Context, name: &str, is_tls: bool, request: &mut Request) -> Result<(), Refusal> {
    let (policy, outside) = (context.policy(), &context.outside);
    let rules = policy.headers_for(name);
    // One server may hold many sites, among them the guest's own. A whole URL could also make it a secret's forwarder.
    let is_path = request.target.starts_with('/') || request.target == "*";
    let is_own_target = is_path || rules.is_none() && host_of_url(&request.target).as_deref() == Some(name);
    if !is_own_target || !request.values("host").map(host_of).eq([Some(name.to_owned())]) {
        return Err(Refusal(StatusCode::MISDIRECTED_REQUEST, format!("this connection is for {name} alone")));
    }
    let Some(rules) = rules else { return Ok(()) };
    if ["TRACE", "TRACK"].iter().any(|method| request.method.eq_ignore_ascii_case(method)) {
        return Err(Refusal(StatusCode::METHOD_NOT_ALLOWED, "that method would show the added headers".to_owned()));
    }
    for (header, template) in rules.iter().flatten() {
        let unfit =
            |cause: String| Refusal(StatusCode::BAD_GATEWAY, format!("cannot add the header {header}: {cause}"));
        let text = outside.node.fill(&context.access.owner, template).map_err(unfit)?;
        if text != *template && !is_tls && outside.services.named(name).is_none() {
            return Err(Refusal(StatusCode::FORBIDDEN, format!("a secret goes to {name} only over https")));
        }
        let value = HeaderValue::try_from(text).map_err(|error| unfit(error.to_string()))?;
        HeaderName::try_from(header).map_err(|error| unfit(error.to_string()))?;
        request.set(header, value.as_bytes());
    }
    Ok(())
}

fn host_of_url(target: &str) -> Option<String> {
    let url = Uri::try_from(target).ok().filter(|url| url.scheme_str() == Some("http"))?;
    host_of(url.authority()?.as_str().as_bytes())
}
