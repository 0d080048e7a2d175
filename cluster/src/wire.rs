//! The messages of `proto/cluster.proto`, and the headers of the requests that gateways forward to nodes.

use std::collections::BTreeMap;

use jiff::Timestamp;

pub use self::generated::watch_request::Message as GatewayMessage;
pub use self::generated::watch_response::Update;
pub use self::generated::*;

mod generated {
    tonic::include_proto!("aenv.cluster");
}

/// Marks a call of the `Node` service, as opposed to a client's request that a gateway forwards.
pub const CALL_HEADER: &str = "aenv-cluster-call";
/// On a create: its [`crate::Key::origin`].
pub const ORIGIN_HEADER: &str = "aenv-cluster-origin";
/// On a create with an idempotency key: its [`crate::Key::request`].
pub const REQUEST_HEADER: &str = "aenv-cluster-request";
/// The sandbox that a request is for.
pub const SANDBOX_HEADER: &str = "aenv-cluster-sandbox";
/// How many milliseconds ago the gateway heard of [`Update::NamesChanged`], if lately.
pub const NAMES_CHANGED_HEADER: &str = "aenv-cluster-renamed";
/// On a page: the times that order its items, in nanoseconds.
pub const SORT_TIMES_HEADER: &str = "aenv-cluster-positions";
/// On a refusal: the node's VMM or CPU cannot restore the snapshot.
pub const UNFIT_HEADER: &str = "aenv-cluster-unfit";

/// [`Resources`] as an array of sandboxes, vCPUs and MiB, so that code can treat the three alike.
pub type Load = [u64; 3];

impl From<Load> for Resources {
    fn from([sandboxes, cpus, memory_mib]: Load) -> Self {
        Self { sandboxes, cpus, memory_mib }
    }
}

impl From<Resources> for Load {
    fn from(Resources { sandboxes, cpus, memory_mib }: Resources) -> Self {
        [sandboxes, cpus, memory_mib]
    }
}

impl SandboxSummary {
    pub fn load(&self) -> Load {
        [1, self.cpus.into(), self.memory_mib.into()]
    }
}

/// A [`LifecycleEvent`] with its time decoded.
#[derive(Debug, Clone)]
pub struct Event {
    /// The number that the public gRPC API gives this kind of event.
    pub kind: i32,
    pub time: Timestamp,
    pub team: String,
    pub sandbox: String,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub detail: String,
}

impl From<Event> for LifecycleEvent {
    fn from(Event { kind, time, team, sandbox, template, metadata, detail }: Event) -> Self {
        Self { kind, unix_nanos: unix_nanos(time), team, sandbox_id: sandbox, template, metadata, detail }
    }
}

impl From<LifecycleEvent> for Event {
    fn from(LifecycleEvent { kind, unix_nanos, team, sandbox_id, template, metadata, detail }: LifecycleEvent) -> Self {
        Self { kind, time: timestamp(unix_nanos), team, sandbox: sandbox_id, template, metadata, detail }
    }
}

/// Encodes a time. One that is not between the years 1678 and 2262 becomes the nearer of those limits.
pub fn unix_nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

pub fn timestamp(unix_nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(unix_nanos.into()).expect("a timestamp has a wider range than 64 bits of nanoseconds")
}
