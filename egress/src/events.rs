//! What a router reports about its guest's traffic.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use crate::resolver::LookupError;

/// Receives the events of one router. A guest can cause them at any rate, so a sink must not block, and must bound
/// what it keeps.
pub trait EventSink: Send + Sync {
    fn record(&self, event: Event);
}

/// Each `destination` is the address that the guest used, which for a named service is not the real one.
#[derive(Debug)]
pub enum Event {
    /// A name was resolved for the guest, or was not.
    Lookup { name: String, outcome: Result<Vec<Ipv4Addr>, LookupError> },
    /// A TCP connection was refused or has ended. One that is cut off with its router gives no event.
    Connection {
        destination: SocketAddrV4,
        /// The host that the guest named, if the policy made the router read it.
        host: Option<String>,
        outcome: Result<(), TrafficError>,
    },
    /// The router answered an HTTP request itself, instead of passing it on.
    RequestRefused { host: String, status: u16, reason: String },
    /// A UDP datagram was not sent.
    DatagramRefused { destination: SocketAddrV4, cause: TrafficError },
}

#[derive(Debug, thiserror::Error)]
pub enum TrafficError {
    #[error("the sandbox's policy or the node does not allow the destination")]
    Denied,
    #[error("a change of the sandbox's policy has ended the connection")]
    Revoked,
    #[error("the sandbox already has {0} connections of this kind; close some")]
    TooManyConnections(usize),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The default sink. It logs at the debug level, so that a guest cannot fill the log of a production node.
pub struct DebugLog;

impl EventSink for DebugLog {
    fn record(&self, event: Event) {
        tracing::debug!("egress: {event:?}");
    }
}
