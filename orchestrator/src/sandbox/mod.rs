//! Sandboxes: creating and forking them, the actor that owns each one, and winning their memory back.
//!
//! Callers hold a [`Sandbox`], which is a handle to an actor, and find one through the [`SandboxService`]. Nothing here
//! knows of leases or of other nodes: what a cluster adds is behind the trait [`Ownership`].

mod actor;
mod create;
mod dependencies;
mod drain;
mod failures;
mod fork;
mod handle;
mod index;
mod node_records;
mod node_vms;
mod reclaim;
mod requests;
mod service;

pub use self::actor::PausedState;
pub(crate) use self::create::Started;
pub use self::dependencies::{Claim, Dependencies, Ownership, SystemClock, Vms};
pub use self::drain::Drained;
pub use self::failures::Failure;
pub(crate) use self::failures::Failures;
pub use self::handle::Sandbox;
pub(crate) use self::index::SandboxIndex;
pub use self::index::{Label, Position, Search};
pub use self::node_records::NodeRecords;
pub use self::node_vms::NodeVms;
pub use self::requests::{NewFork, NewSandbox, NewSnapshot, Pause, Resume};
pub use self::service::SandboxService;
