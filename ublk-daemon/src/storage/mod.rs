//! The data of VMs: immutable blobs, the cache for those that are remote, and the drives and memory images made of them.

pub mod cache;
pub mod drive;
pub mod fault_domain;
pub mod memory;
mod panics;
pub mod store;
