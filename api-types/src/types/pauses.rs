//! Pausing and resuming.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Number;

use super::{Seconds, WaitFor};

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PauseOptions {
    #[schemars(extend("default" = true))]
    pub memory: Option<bool>,
    pub require_healthy_guest: Option<bool>,
    pub wait_for: Option<WaitFor>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResumeOptions {
    pub timeout: Option<Seconds>,
    /// False boots a paused sandbox from its disk.
    #[schemars(extend("default" = true))]
    pub memory: Option<bool>,
    pub auto_pause: Option<bool>,
    /// For a connect: resume a paused sandbox only for a session, which lasts for the timeout.
    pub session: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResumeOptionsV1 {
    pub timeout: Seconds,
    /// False boots a paused sandbox from its disk.
    #[schemars(extend("default" = true))]
    pub memory: Option<bool>,
    pub auto_pause: Option<bool>,
    /// For a connect: resume a paused sandbox only for a session, which lasts for the timeout.
    pub session: Option<bool>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
}

impl From<ResumeOptionsV1> for ResumeOptions {
    fn from(ResumeOptionsV1 { timeout, memory, auto_pause, session, cpu_count, memory_mb }: ResumeOptionsV1) -> Self {
        Self { timeout: Some(timeout), memory, auto_pause, session, cpu_count, memory_mb }
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("required" = ["pausedRetentionSeconds"]))]
pub struct NewRetention {
    /// Seconds from a pause until the sandbox is deleted. Null is never.
    // Null asks for something, so a body without the field is refused.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schemars(with = "Option<i64>")]
    pub paused_retention_seconds: Option<Number>,
}
