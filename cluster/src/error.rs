use std::io;
use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read the cluster's secret from {0}: {1}")]
    SecretFile(PathBuf, io::Error),
    #[error("the cluster's secret must have at least 32 characters; `openssl rand -hex 32` makes one")]
    ShortSecret,
    /// Nothing was sent.
    #[error("the node at {0} cannot be reached: {1}")]
    Unreachable(String, io::Error),
    /// It may have acted.
    #[error("the connection to the node at {0} was cut: {1}")]
    Cut(String, String),
    #[error("a message from within the cluster cannot be read: {0}; run releases there that are at most one apart")]
    Garbled(#[from] serde_json::Error),
    #[error("cannot use Kubernetes: {0}; outside it, list the nodes with --nodes")]
    Kubernetes(#[from] Box<kube::Error>),
}
