//! How nodes and gateways find, trust and choose each other. It knows nothing of E2B's API, nor of what a node does.

mod channel;
pub mod directory;
mod error;
mod key;
pub mod lines;
pub mod members;
mod peers;
pub mod schedule;
mod secret;
pub mod wire;

pub use channel::Channel;
pub use error::{Error, Result};
pub use key::Key;
pub use peers::Peers;
pub use secret::Secret;
