//! What a sandbox tells of itself: its events, its guest's log and its use of resources.

use std::sync::Arc;
use std::time::Duration;

use aenv_proto::guest::{LogLine, Usage};
use jiff::Timestamp;

use super::{Gate, Sandbox};
use crate::model::{Error, Event, EventKind, Result};
use crate::vm::Agent;

const KEPT_EVENTS: usize = 256;
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

impl Sandbox {
    pub(crate) fn announce(&self, kind: EventKind, detail: impl Into<String>) {
        let (time, detail) = (Timestamp::now(), detail.into());
        {
            let mut history = self.history.lock();
            if history.len() == KEPT_EVENTS {
                history.pop_front();
            }
            history.push_back((time, kind, detail.clone()));
        }
        let _ = self.node.events.send(Arc::new(Event { time, sandbox: self.info(), kind, detail }));
    }

    /// Its last events since this server started, each with its detail.
    pub fn history(&self) -> Vec<(Timestamp, EventKind, String)> {
        self.history.lock().iter().cloned().collect()
    }

    /// `None` unless it runs. Asking resumes nothing, and lets no guest go on that the node has stopped.
    pub async fn usage(&self) -> Result<Option<Usage>> {
        if self.is_held() {
            return Ok(None);
        }
        self.report(async |mut agent| agent.usage().await).await
    }

    /// Empty unless it runs.
    pub async fn guest_log(&self) -> Result<Vec<LogLine>> {
        self.report(async |mut agent| agent.log().await).await.map(Option::unwrap_or_default)
    }

    pub(crate) async fn trim(&self) -> Result<()> {
        self.report(async |mut agent| agent.trim().await).await.map(drop)
    }

    async fn report<T, Call: Future<Output = Result<T>>>(&self, call: impl FnOnce(Agent) -> Call) -> Result<Option<T>> {
        let Gate::Open(connector) = self.gate.borrow().clone() else { return Ok(None) };
        let asked = tokio::time::timeout(ANSWER_LIMIT, async { call(Agent::connect(&connector).await?).await }).await;
        match asked.unwrap_or(Err(Error::TooSlow(ANSWER_LIMIT))) {
            Ok(answer) => Ok(Some(answer)),
            Err(_) if connector.is_disconnected() => Ok(None),
            Err(error) => Err(Error::Unresponsive(error.into())),
        }
    }
}
