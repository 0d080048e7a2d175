//! What nodes and gateways tell each other. A change that an older member could not read needs another [`PREFIX`].

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Key;

pub const PREFIX: &str = "/cluster/v1";
/// Marks a member's own call. A gateway removes it, and the next three, from what clients send.
pub const INTERNAL_HEADER: &str = "aenv-cluster-call";
/// The [`Key::origin`] of a create.
pub const ORIGIN_HEADER: &str = "aenv-cluster-origin";
/// The sandbox that a request is for.
pub const SANDBOX_HEADER: &str = "aenv-cluster-sandbox";
/// How many milliseconds ago the gateway heard of [`Update::Renamed`], if lately.
pub const RENAMED_HEADER: &str = "aenv-cluster-renamed";
/// On a page: the time of each item, in nanoseconds.
pub const POSITIONS_HEADER: &str = "aenv-cluster-positions";
/// On a refusal: the node's VMM or CPU cannot restore the snapshot.
pub const UNFIT_HEADER: &str = "aenv-cluster-unfit";

/// Sandboxes, vCPUs and MiB.
pub type Load = [u64; 3];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Its name in the store, which goes with its state folder.
    pub id: String,
    pub name: String,
    pub domain: String,
    /// Nodes with the same one restore each other's snapshots.
    pub fingerprint: String,
    pub cpus: u32,
    pub seats: u32,
    pub memory_mib: u64,
    /// What is available beyond its reserve.
    pub spare_mib: u64,
    /// Starts that have been asked of it, by any gateway.
    pub starting: u32,
    pub gateways: u32,
    pub is_ready: bool,
    pub is_draining: bool,
    /// It cannot reach the store.
    pub lacks_lease: bool,
}

/// A sandbox on a node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub id: String,
    pub team: String,
    pub cpus: u32,
    pub memory_mib: u32,
    pub is_paused: bool,
    /// Its node is being drained, and it will run on another in a moment.
    pub is_moving: bool,
    /// A drain has paused it, and it goes on as soon as a node has room.
    pub is_evicted: bool,
    /// It is paused, and traffic resumes it.
    pub wakes_on_traffic: bool,
    /// It needs volumes or secrets of its node.
    pub is_bound: bool,
    pub access_token: String,
    pub request: Option<Key>,
}

impl Entry {
    pub fn load(&self) -> Load {
        [1, self.cpus.into(), self.memory_mib.into()]
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    /// As the public gRPC API numbers it.
    pub kind: i32,
    pub time: Timestamp,
    pub team: String,
    pub sandbox: String,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub detail: String,
}

/// From a node to each gateway that follows it. The first ones, up to `Complete`, describe all of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Update {
    Status(Status),
    Holds {
        added: Vec<Key>,
        removed: Vec<Key>,
    },
    Sandbox(Entry),
    Gone(String),
    Complete,
    Event(Event),
    /// The name of a template or a snapshot may mean something else now.
    Renamed,
    /// To be answered with [`Reply::Seen`].
    Mark(u64),
    /// To be answered with [`Reply::Moved`].
    Move(Move),
}

/// A paused sandbox in the store, for another node to take.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Move {
    pub id: String,
    /// Without it, it stays paused.
    pub run_for_seconds: Option<u64>,
    /// Of the nodes that can restore it, if that may not be the sender's.
    pub fingerprint: Option<String>,
    /// It stays paused if its client has paused it since the drain.
    pub only_if_evicted: bool,
}

/// A gateway has no request for that moving sandbox on its way any more.
#[derive(Debug, Serialize, Deserialize)]
pub struct Cleared {
    pub sandbox: String,
    /// Tells it from the other gateways.
    pub gateway: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub id: String,
    pub address: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Seen(u64),
    Moved { id: String, failure: Option<String> },
    Peers(Vec<Peer>),
}

/// A place in a queue that one node keeps for all gateways. Its answer is a stream of the [`Load`] ahead of it, and it lasts
/// for as long as that is open.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub queue: Key,
    pub load: Load,
}

/// A sandbox or a snapshot, as a team names it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    pub team: String,
    pub id: String,
}

/// Asks a node what a team has.
#[derive(Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub team: String,
    /// Without it, the node may leave out what other nodes have put in the store.
    pub with_store: bool,
    /// What a request with this idempotency key has made is left out, as a repeat makes nothing new.
    pub except_key: Option<String>,
}

/// The capture behind a fork whose children start on several nodes. It lasts for as long as the stream that it came on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Seed {
    /// Of its record in the store.
    pub key: String,
    /// What only nodes read.
    pub parent: serde_json::Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Brood {
    pub seed: Seed,
    /// What the client has asked for, with this node's share of the count.
    pub fork: serde_json::Value,
}

/// Asks a node for its children of the fork that had an idempotency key.
#[derive(Debug, Serialize, Deserialize)]
pub struct Repeat {
    pub team: String,
    /// What only nodes read.
    pub request_key: serde_json::Value,
}

/// The nodes that have renewed their leases in the store in time, by id.
pub type Census = Vec<String>;

/// A node whose lease has run out.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Dead {
    pub id: String,
    pub name: String,
    pub last_seen: Timestamp,
}
