//! Supervised tasks. Each function that starts a task defines what happens when the task panics or ends.

use std::any::Any;
use std::panic::{AssertUnwindSafe, resume_unwind};

use futures_util::FutureExt;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// Starts a loop that the process cannot do without, such as the one that renews a lease. If the loop panics or
/// returns, the process exits, so that the service manager restarts it. Guests keep running during the restart.
pub fn spawn_essential(name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(async move {
        let cause = catch_panic(task).await.err().unwrap_or_else(|| "it has returned".to_owned());
        tracing::error!("exiting, as the task \"{name}\" has ended: {cause}");
        std::process::exit(1);
    });
}

/// Starts work that nobody waits for. A panic is logged, and ends that task alone.
pub fn spawn_background<T>(name: &'static str, task: impl Future<Output = T> + Send + 'static) {
    tokio::spawn(async move {
        if let Err(cause) = catch_panic(task).await {
            tracing::error!("the task \"{name}\" has panicked: {cause}");
        }
    });
}

/// Starts a task that ends when its handle is dropped. Whoever awaits the handle learns of a panic.
pub fn spawn_owned<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

/// Runs work that must not be left half done, so it continues if the caller stops waiting. A panic continues in the
/// caller.
pub async fn run_to_completion<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    joined(tokio::spawn(task.in_current_span()).await).await
}

/// Runs blocking work on the runtime's blocking thread pool. A panic continues in the caller.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await).await
}

/// Turns a panic in `task` into its message, for a supervisor that has something to clean up.
pub async fn catch_panic<T>(task: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(task).catch_unwind().await.map_err(|panic| message_of(&*panic).to_owned())
}

async fn joined<T>(outcome: Result<T, tokio::task::JoinError>) -> T {
    match outcome.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => resume_unwind(panic),
        // Only a runtime that is shutting down cancels the task, and that runtime is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

pub(crate) fn message_of(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic without a message")
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn the_end_of_an_essential_task_exits_the_process() {
        const HOW: &str = "AENV_TEST_ESSENTIAL_TASK";
        if let Ok(how) = std::env::var(HOW) {
            spawn_essential("test", async move { assert_eq!(how, "return") });
            return std::future::pending().await;
        }
        for how in ["panic", "return"] {
            let mut this_test = Command::new(std::env::current_exe().unwrap());
            let output = this_test.arg("essential_task_exits").env(HOW, how).output().unwrap();
            assert_eq!(output.status.code(), Some(1), "{how}");
        }
    }

    #[tokio::test]
    async fn work_that_runs_to_completion_outlives_its_caller() {
        let (done, outcome) = oneshot::channel();
        assert!(run_to_completion(async { done.send(()) }).now_or_never().is_none());
        outcome.await.unwrap();
    }

    #[tokio::test]
    async fn a_panic_reaches_the_caller_with_its_message() {
        let outcome = catch_panic(run_to_completion(async { panic!("on {}", "purpose".to_owned()) })).await;
        assert_eq!(outcome, Err::<(), _>("on purpose".to_owned()));
    }
}
