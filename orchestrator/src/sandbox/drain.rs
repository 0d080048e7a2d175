//! Draining a node, so that no sandbox runs on it and all that it has is durable.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::index::Label;
use super::requests::Pause;
use super::service::SandboxService;
use crate::model::{Error, SandboxError, SandboxId};

/// Each pause holds a copy of its guest's changed memory for a moment.
const PAUSES_AT_ONCE: usize = 8;
const START_POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Drained {
    pub paused: Vec<SandboxId>,
    /// The sandboxes that still run, or whose state is not yet as durable as was asked.
    pub failed: BTreeMap<SandboxId, Error>,
}

impl SandboxService {
    /// Whether a sandbox has been admitted that does not run yet.
    pub fn has_starts(&self) -> bool {
        self.shared.admission.permits_in_use() > self.shared.index.count(&Label::Paused(false))
    }

    /// Refuses starts until the node is reopened or restarted, pauses every sandbox, and waits until all paused
    /// sandboxes are on disk, or in the store.
    pub async fn drain(&self, to_store: bool) -> Drained {
        self.shared.admission.close();
        let mut drained = Drained::default();
        while self.shared.admission.is_draining() {
            let has_starts = self.has_starts();
            let running = self.shared.index.with(&Label::Paused(false));
            let ids =
                running.iter().map(|sandbox| sandbox.info().id.clone()).filter(|id| !drained.failed.contains_key(id));
            let pause = |id: SandboxId| async move {
                let outcome = async { self.get(&id)?.pause(Pause::default()).await };
                (outcome.await, id)
            };
            let outcomes: Vec<_> =
                stream::iter(Vec::from_iter(ids)).map(pause).buffer_unordered(PAUSES_AT_ONCE).collect().await;
            if outcomes.is_empty() && !has_starts {
                break;
            }
            for (outcome, id) in outcomes {
                match outcome {
                    Ok(()) => drained.paused.push(id),
                    Err(Error::Sandbox(SandboxError::Paused(_) | SandboxError::NotFound { .. })) => {}
                    Err(error) => drop(drained.failed.insert(id, error)),
                }
            }
            tokio::time::sleep(START_POLL).await;
        }
        let make_durable = |id: SandboxId| async move {
            let outcome = async { self.get(&id)?.make_pause_durable(to_store).await };
            outcome
                .await
                .err()
                .filter(|error| !matches!(error, Error::Sandbox(SandboxError::NotFound { .. })))
                .map(|error| (id, error))
        };
        let ids = Vec::from_iter(self.all().iter().map(|info| info.id.clone()));
        let failures: Vec<_> = stream::iter(ids).map(make_durable).buffer_unordered(PAUSES_AT_ONCE).collect().await;
        drained.failed.extend(failures.into_iter().flatten());
        drained
    }
}
