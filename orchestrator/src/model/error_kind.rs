//! What an error means to the caller.

use super::error::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong as it stands.
    Invalid,
    NotFound,
    /// The request does not fit the present state of what it names.
    Conflict,
    /// What the request needs is lost for good.
    Gone,
    Forbidden,
    /// The node or the team has no room now, but will when a sandbox ends.
    Full,
    /// Nothing has changed, and the same request may work shortly.
    Unavailable,
    /// The guest's agent has failed or refused.
    GuestFailed,
    /// The request may or may not have taken effect.
    TimedOut,
    DiskFull,
    Internal,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Shared(cause) => cause.kind(),
            Self::Within { cause, .. } => cause.kind(),
            Self::WithConsole { cause, .. } if matches!(**cause, Self::Agent { .. } | Self::TooSlow(_)) => cause.kind(),
            Self::NotOnDisk { cause, .. } if matches!(**cause, Self::DiskFull(_)) => ErrorKind::DiskFull,
            Self::Store(error) if error.is_transient() => ErrorKind::Unavailable,
            Self::Image(error) => match error.kind() {
                aenv_oci::ErrorKind::NotFound => ErrorKind::NotFound,
                aenv_oci::ErrorKind::Unavailable => ErrorKind::Unavailable,
                aenv_oci::ErrorKind::Io => ErrorKind::Internal,
                // That includes a registry's refusal of a login, which is not about the caller's API key.
                _ => ErrorKind::Invalid,
            },

            Self::OtherSize { .. }
            | Self::SnapshotOfOtherSize
            | Self::Invalid { .. }
            | Self::DiskTooSmall(_)
            | Self::Policy(_)
            | Self::UnknownPlaceholder(_)
            | Self::NoFiles(_)
            | Self::CommandFailed { .. }
            | Self::VolumeDeleted(_)
            | Self::Refused { step: "/layer" | "/prepare" | "/volumes", .. } => ErrorKind::Invalid,
            Self::UnknownBuild(_)
            | Self::UnknownTag { .. }
            | Self::UnknownTemplate { .. }
            | Self::UnknownSandbox { .. }
            | Self::UnknownSecret(_)
            | Self::UnknownSnapshot(_) => ErrorKind::NotFound,
            Self::Paused(_)
            | Self::Running(_)
            | Self::DiskNotSynced(_)
            | Self::NoSessions
            | Self::NameTaken(_)
            | Self::SecretExists(_)
            | Self::KeyReused(_)
            | Self::BuiltIn(_)
            | Self::BuildStarted(_)
            | Self::NotLost(_)
            | Self::VolumeElsewhere(_)
            | Self::Unfit(_) => ErrorKind::Conflict,
            Self::Lost | Self::Unrecoverable(_) | Self::OptedOut(_) | Self::ChildGone => ErrorKind::Gone,
            Self::OverQuota { .. } | Self::NeedsLogin => ErrorKind::Forbidden,
            Self::Full(_) | Self::TeamFull { .. } | Self::ShortOfMemory { .. } => ErrorKind::Full,
            Self::TemplateBuilding { .. }
            | Self::DaemonAway(_)
            | Self::Busy(_)
            | Self::Draining
            | Self::Unresponsive(_)
            | Self::Unclaimed(_)
            | Self::Unleased
            | Self::StoreSilent(_) => ErrorKind::Unavailable,
            Self::Agent { .. } | Self::Refused { .. } => ErrorKind::GuestFailed,
            Self::TooSlow(_) => ErrorKind::TimedOut,
            Self::DiskFull(_) => ErrorKind::DiskFull,
            Self::TemplateFailed { .. }
            | Self::NotOnDisk { .. }
            | Self::NotInStore { .. }
            | Self::Volumes(_)
            | Self::PortClosed(_)
            | Self::Connect { .. }
            | Self::Daemon(_)
            | Self::Vmm { .. }
            | Self::Panicked(_)
            | Self::Stopped
            | Self::Vanished
            | Self::Storage(_)
            | Self::WithConsole { .. }
            | Self::Store(_)
            | Self::StoreRecord { .. }
            | Self::OtherStore(_)
            | Self::Io { .. }
            | Self::Folder { .. }
            | Self::AlreadyRunning(_)
            | Self::Catalog(_)
            | Self::CatalogSync(_)
            | Self::CatalogRecord(_)
            | Self::CatalogVersion(_) => ErrorKind::Internal,
        }
    }
}
