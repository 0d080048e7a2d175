//! What confines a VMM: its jail, its cgroup and its network slot. Its console output leaves the jail through a pipe.

pub mod cgroup;
pub mod console;
pub mod jail;
pub mod network;
