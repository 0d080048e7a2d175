//! The front ends, through which the kernel passes a VMM's reads and writes to the daemon's storage.

pub mod fuse;
pub mod page_cache;
pub mod ublk;
