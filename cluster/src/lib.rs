//! How nodes and gateways find, trust, call and choose each other. It knows nothing of E2B's API, nor of what a node does.

mod channel;
pub mod directory;
mod error;
pub mod in_flight;
mod key;
pub mod members;
mod peers;
pub mod reservations;
pub mod rpc;
pub mod schedule;
mod secret;
pub mod version;
pub mod wire;

pub use channel::Channel;
pub use error::{Error, Result};
pub use key::Key;
pub use peers::Peers;
pub use secret::Secret;
