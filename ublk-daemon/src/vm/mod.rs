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

pub use self::capture::capture_space;
pub use self::context::VmContext;
pub use self::instance::Vm;
pub use self::manager::VmManager;
pub use self::recovery::teardown;
