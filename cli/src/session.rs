//! Lets a command work in a sandbox that may be paused, without changing the sandbox's state or its timeout.

use std::time::Duration;

use aenv_cli::api::{Api, Session};
use aenv_cli::error::{Error, Result};
use aenv_cli::process::Envd;

/// Each renewal keeps the sandbox running for this long. If this program dies, the node notices after that time.
pub const RENEW_SECONDS: u64 = 60;

/// Resumes a paused sandbox for as long as `work` takes. With `is_shell`, this also keeps a sandbox that was already
/// running from timing out.
pub async fn within<T>(api: &Api, id: &str, is_shell: bool, work: impl AsyncFnOnce(Envd) -> Result<T>) -> Result<T> {
    let Session { sandbox, id: session } = api.open_session(id, RENEW_SECONDS).await?;
    if session.is_some() {
        eprintln!("Resumed {id}. It is paused again afterwards.");
    } else if is_shell {
        api.refresh(id, RENEW_SECONDS).await?;
    }
    let keep_running = async || {
        let has_no_session = match &session {
            // A 409 means that the session has ended, because another client has resumed or paused the sandbox.
            Some(session) => {
                matches!(api.renew_session(id, session, RENEW_SECONDS).await, Err(Error::Refused { status: 409, .. }))
            }
            None => true,
        };
        if is_shell && has_no_session {
            let _ = api.refresh(id, RENEW_SECONDS).await;
        }
    };
    let outcome = repeating(keep_running, work(api.envd(&sandbox))).await;
    if let Some(session) = &session {
        match api.close_session(id, session).await {
            Ok(()) | Err(Error::Refused { status: 404, .. }) => {}
            Err(error) => eprintln!("aenv: {id} is not paused yet, and the node will do that by itself: {error}"),
        }
    }
    outcome
}

/// Calls `keep_running` three times in each renewal period, for as long as `work` takes.
pub async fn repeating<T>(keep_running: impl AsyncFn(), work: impl Future<Output = T>) -> T {
    let repeat = async {
        loop {
            tokio::time::sleep(Duration::from_secs(RENEW_SECONDS / 3)).await;
            keep_running().await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = repeat => never,
    }
}
