//! The client side of the OCI distribution protocol.

mod auth;
mod challenge;
mod client;
mod download;
mod http;
mod push;
mod repository;
mod retry;

pub use client::Client;
pub(crate) use download::Download;
pub use repository::Repository;
