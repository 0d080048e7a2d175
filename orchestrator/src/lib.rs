//! The unprivileged heart of a node: templates, sandboxes, snapshots and the VMMs that run them.
//!
//! It knows nothing of HTTP routes or of E2B's JSON, and gets everything that needs root from the daemon.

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

pub use capacity::{Drained, MemoryPressure, PoolStatus};
pub use cluster::{Capacity, DeadNode, LeaseRecord, Recovered, SharedFork};
pub use model::{
    Checkpoint, CheckpointKind, Disconnect, Error, Event, EventKind, Evicted, Ingress, Lifecycle, LineagePosition,
    OnTimeout, Quota, RequestKey, Result, SandboxInfo, Team, VmSize, spans,
};
pub use node::{
    Area, Checked, Collect, Collected, Node, NodeLoad, Platform, Problem, SandboxLoad, Settings, StoreStatus,
};
pub use sandbox::{
    Failure, Label, MemoryStatus, NewFork, NewSandbox, NewSnapshot, Pause, Position, Resume, Sandbox, Search,
};
pub use secrets::{PLACEHOLDER_START, SecretInfo, Secrets};
pub use storage::{CheckpointInfo, Durability, ImageName, RegistrySettings};
pub use templates::{
    Action, Base, BuildInfo, BuildLog, BuildReport, BuildStatus, BuildStep, BuildUser, CopyStep, Files, Level,
    LogEntry, NewBuild, NewDrive, Phase, Progress, Pushed, Recipe, Sizes, Startup, Tag, TemplateInfo, TemplateService,
    TemplateState, template_id,
};
pub use vm::{DiskRate, GuestConnector, GuestStream};
