//! The client side of the OCI distribution protocol.

mod auth;
mod challenge;
mod client;
mod confinement;
mod download;
mod ecr;
mod http;
mod lookup;
mod push;
mod repository;
mod retry;

pub use client::{Client, registry_name};
pub(crate) use download::Download;
pub use lookup::LastAnswer;
pub(crate) use lookup::Lookup;
pub use repository::Repository;
