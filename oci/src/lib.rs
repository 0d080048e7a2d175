//! Container images from registries, archives and layout folders. Only linux/amd64 and SHA-256 are supported.

mod config;
mod credentials;
mod digest;
mod documents;
mod error;
mod fetched;
mod image;
mod layer;
mod local;
mod members;
mod mirror;
mod reference;
mod registry;
mod span;
#[cfg(test)]
mod tests;

pub use config::{Config, HealthCheck};
pub use credentials::{AwsKey, Credentials, Login, default_docker_config, docker_credentials};
pub use digest::Digest;
pub use error::{Error, ErrorKind, Result};
pub use fetched::{Fetched, Tar};
pub use image::Image;
pub use layer::Layer;
pub use members::{Member, MemberKind};
pub use mirror::Mirror;
pub use reference::Reference;
pub use registry::{Client, LastAnswer, Repository, registry_name};
