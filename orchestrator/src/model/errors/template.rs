//! Why a template cannot be found, built or used.

use super::ErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("template '{name}' does not exist, nor does a snapshot of that name; `aenv template ls` lists them all")]
    NotFound { name: String },
    /// Harbor takes the words "does not exist" to mean that a build is still to come.
    #[error("template '{name}' does not exist with that tag; its tags are: {tags}")]
    TagNotFound { name: String, tags: String },
    #[error("build {0} does not exist; start one with POST /v3/templates")]
    BuildNotFound(String),
    #[error("build {0} has been started already")]
    BuildStarted(String),
    #[error("the disk must have at least {0} MiB for this image or template; ask for that, or for no size")]
    DiskTooSmall(u32),
    #[error("the files with hash {0} have not been uploaded; upload them before starting the build")]
    NoFiles(String),
    #[error("{what} {outcome}{}", if output.is_empty() { String::new() } else { format!("; its output ends with:\n{output}") })]
    CommandFailed { what: String, outcome: String, output: String },
    #[error("template '{name}' is not ready yet ({step}); try again shortly")]
    Building { name: String, step: String },
    #[error("template '{name}' could not be built: {cause}")]
    BuildFailed { name: String, cause: String },
    #[error("'{0}' is a template, which comes from the node's images folder; change or remove it there")]
    BuiltIn(String),
    #[error("only the operator pushes with the node's logins; give imageRegistry")]
    NeedsLogin,
    #[error("the Dockerfile, {0}")]
    Dockerfile(#[from] aenv_dockerfile::Refusal),
    #[error(transparent)]
    Context(#[from] aenv_dockerfile::context::Error),
    #[error("line {line} of the Dockerfile requires the secret {id:?}; give it, as with `aenv build --secret`")]
    NoSecret { line: usize, id: String },
    #[error("the download from {host} failed: {cause}")]
    Download { host: String, cause: String },
}

impl TemplateError {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::DiskTooSmall(_) | Self::NoFiles(_) | Self::CommandFailed { .. } => ErrorKind::Invalid,
            Self::Dockerfile(_) | Self::Context(_) | Self::NoSecret { .. } | Self::Download { .. } => {
                ErrorKind::Invalid
            }
            Self::BuildNotFound(_) | Self::TagNotFound { .. } | Self::NotFound { .. } => ErrorKind::NotFound,
            Self::BuiltIn(_) | Self::BuildStarted(_) => ErrorKind::Conflict,
            Self::NeedsLogin => ErrorKind::Forbidden,
            Self::Building { .. } => ErrorKind::Unavailable,
            Self::BuildFailed { .. } => ErrorKind::Internal,
        }
    }
}
