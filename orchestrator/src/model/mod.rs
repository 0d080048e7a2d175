//! The plain data that all other folders share: records, ids, events and errors. Nothing here does any I/O.

mod checkpoint;
mod disconnect;
mod errors;
mod events;
mod ids;
mod ingress;
mod manifest;
mod record_keys;
mod recovery;
mod request_key;
#[cfg(test)]
pub mod samples;
mod sandbox_info;
pub mod spans;
mod team;

pub use self::checkpoint::{Checkpoint, CheckpointKind, LineagePosition};
pub use self::disconnect::Disconnect;
pub use self::errors::{
    CapacityError, ClusterError, DaemonError, Error, ErrorKind, Result, SandboxError, SecretError, SnapshotError,
    StorageError, TemplateError, VmError,
};
pub(crate) use self::events::BACKLOG;
pub use self::events::{Event, EventKind};
pub use self::ids::{CheckpointId, NodeId, SandboxId, VmId, is_random_id, random_id};
pub use self::ingress::Ingress;
pub use self::manifest::{Bundle, Drive, Manifest, Memory, VmSize};
pub use self::record_keys::{
    CLAIMS, NAMES, SANDBOXES, SNAPSHOTS, TEMPLATES, claim_key, name_key, pause_key, snapshot_key,
};
pub(crate) use self::recovery::check_recoverable;
pub use self::recovery::{Evicted, LastPause};
pub use self::request_key::RequestKey;
pub use self::sandbox_info::{Lifecycle, OnTimeout, SandboxInfo};
pub(crate) use self::sandbox_info::{RecordedState, Sessions, later, time_between};
pub use self::spans::OPERATION;
pub(crate) use self::spans::stage;
pub use self::team::{Quota, Team};
