//! Confines a guest's requests on a connection to one host, and adds a rule's headers, whose values never enter the
//! guest.

use std::io::{self, Cursor};

use hyper::header::{HeaderName, HeaderValue};
use hyper::{StatusCode, Uri};
use tokio::io::AsyncReadExt;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::context::Context;
use crate::events::Event;
use crate::exchange::{self, Refusal};
use crate::http::Request;
use crate::preamble::{Preamble, host_of};
use crate::relay::Peer;
use crate::socket::Socket;

/// Carries a connection whose preamble names the host `name`, which `connect` leads to.
pub async fn serve(
    context: &Context,
    guest: Socket,
    preamble: &Preamble,
    name: &str,
    connect: impl Future<Output = io::Result<Socket>>,
) -> io::Result<()> {
    let is_tls = preamble.is_tls();
    let guest = if is_tls {
        let stream = tokio::io::join(Cursor::new(preamble.bytes.clone()).chain(guest.clone()), guest.clone());
        Peer::tls(guest, context.outside.certificates.acceptor(name)?.accept(stream).await?)
    } else {
        Peer::plain(guest, &preamble.bytes)
    };
    let server = async {
        let socket = connect.await?;
        if !is_tls {
            return io::Result::Ok(Peer::plain(socket, &[]));
        }
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        Ok(Peer::tls(socket.clone(), context.outside.upstream.tls_connector().connect(name, socket).await?))
    };
    let report = |Refusal(status, reason): &Refusal| {
        context.events.record(Event::RequestRefused {
            host: name.to_owned(),
            status: status.as_u16(),
            reason: reason.clone(),
        });
    };
    match server.await {
        Ok(server) => {
            exchange::proxy_requests(guest, server, |request| check(context, name, is_tls, request).inspect_err(report))
                .await
        }
        Err(error) if context.policy().headers_for(name).is_some() => {
            exchange::refuse(guest, Refusal(StatusCode::BAD_GATEWAY, format!("{name}: {error}"))).await.and(Err(error))
        }
        Err(error) => Err(error),
    }
}

fn check(context: &Context, name: &str, is_tls: bool, request: &mut Request) -> Result<(), Refusal> {
    let (policy, outside) = (context.policy(), &context.outside);
    let rules = policy.headers_for(name);
    // One server may hold many sites, among them the guest's own. An absolute URL could also make it forward a secret
    // elsewhere.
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
        let text = outside.provider.fill(&context.access.owner, template).map_err(unfit)?;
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
