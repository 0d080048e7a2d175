//! Ports and certificates. This folder knows nothing of what a request means.

mod errors;
pub mod listener;
pub mod tls;
