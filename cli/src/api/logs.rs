//! A sandbox's log.

use jiff::Timestamp;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Api, parse, send};
use crate::error::Result;

/// The most that the node gives at once.
pub const SANDBOX_LOG_PAGE: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct LogEntry {
    pub timestamp: Timestamp,
    pub level: String,
    pub message: String,
    #[serde(default)]
    pub fields: Map<String, Value>,
}

#[derive(Deserialize)]
struct Page {
    logs: Vec<LogEntry>,
}

impl Api {
    /// The oldest entries from that Unix time on.
    pub async fn logs(&self, id: &str, from_ms: i64) -> Result<Vec<LogEntry>> {
        let request = self.request(Method::GET, &["v2", "sandboxes", id, "logs"]).query(&[("cursor", from_ms)]);
        let request = request.query(&[("limit", SANDBOX_LOG_PAGE)]).query(&[("direction", "forward")]);
        Ok(parse::<Page>(send(request).await?).await?.logs)
    }
}
