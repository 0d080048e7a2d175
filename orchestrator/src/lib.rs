//! The unprivileged heart of a node: templates, sandboxes and the VMMs that run them.
//!
//! It knows nothing of HTTP routes or of E2B's JSON, and gets everything that needs root from the daemon.

mod agent;
mod catalog;
mod daemon;
mod error;
mod http;
mod link;
mod machine;
mod node;
mod sandbox;
mod snapshot;
mod template;
mod vmm;

pub use error::{Error, Result};
pub use link::GuestStream;
pub use node::{NewSandbox, Node, Platform, Settings};
pub use sandbox::{Sandbox, SandboxInfo};
pub use snapshot::Shape;
pub use template::TemplateState;
