//! What can go wrong in a node.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::team::Team;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("template '{name}' does not exist, nor does a snapshot of that name; `aenv template ls` lists them all")]
    UnknownTemplate { name: String },
    /// Harbor takes the words "does not exist" to mean that a build is still to come.
    #[error("template '{name}' does not exist with that tag; its tags are: {tags}")]
    UnknownTag { name: String, tags: String },
    #[error("build {0} does not exist; start one with POST /v3/templates")]
    UnknownBuild(String),
    #[error("build {0} has been started already")]
    BuildStarted(String),
    #[error("{what} must be {rule}")]
    Invalid { what: &'static str, rule: &'static str },
    #[error("the disk must have at least {0} MiB for this image or template; ask for that, or for no size")]
    DiskTooSmall(u32),
    #[error("the files with hash {0} have not been uploaded; upload them before starting the build")]
    NoFiles(String),
    #[error("{what} {outcome}{}", if output.is_empty() { String::new() } else { format!("; its output ends with:\n{output}") })]
    CommandFailed { what: String, outcome: String, output: String },
    #[error("{what} failed: {cause}")]
    Within { what: String, cause: Box<Error> },
    /// The outcome of work that several callers waited for.
    #[error(transparent)]
    Shared(Arc<Error>),
    #[error("template '{name}' is not ready yet ({step}); try again shortly")]
    TemplateBuilding { name: String, step: String },
    #[error("template '{name}' could not be built: {cause}")]
    TemplateFailed { name: String, cause: String },
    #[error("{what} must be {available}, as in the snapshot; only a template or an image can start in another size")]
    OtherSize { what: &'static str, available: u32 },
    /// `ended` says why, for a sandbox that neither was killed nor timed out.
    #[error("sandbox {id} was not found{}", ended.as_ref().map(|cause| format!(": it ended because {cause}")).unwrap_or_default())]
    UnknownSandbox { id: String, ended: Option<String> },
    /// SDKs tell by the words "was not found" that a sandbox does not run.
    #[error("sandbox {0} was not found running: it is paused; connect to it to resume it")]
    Paused(String),
    #[error("sandbox {0} is running already")]
    Running(String),
    #[error(
        "sandbox {0} was paused with its memory, so its disk alone may lack writes; resume it first, or keep the memory"
    )]
    DiskNotSynced(String),
    #[error("the session is over, as the sandbox has been paused since, or resumed for good")]
    NoSessions,
    #[error("snapshot '{0}' was not found")]
    UnknownSnapshot(String),
    #[error("'{0}' is taken by a template or a snapshot; choose another name")]
    NameTaken(String),
    #[error("'{0}' is a template, which comes from the node's images folder; change or remove it there")]
    BuiltIn(String),
    #[error(
        "the snapshot has other CPUs, memory, disk size or drives than the sandbox; create a sandbox from it instead"
    )]
    SnapshotOfOtherSize,
    #[error("part of the saved state is lost, to a power cut before it was on disk or to a failing disk; delete it")]
    Lost,
    /// The VMM or the CPU is not the one that took a snapshot.
    #[error("{0}")]
    Unfit(String),
    #[error("{done}, but is not on disk yet: {cause}")]
    NotOnDisk { done: String, cause: Box<Error> },
    #[error("{done}, but is not in the store yet, and will follow: {cause}")]
    NotInStore { done: String, cause: Box<Error> },
    #[error("the sandbox is in the store, which must answer so that no two nodes resume it: {0}")]
    Unclaimed(Box<Error>),
    #[error("the guest's agent does not answer ({0}); a pause or snapshot with memory does not need it")]
    Unresponsive(Box<Error>),
    #[error("{0}")]
    DiskFull(String),
    /// Trying again shortly will do.
    #[error("{0}")]
    Busy(String),
    #[error("the maximum number of concurrent sandboxes ({0}) is reached; kill or pause one, or raise --max-sandboxes")]
    Full(usize),
    /// Harbor queues on the same first words.
    #[error(
        "the maximum number of concurrent sandboxes is reached for now: the host has {available} MiB of memory left, \
         and keeps {reserve}; kill or pause one, or lower --reserve-mb"
    )]
    ShortOfMemory { available: u64, reserve: u64 },
    #[error(
        "the maximum number of concurrent sandboxes is reached for team {team}, whose quota of {what} is {most}; \
         kill or pause one, or ask the operator for more"
    )]
    TeamFull { team: Team, what: &'static str, most: u64 },
    #[error(
        "that would take team {team} over its quota of {what}, which is {most}; use less, or ask the operator for more"
    )]
    OverQuota { team: Team, what: &'static str, most: u64 },
    #[error("only the operator pushes with the node's logins; give imageRegistry")]
    NeedsLogin,
    #[error("this node has lost touch with the store, so another may be taking the sandbox over; try again shortly")]
    Unleased,
    #[error("sandbox {0} is not lost; only one that has failed, or whose node has died, is recovered")]
    NotLost(String),
    #[error("sandbox {0} had no snapshot in the store when it was lost; create a new one")]
    Unrecoverable(String),
    #[error(
        "sandbox {0} has opted out of recovery with the metadata aenv.recoverable; create a new one from a snapshot"
    )]
    OptedOut(String),
    #[error("the sandbox's volume '{0}' is on another node, or has been deleted; it runs only where that volume is")]
    VolumeElsewhere(String),
    #[error("volumeMounts: the volume '{0}' was not found, as it has just been deleted")]
    VolumeDeleted(String),
    #[error("this node is being drained; use another, or run `aenv node reopen`")]
    Draining,
    #[error(transparent)]
    Policy(#[from] aenv_egress::InvalidPolicy),
    #[error(transparent)]
    Volumes(#[from] aenv_volumes::Error),
    #[error("secret '{0}' was not found")]
    UnknownSecret(String),
    #[error("a secret named '{0}' exists already; update it, or choose another name")]
    SecretExists(String),
    #[error("{0} stands for no secret of this node; create the secret first (identity tokens are not supported)")]
    UnknownPlaceholder(String),
    #[error("the idempotency key has been used for another request, which made {0}")]
    KeyReused(String),
    #[error("this child did not start at the first request with that idempotency key, or has ended since")]
    ChildGone,
    #[error("the sandbox is running, but the port is not open: nothing listens on {0}")]
    PortClosed(u16),
    #[error("cannot connect to port {port} of the guest: {source}")]
    Connect { port: u16, source: io::Error },

    #[error("uvm-ublk-daemon does not answer ({0}); start it")]
    DaemonAway(String),
    #[error("uvm-ublk-daemon failed: {0}")]
    Daemon(String),
    #[error("the VMM failed at {step}: {cause}")]
    Vmm { step: String, cause: String },
    #[error("the guest agent failed at {step}: {cause}")]
    Agent { step: &'static str, cause: String },
    /// The agent answered, with this reason.
    #[error("{cause}")]
    Refused { step: &'static str, cause: String },
    #[error("the node hit a bug of its own, which its log has more about: {0}")]
    Panicked(String),
    /// The manual of the first release quotes these words, so a program may look for them.
    #[error("the machine stopped")]
    Stopped,
    #[error("its VM is gone: the host lost power or was restarted, or its VMM ended while the daemon was away")]
    Vanished,
    #[error("the VM took more than {0:?}; the host may be overloaded, or the guest's agent stuck")]
    TooSlow(Duration),
    /// Damaged or full storage, or a lack of memory, as the daemon reported it.
    #[error("{0}")]
    Storage(String),
    #[error("{cause}; its console ends with:\n{console}")]
    WithConsole { cause: Box<Error>, console: String },

    #[error(transparent)]
    Image(#[from] aenv_oci::Error),
    #[error(transparent)]
    Store(#[from] aenv_store::Error),
    #[error("the store did not answer within {0:?}")]
    StoreSilent(Duration),
    #[error("the store's record {key} cannot be read: {cause}; if a later release wrote it, upgrade aenv")]
    StoreRecord { key: String, cause: String },
    #[error(
        "this node's data is in the store that was at {0}, and --store leads to another; \
         mount that one or copy all of it there, or start with empty state folders"
    )]
    OtherStore(String),
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
    #[error("cannot open {path}: {source}")]
    Folder { path: PathBuf, source: io::Error },
    #[error("another aenv-server is using {0}; stop it first")]
    AlreadyRunning(PathBuf),
    #[error("the catalog failed: {0}")]
    Catalog(rusqlite::Error),
    #[error("cannot sync the catalog: {0}")]
    CatalogSync(io::Error),
    #[error("the catalog holds a record that cannot be read: {0}")]
    CatalogRecord(#[from] serde_json::Error),
    #[error("the catalog has format {0}, which is from a later release; upgrade aenv")]
    CatalogVersion(u32),
}

impl Error {
    /// What the errors that only add to another come down to.
    pub fn root(&self) -> &Self {
        match self {
            Self::Shared(cause) => cause.root(),
            Self::Within { cause, .. } => cause.root(),
            _ => self,
        }
    }

    /// Returns the message without what a guest has said or was told to run, because that may hold a user's secrets.
    pub fn for_log(&self) -> String {
        match self.root() {
            Self::WithConsole { cause, .. } => cause.for_log(),
            Self::Agent { step, .. } | Self::Refused { step, .. } => format!("the guest agent failed at {step}"),
            Self::Unresponsive(_) => "the guest's agent does not answer".to_owned(),
            Self::CommandFailed { outcome, .. } => format!("a command {outcome}"),
            other => other.to_string(),
        }
    }

    pub(crate) fn within(what: impl Into<String>) -> impl FnOnce(Self) -> Self {
        |cause| match cause {
            Self::CommandFailed { .. } => cause,
            _ => Self::Within { what: what.into(), cause: cause.into() },
        }
    }

    pub(crate) fn io(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { action, source }
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        // Only a status that was made on this side, from a broken connection, has a source.
        let make = match status.code() {
            _ if std::error::Error::source(&status).is_some() => Self::DaemonAway,
            tonic::Code::ResourceExhausted => Self::DiskFull,
            tonic::Code::FailedPrecondition => Self::Unfit,
            tonic::Code::Aborted => Self::Busy,
            _ => Self::Daemon,
        };
        make(status.message().to_owned())
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(rusqlite::ErrorCode::DiskFull) => {
                Self::DiskFull("the disk that holds the catalog is full; free some of it".to_owned())
            }
            _ => Self::Catalog(error),
        }
    }
}
