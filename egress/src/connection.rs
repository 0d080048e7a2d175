//! What becomes of one TCP connection: it is refused, served here, relayed or intercepted.

use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::{VOLUMES_ADDRESS, VOLUMES_PORT};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::gateway::Context;
use crate::greeting::Greeting;
use crate::policy::Policy;
use crate::tcp::Knock;
use crate::{dns, intercept};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
const BUFFER_BYTES: usize = 32 << 10;
/// On these a client says whom it wants. A domain opens no others, where it would open all who share its address.
const WEB_PORTS: [u16; 2] = [80, 443];
/// A guest's agent makes up to eight for all its mounts. Each may hold some MiB of the server's memory.
pub const MAX_VOLUME_CONNECTIONS: usize = 16;

/// Resets its connection unless it is told that all went well. An orderly close would let a part pass for the whole.
pub struct Stream(pub TcpStream);

impl Stream {
    fn new(stream: TcpStream) -> io::Result<Self> {
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        Ok(Self(stream))
    }

    pub fn orderly(&self) -> io::Result<()> {
        Ok(rustix::net::sockopt::set_socket_linger(&self.0, None)?)
    }
}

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
        if let Some(guest) = knock.admit().await {
            let _ = by_name(context, guest, asked).await;
        }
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
    let upstream = match connect(context.route(&policy, asked, None)).await {
        Ok(upstream) => upstream,
        Err(error) => {
            knock.refuse(error.kind());
            return Ok(());
        }
    };
    let guest = Stream::new(knock.admit().await.ok_or(ErrorKind::TimedOut)?)?;
    // Nobody has read whom it is for, so a change that makes names count ends it.
    let stands = |now: &Policy| {
        context.route(now, asked, None).is_some()
            && (now.allows_address(*asked.ip()) || !goes_by_name(context, now, asked))
    };
    tokio::select! {
        outcome = relay(guest, upstream) => outcome,
        () = context.revoked(stands) => Ok(()),
    }
}

async fn by_name(context: &Arc<Context>, guest: TcpStream, asked: SocketAddrV4) -> io::Result<()> {
    let mut guest = Stream::new(guest)?;
    let greeting = Greeting::read(&mut guest.0).await?;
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
    let carry = async {
        match (&name, route(&policy, chosen)) {
            (Some(name), Some(address)) if is_read(&policy) => {
                intercept::serve(context.clone(), guest, greeting, name.clone(), address).await
            }
            (_, address) => {
                let mut upstream = connect(address).await?;
                upstream.0.write_all(&greeting.bytes).await?;
                relay(guest, upstream).await
            }
        }
    };
    tokio::select! {
        outcome = carry => outcome,
        () = context.revoked(stands) => Ok(()),
    }
}

pub async fn connect(address: Option<SocketAddrV4>) -> io::Result<Stream> {
    let connecting = TcpStream::connect(address.ok_or(ErrorKind::PermissionDenied)?);
    let stream = tokio::time::timeout(CONNECT_LIMIT, connecting).await??;
    stream.set_nodelay(true)?;
    Stream::new(stream)
}

async fn relay(mut guest: Stream, mut upstream: Stream) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(&mut guest.0, &mut upstream.0, BUFFER_BYTES, BUFFER_BYTES).await?;
    guest.orderly().and(upstream.orderly())
}
