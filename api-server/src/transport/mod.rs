//! Ports and certificates. This folder knows nothing of what a request means.

pub mod listener;
pub mod tls;
