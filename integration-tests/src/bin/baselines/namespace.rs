//! Moves this thread between network namespaces, to reach guests without the node.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::Result;
use rustix::thread::{UnshareFlags, move_into_link_name_space};

/// The thread goes back when this is dropped, so that it can still reach the node after a failure.
pub struct Visit {
    home: File,
}

impl Visit {
    pub fn to(namespace: &File) -> Result<Self> {
        let visit = Self::from_here()?;
        move_into_link_name_space(namespace.as_fd(), None)?;
        Ok(visit)
    }

    pub fn new_network() -> Result<Self> {
        let visit = Self::from_here()?;
        // SAFETY: the flag concerns the network alone; descriptors stay shared with the other threads.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET)? };
        Ok(visit)
    }

    fn from_here() -> Result<Self> {
        Ok(Self { home: File::open("/proc/thread-self/ns/net")? })
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        move_into_link_name_space(self.home.as_fd(), None).expect("a thread can enter the namespace that it left");
    }
}
