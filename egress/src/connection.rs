//! What becomes of one TCP connection: it is refused, served here, relayed or intercepted.

use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::{VOLUMES_ADDRESS, VOLUMES_PORT};
use futures_util::future::OptionFuture;
use rustix::net::sockopt;
use tokio::net::TcpStream;

use crate::gateway::Context;
use crate::greeting::Greeting;
use crate::policy::Policy;
use crate::relay::{Peer, relay};
use crate::tcp::Knock;
use crate::wire::Wire;
use crate::{dns, intercept};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// A guest's own keepalive probes end in its slot. These keep a silent connection in the tables of NAT gateways, and find
/// a server that has vanished, after about as long as Linux repeats unanswered data.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const KEEPALIVE_PROBES: u32 = 14;
/// On these a client says whom it wants. A domain opens no others, where it would open all who share its address.
const WEB_PORTS: [u16; 2] = [80, 443];
/// A guest's agent makes up to eight for all its mounts. Each may hold some MiB of the server's memory.
pub const MAX_VOLUME_CONNECTIONS: usize = 16;

pub async fn carry(context: &Arc<Context>, knock: Knock) {
    let (asked, policy) = (knock.destination(), context.policy());
    if asked == SocketAddrV4::new(VOLUMES_ADDRESS, VOLUMES_PORT) {
        let (Some(serve), Ok(_room)) = (&context.access.volumes, context.volume_connections.try_acquire()) else {
            return knock.refuse(ErrorKind::PermissionDenied);
        };
        if let Some(guest) = knock.admit().await {
            serve(guest).await;
        }
    } else if dns::is_ours(&policy, asked) {
        if let Some(guest) = knock.admit().await {
            let _ = dns::serve(context, guest).await;
        }
    } else if goes_by_name(context, &policy, asked) {
        let _ = by_name(context, knock).await;
    } else {
        let _ = by_address(context, knock).await;
    }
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

impl Context {
    /// Where `asked` really is, if it is allowed by its address or by `name`.
    pub fn route(&self, policy: &Policy, asked: SocketAddrV4, name: Option<&str>) -> Option<SocketAddrV4> {
        let destination = self.outside.services.destination(asked)?;
        policy.allows(*destination.address.ip(), destination.service.or(name)).then_some(destination.address)
    }
}

async fn by_address(context: &Context, knock: Knock) -> io::Result<()> {
    let (asked, policy) = (knock.destination(), context.policy());
    let (guest, server) = connect_first(knock, context.route(&policy, asked, None)).await?;
    // Nobody has read whom it is for, so a change that makes names count ends it.
    let stands = |now: &Policy| {
        context.route(now, asked, None).is_some()
            && (now.allows_address(*asked.ip()) || !goes_by_name(context, now, asked))
    };
    tokio::select! {
        outcome = relay(Peer::plain(guest, &[]), Peer::plain(server, &[])) => outcome,
        () = context.revoked(stands) => Ok(()),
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

async fn by_name(context: &Context, knock: Knock) -> io::Result<()> {
    let asked = knock.destination();
    let likely = likely_route(context, &context.policy(), asked);
    let (mut guest, early) = match likely {
        Some(_) => connect_first(knock, likely).await.map(|(guest, server)| (guest, Some(server)))?,
        None => (admit(knock).await?, None),
    };
    let mut greeting = Greeting::default();
    let may_stand = |now: &Policy| goes_by_name(context, now, asked) || context.route(now, asked, None).is_some();
    tokio::select! {
        biased;
        read = greeting.read(&mut guest) => read?,
        // In some protocols the server speaks first. Those name no host.
        Some(()) = OptionFuture::from(early.as_ref().map(Wire::spoken)) => {}
        () = context.revoked(may_stand) => return Ok(()),
    }
    let (policy, name) = (context.policy(), greeting.host.clone());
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
    let chosen = chosen.ok_or(ErrorKind::PermissionDenied)?;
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
            None => connect(address).await,
        }
    };
    let carry = async {
        match &name {
            Some(name) if is_read(&policy) => intercept::serve(context, guest, &greeting, name, server).await,
            _ => relay(Peer::plain(guest, &greeting.bytes), Peer::plain(server.await?, &[])).await,
        }
    };
    tokio::select! {
        outcome = carry => outcome,
        () = context.revoked(stands) => Ok(()),
    }
}

async fn connect(address: Option<SocketAddrV4>) -> io::Result<Wire> {
    let connecting = TcpStream::connect(address.ok_or(ErrorKind::PermissionDenied)?);
    let stream = tokio::time::timeout(CONNECT_LIMIT, connecting).await??;
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
    Wire::new(stream)
}

async fn admit(knock: Knock) -> io::Result<Wire> {
    Wire::new(knock.admit().await.ok_or(ErrorKind::TimedOut)?)
}

/// Connects while the guest's SYN is held, so that it gets a refusal as one. Gives the guest's end, then the server's.
async fn connect_first(knock: Knock, address: Option<SocketAddrV4>) -> io::Result<(Wire, Wire)> {
    match connect(address).await {
        Ok(server) => Ok((admit(knock).await?, server)),
        Err(error) => {
            knock.refuse(error.kind());
            Err(error)
        }
    }
}
