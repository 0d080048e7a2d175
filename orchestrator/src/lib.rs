//! The unprivileged heart of a node: templates, sandboxes, snapshots and the VMMs that run them.
//!
//! It knows nothing of HTTP routes or of E2B's JSON, and gets everything that needs root from the daemon.

mod agent;
mod catalog;
mod create;
mod daemon;
mod error;
mod http;
mod lineage;
mod link;
mod machine;
mod manifest;
mod node;
mod sandbox;
mod storage;
mod template;
mod vmm;

pub use create::NewSandbox;
pub use error::{Error, Result};
pub use lineage::{Place, Step, StepInfo, StepKind};
pub use link::GuestStream;
pub use manifest::Shape;
pub use node::{Node, Platform, Settings};
pub use sandbox::{Lifecycle, NewSnapshot, OnTimeout, Pause, Resume, Sandbox, SandboxInfo};
pub use storage::Durability;
pub use template::TemplateState;
