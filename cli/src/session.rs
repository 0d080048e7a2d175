//! Working in a sandbox that may be paused, without changing its state or how long it lives.

use std::time::Duration;

use aenv_cli::api::{Api, Session};
use aenv_cli::error::{Error, Result};
use aenv_cli::process::Envd;

/// How far ahead a sandbox is kept running. If this program dies, that is how long it takes the node to notice.
pub const AHEAD_SECONDS: u64 = 60;

/// Resumes a paused sandbox for as long as `work` takes. With `is_shell`, one that runs anyway does not time out meanwhile.
pub async fn within<T>(api: &Api, id: &str, is_shell: bool, work: impl AsyncFnOnce(Envd) -> Result<T>) -> Result<T> {
    let Session { sandbox, id: session } = api.open_session(id, AHEAD_SECONDS).await?;
    if session.is_some() {
        eprintln!("Resumed {id}. It is paused again afterwards.");
    } else if is_shell {
        api.refresh(id, AHEAD_SECONDS).await?;
    }
    let keep_running = async || {
        let has_no_session = match &session {
            // Somebody has resumed it for good, or paused it.
            Some(session) => {
                matches!(api.renew_session(id, session, AHEAD_SECONDS).await, Err(Error::Refused { status: 409, .. }))
            }
            None => true,
        };
        if is_shell && has_no_session {
            let _ = api.refresh(id, AHEAD_SECONDS).await;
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

/// Calls `keep_running` often enough, for as long as `work` takes.
pub async fn repeating<T>(keep_running: impl AsyncFn(), work: impl Future<Output = T>) -> T {
    let repeat = async {
        loop {
            tokio::time::sleep(Duration::from_secs(AHEAD_SECONDS / 3)).await;
            keep_running().await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = repeat => never,
    }
}
