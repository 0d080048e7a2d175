//! What a panic on one of the daemon's threads takes down. `aenv_service::tasks` does the same for async tasks.
//!
//! A thread that died silently would leave a guest waiting for ever. So a panic while a VM's data is read or written
//! becomes an I/O error, which ends the VMs that depend on that data. Any other panic exits the daemon: guests outlive
//! that, and the kernel sends their unanswered requests to the next daemon.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

/// Starts a thread whose panic exits the daemon. The thread may return.
pub fn spawn_essential(builder: Builder, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    builder.spawn(|| {
        if let Err(cause) = catch_panic(work) {
            let thread = std::thread::current();
            tracing::error!("exiting, as the thread \"{}\" has panicked: {cause}", thread.name().unwrap_or_default());
            std::process::exit(1);
        }
    })
}

/// Runs one request on a disk or a memory image, and turns a panic into an I/O error. Exiting would not help, as the
/// next daemon would get the same request.
pub fn contain_panic<T>(request: impl FnOnce() -> overlaybd::Result<T>) -> overlaybd::Result<T> {
    catch_panic(request).unwrap_or_else(|cause| {
        let source = io::Error::other(format!("the daemon has panicked: {cause}"));
        Err(overlaybd::Error::Io { name: "a guest's request".to_owned(), source })
    })
}

/// Turns a panic in `work` into its message.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().copied().unwrap_or("a panic without a message").to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn only_the_panic_of_an_essential_thread_exits_the_process() {
        const HOW: &str = "AENV_TEST_ESSENTIAL_THREAD";
        if let Ok(how) = std::env::var(HOW) {
            return spawn_essential(Builder::new(), move || assert_eq!(how, "return")).unwrap().join().unwrap();
        }
        for (how, status) in [("return", 0), ("panic", 1)] {
            let mut this_test = Command::new(std::env::current_exe().unwrap());
            let output = this_test.arg("essential_thread_exits").env(HOW, how).output().unwrap();
            assert_eq!(output.status.code(), Some(status), "{how}");
        }
    }
}
