//! A node's side of a cluster: the port on which gateways and other nodes reach it, and what it tells them.

mod advertised;
mod drain;
mod port;
mod publisher;
mod service;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use aenv_cluster::in_flight::InFlight;
use aenv_cluster::reservations::Reservations;
use aenv_cluster::{Peers, Secret};
use aenv_orchestrator::Node;
use aenv_service::tasks::spawn_essential;
use parking_lot::Mutex;

use self::advertised::Advertised;
use self::publisher::Publisher;
use crate::arguments::Arguments;

pub struct Member {
    node: Arc<Node>,
    name: String,
    domain: String,
    peers: Arc<Peers>,
    publisher: Publisher,
    reservations: Reservations,
    advertised: Mutex<Advertised>,
    in_flight: InFlight,
    /// The number of starts that are under way.
    starting: AtomicU32,
}

/// Counts some starts as under way until it is dropped.
struct StartGuard<'a> {
    starting: &'a AtomicU32,
    count: u32,
}

impl Member {
    pub fn new(node: &Arc<Node>, secret: &Secret, domain: &str, arguments: &Arguments) -> Arc<Self> {
        let peers = Arc::new(Peers::new(node.cluster.node_id(), secret.clone()));
        node.cluster.store().share(peers.clone(), (arguments.peer_cache_mb as usize) << 20);
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = arguments.node_name.clone().unwrap_or_else(host);
        node.cluster.set_name(&name);
        let (publisher, commands) = Publisher::new();
        let member = Arc::new(Self {
            node: node.clone(),
            name,
            domain: domain.to_owned(),
            peers,
            publisher,
            reservations: Reservations::default(),
            advertised: Advertised::of(node).into(),
            in_flight: InFlight::default(),
            starting: AtomicU32::new(0),
        });
        spawn_essential("publish updates to gateways", publisher::run(member.clone(), commands));
        spawn_essential("resume evicted sandboxes", member.clone().keep_resuming());
        member
    }

    fn begin_starts(&self, count: u32) -> StartGuard<'_> {
        self.starting.fetch_add(count, Ordering::Relaxed);
        StartGuard { starting: &self.starting, count }
    }
}

impl Drop for StartGuard<'_> {
    fn drop(&mut self) {
        self.starting.fetch_sub(self.count, Ordering::Relaxed);
    }
}
