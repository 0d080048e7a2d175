//! What becomes of one TCP connection: it is refused, served here, relayed or intercepted.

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
use crate::greeting::Greeting;
use crate::intercept;
use crate::policy::Policy;
use crate::relay::{Peer, relay};
use crate::tcp::Handshake;
use crate::wire::Wire;

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// On these a client says whom it wants. A domain opens no others, where it would open all who share its address.
const WEB_PORTS: [u16; 2] = [80, 443];

/// Carries a connection to its end, and reports that end as an event.
pub async fn carry(context: Arc<Context>, handshake: impl Handshake) {
    let (destination, policy, mut host) = (handshake.destination(), context.policy(), None);
    let outcome = if destination == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT) {
        to_volumes(&context, handshake).await
    } else if dns::is_ours(&policy, destination) {
        to_name_server(&context, handshake).await
    } else if goes_by_name(&context, &policy, destination) {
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

fn goes_by_name(context: &Context, policy: &Policy, asked: SocketAddrV4) -> bool {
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
    // Nobody has read whom it is for, so a change that makes names count ends it.
    let stands = |now: &Policy| {
        context.route(now, asked, None).is_some()
            && (now.allows_address(*asked.ip()) || !goes_by_name(context, now, asked))
    };
    tokio::select! {
        outcome = relay(Peer::plain(guest, &[]), Peer::plain(server, &[])) => Ok(outcome?),
        () = context.revoked(stands) => Err(TrafficError::Revoked),
    }
}

/// Where `asked` leads, if the guest may connect there before it has named a host. A host with a rule is left out, as
/// the node answers in its place when it cannot be reached.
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
        None => (Wire::new(accept(handshake).await?)?, None),
    };
    let mut greeting = Greeting::default();
    let may_stand = |now: &Policy| goes_by_name(context, now, asked) || context.route(now, asked, None).is_some();
    tokio::select! {
        biased;
        read = greeting.read(&mut guest) => read?,
        // In some protocols the server speaks first. Those name no host.
        Some(()) = OptionFuture::from(early.as_ref().map(Wire::spoken)) => {}
        () = context.revoked(may_stand) => return Err(TrafficError::Revoked),
    }
    let (policy, name) = (context.policy(), greeting.host.clone());
    host.clone_from(&name);
    let has_rule = |policy: &Policy| name.as_ref().is_some_and(|name| policy.headers_for(name).is_some());
    // A guest can claim any name for any address, so a name that gains it something is looked up here.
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
        name.is_some() && !greeting.is_tls(),
        name.as_ref().is_some_and(|name| context.names.of(*chosen.ip()).contains(name)),
    );
    let is_read = |policy: &Policy| has_rule(policy) || is_named_http && policy.has_domains();
    let stands = |now: &Policy| {
        route(now, chosen).is_some()
            && (is_verified || context.route(now, chosen, None).is_some())
            && (is_read(&policy) || !is_read(now))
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
            Some(name) if is_read(&policy) => intercept::serve(context, guest, &greeting, name, server).await,
            _ => relay(Peer::plain(guest, &greeting.bytes), Peer::plain(server.await?, &[])).await,
        }
    };
    tokio::select! {
        outcome = carry => Ok(outcome?),
        () = context.revoked(stands) => Err(TrafficError::Revoked),
    }
}

async fn connect(context: &Context, address: SocketAddrV4) -> io::Result<Wire> {
    Wire::new(tokio::time::timeout(CONNECT_LIMIT, context.outside.upstream.connect_tcp(address)).await??)
}

async fn accept(handshake: impl Handshake) -> io::Result<TcpStream> {
    handshake.admit().await.ok_or_else(|| ErrorKind::TimedOut.into())
}

/// Connects while the guest's SYN is held, so that it gets a refusal as one. Gives the guest's end, then the server's.
async fn connect_first(
    context: &Context,
    handshake: impl Handshake,
    address: Option<SocketAddrV4>,
) -> Result<(Wire, Wire), TrafficError> {
    let Some(address) = address else {
        handshake.refuse(ErrorKind::PermissionDenied);
        return Err(TrafficError::Denied);
    };
    match connect(context, address).await {
        Ok(server) => Ok((Wire::new(accept(handshake).await?)?, server)),
        Err(error) => {
            handshake.refuse(error.kind());
            Err(error.into())
        }
    }
}
