//! Carries a guest's traffic to the outside, as far as its policy allows.
//!
//! A slot's default route leads into a tun device, which a [`Router`] reads. For each connection that is allowed it
//! opens an ordinary socket on the host. So no packet of a guest's ever reaches a real network, nothing here needs a
//! privilege, and the host's routes and firewall stay as they are.
//!
//! A router gets addresses from a [`Resolver`], opens sockets through an [`Upstream`], and reports to an [`EventSink`].
//! Each has a default for a real node, and tests replace all three.

mod authority;
mod certificates;
mod closed;
mod connection;
mod context;
mod dns;
mod events;
mod exchange;
mod fragments;
mod http;
mod intercept;
mod names;
mod outside;
mod packet;
mod policy;
mod preamble;
mod rate_limit;
mod relay;
mod reports;
mod resolver;
mod router;
mod services;
mod socket;
mod tcp;
mod tun;
mod udp;
mod upstream;

pub use self::authority::{Authority, with_defaults};
pub use self::closed::{AddressRange, Closed, InvalidRange};
pub use self::context::{Access, VolumeServer};
pub use self::events::{Event, EventSink, TrafficError};
pub use self::outside::{Outside, Provider};
pub use self::policy::{Domain, Headers, InvalidPolicy, Policy, Target};
pub use self::reports::Reports;
pub use self::resolver::{LookupError, Resolver};
pub use self::router::Router;
pub use self::services::{InvalidService, Service, Services};
pub use self::upstream::Upstream;

#[test]
fn modules_import_in_one_direction() {
    let order: &[&[&str]] = &[
        &["router"],
        &["connection", "udp"],
        &["dns", "intercept", "tcp"],
        &["context", "exchange", "preamble"],
        &["outside", "http", "events"],
        &["certificates", "services", "upstream", "relay", "fragments"],
        &["authority", "closed", "rate_limit", "names", "packet", "policy", "reports", "resolver", "tun", "socket"],
    ];
    assert_eq!(aenv_service::imports::violations(concat!(env!("CARGO_MANIFEST_DIR"), "/src"), order), [""; 0]);
}
