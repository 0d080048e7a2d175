//! Supervised threads. [`crate::tasks`] does the same for async tasks.
//!
//! A thread that died silently would leave a guest or a caller waiting for ever.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

use crate::tasks::message_of;

/// Starts a thread whose panic exits the process. The thread may return.
pub fn spawn_essential(builder: Builder, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    builder.spawn(|| {
        if let Err(cause) = catch_panic(work) {
            let thread = std::thread::current();
            tracing::error!("exiting, as the thread \"{}\" has panicked: {cause}", thread.name().unwrap_or_default());
            std::process::exit(1);
        }
    })
}

/// Turns a panic in `work` into its message.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| message_of(&*panic).to_owned())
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
