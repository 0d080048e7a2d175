//! The unprivileged heart of a node: templates, sandboxes, snapshots and the VMMs that run them.
//!
//! It knows nothing of HTTP routes or of E2B's JSON, and gets everything that needs root from the daemon.

mod admission;
mod agent;
mod build;
mod catalog;
mod cluster;
mod collect;
mod create;
mod cut;
mod daemon;
mod error;
mod events;
mod failures;
mod flights;
mod fsck;
mod handover;
mod http;
mod lineage;
mod link;
mod load;
mod machine;
mod manifest;
mod mounts;
mod network;
mod node;
mod outlet;
mod pool;
mod quota;
mod reclaim;
mod remote;
mod repeats;
mod room;
mod roster;
mod sandbox;
mod secrets;
mod shelf;
mod snapshots;
pub mod spans;
mod storage;
mod team;
mod template;
mod turns;
mod vmm;

pub use admission::Drained;
pub use build::{Action, BuildStep, CopyStep, Journal, Level, LogEntry, Phase, Progress, Startup};
pub use cluster::{Capacity, DeadNode, Evicted, Recovered, Roll, SharedFork};
pub use collect::{Collect, Collected, StoreStatus};
pub use create::{NewFork, NewSandbox, RequestKey};
pub use cut::{Cut, GuestLink};
pub use error::{Error, Result};
pub use events::{Event, EventKind};
pub use failures::Failure;
pub use fsck::{Area, Checked, Problem};
pub use lineage::{Place, Step, StepInfo, StepKind};
pub use link::GuestStream;
pub use load::{NodeLoad, SandboxLoad};
pub use manifest::Shape;
pub use network::Ingress;
pub use node::{Node, Platform, Settings};
pub use pool::PoolStatus;
pub use reclaim::MemoryStatus;
pub use remote::{ImageName, RegistrySettings};
pub use room::Room;
pub use roster::{Label, Position, Search};
pub use sandbox::{Lifecycle, NewSnapshot, OnTimeout, Pause, Resume, Sandbox, SandboxInfo};
pub use secrets::{PLACEHOLDER_START, SecretInfo, Secrets};
pub use storage::Durability;
pub use team::{Quota, Team};
pub use template::{
    Base, BuildInfo, BuildReport, BuildStatus, BuildUser, Files, Library, NewBuild, NewDrive, Pushed, Recipe, Sizes,
    Tag, TemplateInfo, TemplateState, template_id,
};
pub use vmm::DiskRate;
