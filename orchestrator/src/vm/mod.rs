//! One VM: starting and capturing it, driving its VMM, speaking to its guest agent, and joining it to the network.
//!
//! Nothing here knows of templates, or of a sandbox's lifecycle.

mod agent;
mod capture_queue;
mod connector;
mod egress;
mod http;
mod instance;
mod mounts;
mod vmm;

pub use self::agent::Agent;
pub use self::connector::{GuestConnector, GuestStream};
pub use self::egress::EgressPort;
pub use self::instance::{Capture, CaptureTurn, Restored, Start, Vm, VmContext, explain, printable};
pub use self::mounts::VolumeMounter;
pub use self::vmm::DiskRate;
