//! Decides whether a TCP connection is refused, served by the node, relayed or intercepted, and then carries it.

use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::{VOLUMES_ADDRESS, VOLUMES_PORT};
use futures_util::future::OptionFuture;
use tokio::net::TcpStream;

use crate::context::{Context, MAX_VOLUME_CONNECTIONS};
use crate::dns;
use crate::events::{Event, TrafficError};
use crate::intercept;
use crate::policy::Policy;
use crate::preamble::Preamble;
use crate::relay::{Peer, relay};
use crate::socket::Socket;
use crate::tcp::Handshake;

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// On these ports a client names the host that it wants. An allowed domain opens no other port, because that would open
/// every host that shares its address.
const WEB_PORTS: [u16; 2] = [80, 443];

/// Carries a connection to its end, and reports that end as an event.
pub async fn carry(context: Arc<Context>, handshake: impl Handshake) {
    let (destination, policy, mut host) = (handshake.destination(), context.policy(), None);
    let outcome = if destination == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT) {
        to_volumes(&context, handshake).await
    } else if dns::is_ours(&policy, destination) {
        to_name_server(&context, handshake).await
    } else if depends_on_name(&context, &policy, destination) {
        by_name(&context, handshake, &mut host).await
    } else {
        by_address(&context, handshake).await
    };
    context.events.record(Event::Connection { destination, host, outcome });
}

async fn to_volumes(context: &Context, handshake: impl Handshake) -> Result<(), TrafficError> {
    let cause = match (&context.access.volumes, context.volume_connections.try_acquire()) {
        (Some(serve), Ok(_permit)) => {
            serve(accept(handshake).await?).await;
            return Ok(());
        }
        (Some(_), Err(_)) => TrafficError::TooManyConnections(MAX_VOLUME_CONNECTIONS),
        (None, _) => TrafficError::Denied,
    };
    handshake.refuse(ErrorKind::PermissionDenied);
    Err(cause)
}

async fn to_name_server(context: &Context, handshake: impl Handshake) -> Result<(), TrafficError> {
    Ok(dns::serve(context, accept(handshake).await?).await?)
}

fn depends_on_name(context: &Context, policy: &Policy, asked: SocketAddrV4) -> bool {
    let Some(destination) = context.outside.services.destination(asked) else { return false };
    let is_open = context.route(policy, asked, None).is_some();
    if !WEB_PORTS.contains(&asked.port()) {
        return is_open && destination.service.is_some_and(|name| policy.headers_for(name).is_some());
    }
    // The guest may have the address of an allowed domain from its own hosts file, or from before a pause.
    policy.allows_domains() || is_open && (policy.has_domains() || !policy.rules.is_empty())
}

async fn by_address(context: &Context, handshake: impl Handshake) -> Result<(), TrafficError> {
    let (asked, policy) = (handshake.destination(), context.policy());
    let (guest, server) = connect_first(context, handshake, context.route(&policy, asked, None)).await?;
    // The host name of this connection was never read, so it ends if the policy comes to depend on names.
    let is_still_allowed = |now: &Policy| {
        context.route(now, asked, None).is_some()
            && (now.allows_address(*asked.ip()) || !depends_on_name(context, now, asked))
    };
    tokio::select! {
        outcome = relay(Peer::plain(guest, &[]), Peer::plain(server, &[])) => Ok(outcome?),
        () = context.revoked(is_still_allowed) => Err(TrafficError::Revoked),
    }
}

/// Returns where `asked` leads, if the guest may connect there before it has named a host. A host with a rule is left
/// out, as the node answers in its place when it cannot be reached.
fn likely_route(context: &Context, policy: &Policy, asked: SocketAddrV4) -> Option<SocketAddrV4> {
    let mut names = context.names.of(*asked.ip());
    names.extend(context.outside.services.destination(asked)?.service.map(str::to_owned));
    if names.iter().any(|name| policy.headers_for(name).is_some()) {
        return None;
    }
    context
        .route(policy, asked, None)
        .or_else(|| names.iter().find_map(|name| context.route(policy, asked, Some(name))))
}

/// Reads which host the guest wants, notes it in `host`, and applies the policy for that name.
async fn by_name(context: &Context, handshake: impl Handshake, host: &mut Option<String>) -> Result<(), TrafficError> {
    let asked = handshake.destination();
    let likely = likely_route(context, &context.policy(), asked);
    let (mut guest, early) = match likely {
        Some(_) => connect_first(context, handshake, likely).await.map(|(guest, server)| (guest, Some(server)))?,
        None => (Socket::new(accept(handshake).await?)?, None),
    };
    let mut preamble = Preamble::default();
    let may_be_allowed =
        |now: &Policy| depends_on_name(context, now, asked) || context.route(now, asked, None).is_some();
    tokio::select! {
        biased;
        read = preamble.read(&mut guest) => read?,
        // In some protocols the server speaks first. Those name no host.
        Some(()) = OptionFuture::from(early.as_ref().map(Socket::readable)) => {}
        () = context.revoked(may_be_allowed) => return Err(TrafficError::Revoked),
    }
    let (policy, name) = (context.policy(), preamble.host.clone());
    host.clone_from(&name);
    let has_rule = |policy: &Policy| name.as_ref().is_some_and(|name| policy.headers_for(name).is_some());
    // A guest can claim any name for any address, so a name that would grant access or headers is resolved here.
    let mut candidates = vec![asked];
    if let Some(name) = name.as_ref().filter(|_| has_rule(&policy) || context.route(&policy, asked, None).is_none())
        && !context.names.of(*asked.ip()).contains(name)
    {
        let found = dns::resolve(context, name).await.unwrap_or_default();
        candidates = found.into_iter().map(|address| SocketAddrV4::new(address, asked.port())).collect();
    }
    let route = |policy: &Policy, candidate| context.route(policy, candidate, name.as_deref());
    let chosen = candidates.into_iter().find(|candidate| route(&policy, *candidate).is_some());
    let chosen = chosen.ok_or(TrafficError::Denied)?;
    // Each plain request names its host anew.
    let (is_named_http, is_verified) = (
        name.is_some() && !preamble.is_tls(),
        name.as_ref().is_some_and(|name| context.names.of(*chosen.ip()).contains(name)),
    );
    let is_inspected = |policy: &Policy| has_rule(policy) || is_named_http && policy.has_domains();
    let is_still_allowed = |now: &Policy| {
        route(now, chosen).is_some()
            && (is_verified || context.route(now, chosen, None).is_some())
            && (is_inspected(&policy) || !is_inspected(now))
    };
    let address = route(&policy, chosen);
    let early = early.filter(|_| address == likely);
    let server = async {
        match early {
            Some(server) => Ok(server),
            None => connect(context, address.ok_or(ErrorKind::PermissionDenied)?).await,
        }
    };
    let carry = async {
        match &name {
            Some(name) if is_inspected(&policy) => intercept::serve(context, guest, &preamble, name, server).await,
            _ => relay(Peer::plain(guest, &preamble.bytes), Peer::plain(server.await?, &[])).await,
        }
    };
    tokio::select! {
        outcome = carry => Ok(outcome?),
        () = context.revoked(is_still_allowed) => Err(TrafficError::Revoked),
    }
}

async fn connect(context: &Context, address: SocketAddrV4) -> io::Result<Socket> {
    Socket::new(tokio::time::timeout(CONNECT_LIMIT, context.outside.upstream.connect_tcp(address)).await??)
}

async fn accept(handshake: impl Handshake) -> io::Result<TcpStream> {
    handshake.admit().await.ok_or_else(|| ErrorKind::TimedOut.into())
}

/// Connects to the server while the guest's SYN is held, so that a refusal reaches the guest as one. Returns the
/// guest's socket, then the server's.
async fn connect_first(
    context: &Context,
    handshake: impl Handshake,
    address: Option<SocketAddrV4>,
) -> Result<(Socket, Socket), TrafficError> {
    let Some(address) = address else {
        handshake.refuse(ErrorKind::PermissionDenied);
        return Err(TrafficError::Denied);
    };
    match connect(context, address).await {
        Ok(server) => Ok((Socket::new(accept(handshake).await?)?, server)),
        Err(error) => {
            handshake.refuse(error.kind());
            Err(error.into())
        }
    }
}
