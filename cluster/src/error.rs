use std::io;
use std::path::PathBuf;

use crate::version::Mismatch;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the cluster's secret from {0}: {1}")]
    SecretFile(PathBuf, io::Error),
    #[error("the cluster's secret must have at least 32 characters; `openssl rand -hex 32` makes one")]
    ShortSecret,
    /// Nothing was sent, so the call can be repeated.
    #[error("the node at {0} cannot be reached: {1}")]
    Unreachable(String, io::Error),
    /// The node has refused the call without acting on it.
    #[error("cannot use the node at {0}: {1}")]
    OtherVersion(String, Mismatch),
    /// The node may have acted on the call.
    #[error("the connection to the node at {0} was cut: {1}")]
    Disconnected(String, String),
    #[error("a message from within the cluster cannot be read: {0}; run the same release on all nodes and gateways")]
    Malformed(#[from] serde_json::Error),
    #[error("cannot use Kubernetes: {0}; outside it, list the nodes with --nodes")]
    Kubernetes(#[from] Box<kube::Error>),
}
