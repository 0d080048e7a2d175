//! What registries last answered, kept in the store for the nodes that start while a registry is down or throttles.

use std::time::Duration;

use aenv_oci::LastAnswer;
use aenv_service::tasks::spawn_background;
use aenv_store::{Record, Store};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::ImageName;
use crate::model::Result;

/// A store that is down must not hold up a registry that is not.
const LOAD_LIMIT: Duration = Duration::from_secs(2);
/// A record expires by its age, so one that is in use is written again.
const RENEW_AFTER: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredAnswer {
    pub answer: LastAnswer,
    /// When it was last sent to the store.
    written: Option<Timestamp>,
}

/// It covers the team and the login, so an answer serves only those whom the registry would have given it.
fn key(name: &ImageName) -> Result<String> {
    Ok(format!("images/{}", hex::encode(Sha256::digest(serde_json::to_vec(name)?))))
}

impl StoredAnswer {
    /// Returns an empty record if the store has none or cannot be read.
    pub async fn load(store: &Store, name: &ImageName) -> Result<Self> {
        let record = tokio::time::timeout(LOAD_LIMIT, store.record(&key(name)?)).await;
        Ok(record.ok().and_then(|record| serde_json::from_value(record.ok()??.body).ok()).unwrap_or_default())
    }

    /// Writes it in the background, unless the store has just that.
    pub fn update(&mut self, store: &Store, name: &ImageName, answer: LastAnswer) -> Result<()> {
        let is_fresh = self.written.is_some_and(|time| Timestamp::now().duration_since(time) < RENEW_AFTER);
        if answer == self.answer && (is_fresh || answer == LastAnswer::default()) {
            return Ok(());
        }
        *self = Self { answer, written: Some(Timestamp::now()) };
        let (store, key) = (store.clone(), key(name)?);
        let record = Record { blobs: Vec::new(), body: serde_json::to_value(&*self)? };
        spawn_background("storing a registry's answer", async move {
            if let Err(error) = store.put_record(&key, &record).await {
                tracing::warn!("a registry's answer is not in the store: {error}");
            }
        });
        Ok(())
    }
}
