//! Tracks the sandboxes of a run, and deletes them and their snapshots however the run ends.

use std::time::{Duration, Instant};

use aenv_api_types::{NewSnapshot, Snapshot};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use super::command;
use crate::api::{Api, Sandbox};
use crate::error::{Error, Result};

/// The sandboxes' timeout. If a run is killed before it can clean up, the node kills them after this long.
pub const TIMEOUT_SECONDS: u64 = 3600;

pub struct Scratch<'a> {
    pub api: &'a Api,
    rest: Duration,
    /// Each call that creates sandboxes holds this lock throughout, so that the cleanup after a signal waits for their
    /// ids.
    sandboxes: Mutex<Vec<String>>,
}

pub async fn timed<T>(call: impl Future<Output = Result<T>>) -> Result<(Duration, T)> {
    let started = Instant::now();
    let answer = call.await?;
    Ok((started.elapsed(), answer))
}

impl<'a> Scratch<'a> {
    pub fn new(api: &'a Api, rest: Duration) -> Self {
        Self { api, rest, sandboxes: Mutex::default() }
    }

    /// Gives the node time to clean up after the last call, and to refill its pool.
    pub async fn rest(&self) {
        tokio::time::sleep(self.rest).await;
    }

    /// Returns a new sandbox that has run the benchmark's short command and nothing else.
    pub async fn start(&self, template: &str) -> Result<Sandbox> {
        self.rest().await;
        let mut sandboxes = self.sandboxes.lock().await;
        let sandbox = self.api.create(template, TIMEOUT_SECONDS).await?;
        sandboxes.push(sandbox.id.clone());
        drop(sandboxes);
        command(&self.api.envd(&sandbox)).await?;
        Ok(sandbox)
    }

    /// Forks `parent`, and fails if any child fails to start.
    pub async fn fork(&self, parent: &Sandbox, count: u32) -> Result<Vec<Sandbox>> {
        let mut sandboxes = self.sandboxes.lock().await;
        let children = self.api.fork(&parent.id, count, TIMEOUT_SECONDS).await?;
        sandboxes.extend(children.iter().flatten().map(|child| child.id.clone()));
        children.into_iter().collect()
    }

    /// Runs a shell script. It first resets the sandbox's timeout, because a sandbox may have many steps to run.
    pub async fn step(&self, sandbox: &Sandbox, script: &str) -> Result<()> {
        self.api.set_timeout(&sandbox.id, TIMEOUT_SECONDS).await?;
        self.api.envd(sandbox).run(script).await.map(drop)
    }

    pub async fn snapshot(&self, sandbox: &Sandbox) -> Result<(Duration, Snapshot)> {
        timed(self.api.snapshot(&sandbox.id, &NewSnapshot::default())).await
    }

    /// Kills a sandbox and deletes its snapshots. It asks the node for the list of snapshots, because the response to
    /// one of them may have been lost.
    pub async fn discard(&self, id: &str) -> Result<()> {
        let unless_gone = |outcome| match outcome {
            Err(Error::Refused { status: 404, .. }) => Ok(()),
            outcome => outcome,
        };
        let mut outcome = unless_gone(self.api.kill(id).await);
        for snapshot in self.api.snapshots(Some(id)).await? {
            outcome = outcome.and(unless_gone(self.api.delete_snapshot(&snapshot.snapshot_id).await));
        }
        outcome?;
        self.sandboxes.lock().await.retain(|other| other != id);
        Ok(())
    }

    /// Discards all sandboxes, and continues with the others if one fails.
    pub async fn clear(&self) -> Result<()> {
        let ids = self.sandboxes.lock().await.clone();
        let mut outcome = Ok(());
        for id in ids {
            let discarded = self.discard(&id).await;
            if let Err(error) = &discarded {
                eprintln!("aenv: sandbox {id} or its snapshots may be left on the node: {error}");
            }
            outcome = outcome.and(discarded);
        }
        outcome
    }

    /// Runs `work` until it ends or a signal arrives, and then discards all sandboxes. A second signal cancels the
    /// cleanup.
    pub async fn clear_after<T, E: From<Error>>(
        &self,
        work: impl Future<Output = std::result::Result<T, E>>,
    ) -> std::result::Result<T, E> {
        let listen = |kind| signal(kind).map_err(Error::Io);
        let mut interrupted = listen(SignalKind::interrupt())?;
        let mut terminated = listen(SignalKind::terminate())?;
        let mut signalled = async || {
            tokio::select! {
                _ = interrupted.recv() => {}
                _ = terminated.recv() => {}
            }
        };
        let stopped = async {
            signalled().await;
            eprintln!("Deleting this run's sandboxes and snapshots. Interrupt again to leave them.");
            tokio::select! {
                _ = self.sandboxes.lock() => true,
                () = signalled() => false,
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            may_clean_up = stopped => match may_clean_up {
                true => Err(Error::Interrupted.into()),
                false => return Err(Error::Interrupted.into()),
            },
        };
        let cleared = tokio::select! {
            cleared = self.clear() => cleared,
            () = signalled() => Err(Error::Interrupted),
        };
        outcome.and_then(|value| Ok(cleared.map(|()| value)?))
    }
}
