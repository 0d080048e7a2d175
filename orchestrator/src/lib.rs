//! The unprivileged heart of a node: templates, sandboxes, snapshots and the VMMs that run them.
//!
//! It knows nothing of HTTP routes or of E2B's JSON, and gets everything that needs root from the daemon.
//! [`Node::open`] builds the services. Each folder may import only those below it in this list, which a test enforces:
//!
//! | Folder | Owns |
//! |---|---|
//! | `node` | Wiring, monitoring, garbage collection and fsck |
//! | `cluster` | Leases, claims on pauses, and recovery |
//! | `sandbox` | The actor of each sandbox, creates, forks, draining and reclaiming memory |
//! | `snapshots` | What the name of a snapshot or a template stands for |
//! | `templates` | Templates, their tags and their builds |
//! | `capacity` | Admission, quotas, the start queue and the warm pool |
//! | `vm` | One VM, its VMM, its guest agent and its egress |
//! | `secrets`, `storage` | Secret values; manifests, blobs, the lineage and shared records |
//! | `catalog`, `daemon`, `concurrency` | SQLite; the daemon's client; locks and pins |
//! | `model` | Plain data |
//!
//! An async function is compiled again in each crate that awaits it. The few that lead to most of this crate's code,
//! such as [`Node::open`], therefore return a boxed future, which is compiled only here.

mod capacity;
mod catalog;
mod cluster;
mod concurrency;
mod daemon;
mod model;
mod node;
mod sandbox;
mod secrets;
mod snapshots;
mod storage;
mod templates;
mod vm;

pub use capacity::{Admission, MemoryPressure, PoolStatus};
pub use cluster::{ClusterService, DeadNode, LeaseRecord, Recovered, SharedFork};
pub use model::{
    CapacityError, Checkpoint, CheckpointId, CheckpointKind, ClusterError, DaemonError, Disconnect, Error, ErrorKind,
    Event, EventKind, Evicted, Ingress, Lifecycle, LineagePosition, NodeId, OnTimeout, Quota, RequestKey, Result,
    SandboxError, SandboxId, SandboxInfo, SecretError, SnapshotError, StorageError, Team, TemplateError, VmError,
    VmSize, spans,
};
pub use node::{
    Area, Capacity, Checked, Collect, Collected, Maintenance, MemoryStatus, Monitor, Node, NodeLoad, Platform, Problem,
    SandboxLoad, Settings, StoreStatus, VolumeService,
};
pub use sandbox::{
    Drained, Failure, Label, NewFork, NewSandbox, NewSnapshot, Pause, Position, Resume, Sandbox, SandboxService, Search,
};
pub use secrets::{PLACEHOLDER_START, SecretInfo, Secrets};
pub use snapshots::SnapshotService;
pub use storage::{CheckpointInfo, Durability, ImageName, RegistrySettings};
pub use templates::{
    Action, Base, BuildInfo, BuildLog, BuildReport, BuildStatus, BuildStep, BuildUser, CopyOrigin, CopyStep, Files,
    FromDockerfile, Level, LogEntry, NewBuild, NewDrive, Phase, Progress, Pushed, Recipe, RunStep, Sizes, Startup, Tag,
    TemplateInfo, TemplateService, TemplateState, likely_template_id, template_id,
};
pub use vm::{DiskRate, GuestConnector, GuestStream};

#[test]
fn folders_import_in_one_direction() {
    let order: [&[&str]; 10] = [
        &["node"],
        &["cluster"],
        &["sandbox"],
        &["snapshots"],
        &["templates"],
        &["capacity"],
        &["vm"],
        &["secrets", "storage"],
        &["catalog", "daemon", "concurrency"],
        &["model"],
    ];
    assert_eq!(aenv_service::imports::violations(concat!(env!("CARGO_MANIFEST_DIR"), "/src"), &order), [""; 0]);
}
