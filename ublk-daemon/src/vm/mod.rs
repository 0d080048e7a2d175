//! The VMs of a node, from their start to their removal.

mod assemble;
mod capture;
mod context;
mod instance;
pub mod maintenance;
mod manager;
mod prepared;
pub mod record;
mod recovery;

pub use self::context::Site;
pub use self::instance::Machine;
pub use self::manager::Node;
pub use self::recovery::teardown;
