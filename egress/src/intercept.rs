//! Holds each of a guest's requests to one host, and adds a rule's headers, whose values never enter the guest.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Cursor};
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1 as server;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::task::AbortOnDropHandle;

use crate::authority::{Authority, with_defaults};
use crate::connection::{Stream, connect};
use crate::gateway::Context;
use crate::greeting::{Greeting, host_of};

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

struct Exchange {
    context: Arc<Context>,
    name: String,
    address: SocketAddrV4,
    is_tls: bool,
    upstream: tokio::sync::Mutex<Option<(SendRequest<Incoming>, AbortOnDropHandle<()>)>>,
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

type Refusal = (StatusCode, String);

pub async fn serve(
    context: Arc<Context>,
    guest: Stream,
    greeting: Greeting,
    name: String,
    address: SocketAddrV4,
) -> io::Result<()> {
    let (is_tls, (upstream, upgrade)) = (greeting.is_tls(), Default::default());
    let exchange = Exchange { context, name, address, is_tls, upstream, upgrade };
    // It stays open beyond hyper's use of it, to be reset if that fails.
    let kept = guest.0.as_fd().try_clone_to_owned()?;
    let (reader, writer) = tokio::io::split(guest.0);
    let guest = tokio::io::join(Cursor::new(greeting.bytes).chain(reader), writer);
    if is_tls {
        exchange.converse(exchange.context.outside.interceptor.acceptor(&exchange.name)?.accept(guest).await?).await?;
    } else {
        exchange.converse(guest).await?;
    }
    Ok(rustix::net::sockopt::set_socket_linger(kept, None)?)
}

impl Exchange {
    async fn converse(&self, guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<()> {
        let service = hyper::service::service_fn(|request| async move {
            Ok::<_, Infallible>(match self.forward(request).await {
                Ok(response) => response.map(Either::Left),
                Err((status, reason)) => {
                    let mut response = Response::new(Either::Right(Full::<Bytes>::from(format!("aenv: {reason}\n"))));
                    *response.status_mut() = status;
                    response
                }
            })
        });
        let serving = server::Builder::new().preserve_header_case(true).serve_connection(TokioIo::new(guest), service);
        serving.with_upgrades().await.map_err(io::Error::other)?;
        let Some((guest, upstream)) = self.upgrade.lock().take() else { return Ok(()) };
        let (guest, upstream) = tokio::try_join!(guest, upstream).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(upstream)).await.map(drop)
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>, Refusal> {
        self.rewrite(&mut request)?;
        let failed = |error: &dyn std::error::Error| (StatusCode::BAD_GATEWAY, format!("{}: {error}", self.name));
        let guest_side = hyper::upgrade::on(&mut request);
        let mut kept = self.upstream.lock().await;
        if let Some((sender, _)) = &mut *kept
            && sender.ready().await.is_err()
        {
            *kept = None;
        }
        let (sender, _) = match &mut *kept {
            Some(upstream) => upstream,
            None => kept.insert(self.connect().await.map_err(|error| failed(&error))?),
        };
        let mut response = sender.send_request(request).await.map_err(|error| failed(&error))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *self.upgrade.lock() = Some((guest_side, hyper::upgrade::on(&mut response)));
        }
        Ok(response)
    }

    fn rewrite(&self, request: &mut Request<Incoming>) -> Result<(), Refusal> {
        let name = &self.name;
        // One server may hold many sites, among them the guest's own.
        let mut hosts = request.headers().get_all(header::HOST).iter().map(|host| host_of(host.as_bytes()));
        if hosts.next().flatten().as_ref() != Some(name) || hosts.next().is_some() || request.uri().host().is_some() {
            return Err((StatusCode::MISDIRECTED_REQUEST, format!("this connection is for {name} alone")));
        }
        if request.method() == Method::TRACE || request.method() == "TRACK" {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "that method would show the added headers".to_owned()));
        }
        let (policy, outside) = (self.context.policy(), &self.context.outside);
        for (header, template) in policy.headers_for(name).into_iter().flatten().flatten() {
            let unfit = |cause: String| (StatusCode::BAD_GATEWAY, format!("cannot add the header {header}: {cause}"));
            let text = outside.node.fill(&self.context.access.owner, template).map_err(unfit)?;
            if text != *template && !self.is_tls && outside.services.named(name).is_none() {
                return Err((StatusCode::FORBIDDEN, format!("a secret goes to {name} only over https")));
            }
            let value = HeaderValue::try_from(text).map_err(|error| unfit(error.to_string()))?;
            request
                .headers_mut()
                .insert(HeaderName::try_from(header).map_err(|error| unfit(error.to_string()))?, value);
        }
        Ok(())
    }

    async fn connect(&self) -> io::Result<(SendRequest<Incoming>, AbortOnDropHandle<()>)> {
        let stream = connect(Some(self.address)).await?;
        stream.orderly()?;
        if !self.is_tls {
            return handshake(stream.0).await;
        }
        let name = ServerName::try_from(self.name.clone()).map_err(io::Error::other)?;
        handshake(UPSTREAM.connect(name, stream.0).await?).await
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<(SendRequest<Incoming>, AbortOnDropHandle<()>)> {
    let shaking = client::Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream));
    let (sender, driver) = shaking.await.map_err(io::Error::other)?;
    // Its failure reaches the request that it concerns.
    Ok((sender, AbortOnDropHandle::new(tokio::spawn(async { drop(driver.with_upgrades().await) }))))
}
