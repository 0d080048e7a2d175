//! The sandboxes that ended although nobody killed them and their time was not up.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Table};
use crate::model::{Result, SandboxId, SandboxInfo, Team};

/// More than a node runs, as a power cut fails them all.
const REMEMBERED: usize = 16_384;

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub id: SandboxId,
    pub team: Team,
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub started_at: Timestamp,
    /// When the node learnt of it.
    pub failed_at: Timestamp,
    /// The cause ends with the console's last lines, if there are any.
    pub cause: String,
    /// Whoever has it may learn the cause. Empty in older records.
    #[serde(default)]
    pub access_token: String,
    /// Its record, if it can be recovered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remains: Option<serde_json::Value>,
}

impl Failure {
    pub(crate) fn of(info: &SandboxInfo, failed_at: Timestamp, cause: String) -> Self {
        let SandboxInfo { id, team, template, metadata, started_at, access_token, .. } = info.clone();
        Self { id, team, template, metadata, started_at, failed_at, cause, access_token, remains: None }
    }
}

pub(crate) struct Failures {
    catalog: Catalog,
    is_in_cluster: bool,
    /// Oldest first.
    all: Mutex<VecDeque<Arc<Failure>>>,
}

impl Failures {
    pub async fn open(catalog: Catalog, is_in_cluster: bool) -> Result<Self> {
        let mut rows: Vec<(String, Failure)> = catalog.all(Table::Failures).await?;
        rows.sort_by_key(|(_, failure)| failure.failed_at);
        Ok(Self {
            catalog,
            is_in_cluster,
            all: Mutex::new(rows.into_iter().map(|(_, failure)| failure.into()).collect()),
        })
    }

    /// The first cause stands: a server that died just after noting it sees only that the VM is gone.
    pub async fn add(&self, info: &SandboxInfo, cause: String) {
        if self.cause(&info.team, &info.id).is_some() {
            return;
        }
        let remains = serde_json::to_value(info).ok().filter(|_| self.is_in_cluster && info.has_fallback());
        let failure = Arc::new(Failure { remains, ..Failure::of(info, Timestamp::now(), cause) });
        let forgotten = {
            let mut all = self.all.lock();
            all.push_back(failure.clone());
            if all.len() > REMEMBERED { all.pop_front() } else { None }
        };
        if let Some(forgotten) = forgotten {
            let _ = self.catalog.delete(Table::Failures, &forgotten.id).await;
        }
        if let Err(error) = self.catalog.put(Table::Failures, &failure.id, &*failure).await {
            tracing::warn!("the next server will not know why sandbox {} ended: {error}", failure.id);
        }
    }

    pub fn remains(&self, id: &str) -> Option<SandboxInfo> {
        serde_json::from_value(self.all.lock().iter().rfind(|failure| failure.id.as_str() == id)?.remains.clone()?).ok()
    }

    pub fn remains_since(&self, time: Timestamp) -> Vec<SandboxInfo> {
        let recent = self.list(&Team::Operator).into_iter().filter(|failure| failure.failed_at > time);
        recent.filter_map(|failure| SandboxInfo::deserialize(failure.remains.as_ref()?).ok()).collect()
    }

    /// Forgets the failure of a sandbox that runs again.
    pub async fn remove(&self, id: &str) {
        self.all.lock().retain(|failure| failure.id.as_str() != id);
        let _ = self.catalog.delete(Table::Failures, id).await;
    }

    pub fn get(&self, id: &str) -> Option<Arc<Failure>> {
        self.all.lock().iter().rfind(|failure| failure.id.as_str() == id).cloned()
    }

    pub fn cause(&self, team: &Team, id: &str) -> Option<String> {
        self.get(id).filter(|failure| team.sees(&failure.team)).map(|failure| failure.cause.clone())
    }

    pub fn list(&self, team: &Team) -> Vec<Arc<Failure>> {
        self.all.lock().iter().filter(|failure| team.sees(&failure.team)).cloned().collect()
    }
}

#[test]
fn stored_records_keep_their_fields() {
    use crate::model::samples;

    samples::assert_table::<Failure>("Failures");
}
