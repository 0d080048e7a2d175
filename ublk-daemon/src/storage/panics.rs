//! What a panic takes down while a VM's data is read or written.
//!
//! It becomes an I/O error, which ends the VMs that depend on that data. Any other panic on one of the daemon's threads
//! exits the daemon. Guests outlive that, and the kernel sends their unanswered requests to the next daemon.

use std::io;

use aenv_service::threads::catch_panic;

/// Runs one request on a disk or a memory image, and turns a panic into an I/O error. Exiting would not help, as the
/// next daemon would get the same request.
pub fn contain_panic<T>(request: impl FnOnce() -> overlaybd::Result<T>) -> overlaybd::Result<T> {
    catch_panic(request).unwrap_or_else(|cause| {
        let source = io::Error::other(format!("the daemon has panicked: {cause}"));
        Err(overlaybd::Error::Io { name: "a guest's request".to_owned(), source })
    })
}
