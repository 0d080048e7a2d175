//! What an error means to the caller.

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
