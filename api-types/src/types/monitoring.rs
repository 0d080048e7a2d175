//! The metrics, logs and failures of sandboxes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::display_as_json;
use super::{CommaSeparated, MAX_PAGE_SIZE, MetadataFilter, Strings, Time};

pub const MAX_LOG_ENTRIES: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct MetricsQuery {
    /// Unix seconds.
    pub start: Option<i64>,
    /// Unix seconds.
    pub end: Option<i64>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewestMetricsQuery {
    /// At most 100, joined by commas.
    pub sandbox_ids: CommaSeparated<String>,
}

/// Sizes are in bytes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    pub timestamp: Time,
    pub timestamp_unix: i64,
    pub cpu_count: u32,
    pub cpu_used_pct: f64,
    pub mem_used: u64,
    pub mem_total: u64,
    pub mem_cache: u64,
    pub disk_used: u64,
    pub disk_total: u64,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct NewestMetrics {
    pub sandboxes: BTreeMap<String, Metric>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct FailedSandboxQuery {
    /// key=value pairs joined by &, each side percent-encoded twice. All must match.
    pub metadata: Option<MetadataFilter>,
    #[schemars(range(min = 1, max = MAX_PAGE_SIZE), extend("default" = MAX_PAGE_SIZE))]
    pub limit: Option<usize>,
    /// From X-Next-Token.
    #[serde(rename = "nextToken")]
    pub next_token: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FailedState {
    Failed,
}

/// SDKs know only two states, so failed sandboxes have a listing of their own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedSandbox {
    #[serde(rename = "sandboxID")]
    pub sandbox_id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub state: FailedState,
    /// Null for the operator.
    pub team: Option<String>,
    pub metadata: Strings,
    pub started_at: Time,
    pub failed_at: Time,
    /// With the console's last lines, if there are any.
    pub cause: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Forward,
    Backward,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct LogQuery {
    /// Unix milliseconds.
    pub cursor: Option<i64>,
    #[schemars(range(max = MAX_LOG_ENTRIES), extend("default" = MAX_LOG_ENTRIES))]
    pub limit: Option<usize>,
    pub direction: Option<Direction>,
    /// The lowest to show.
    pub level: Option<LogLevel>,
    pub search: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct LogQueryV1 {
    /// Unix milliseconds.
    pub start: Option<i64>,
    #[schemars(range(max = MAX_LOG_ENTRIES), extend("default" = MAX_LOG_ENTRIES))]
    pub limit: Option<usize>,
    pub direction: Option<Direction>,
    /// The lowest to show.
    pub level: Option<LogLevel>,
    pub search: Option<String>,
}

impl From<LogQueryV1> for LogQuery {
    fn from(LogQueryV1 { start, limit, direction, level, search }: LogQueryV1) -> Self {
        Self { cursor: start, limit, direction, level, search }
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LogEntry {
    pub timestamp: Time,
    pub level: LogLevel,
    pub message: String,
    pub fields: Strings,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Logs {
    pub logs: Vec<LogEntry>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub timestamp: Time,
    /// The entry's level, message and fields as one JSON object.
    pub line: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogsV1 {
    pub logs: Vec<LogLine>,
    pub log_entries: Vec<LogEntry>,
}

impl From<Logs> for LogsV1 {
    fn from(Logs { logs: log_entries }: Logs) -> Self {
        let line = |entry: &LogEntry| {
            let mut fields = entry.fields.clone();
            fields.insert("level".to_owned(), entry.level.to_string());
            fields.insert("message".to_owned(), entry.message.clone());
            LogLine { timestamp: entry.timestamp, line: serde_json::Value::from_iter(fields).to_string() }
        };
        Self { logs: log_entries.iter().map(line).collect(), log_entries }
    }
}

display_as_json!(LogLevel);
