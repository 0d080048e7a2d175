//! The routes that report on the guest.

use std::sync::Mutex;

use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;

use super::error::ApiError;
use super::process_log::log;
use super::usage::usage;
use crate::error::Context;
use crate::exhaustion;
use crate::sandbox::lock;

/// `GET /usage` and `GET /log` of [`aenv_proto::guest`].
pub fn reports() -> Router {
    let log = async || {
        exhaustion::check_disk();
        Json(log())
    };
    Router::new().route("/usage", get(async || measured(Json))).route("/log", get(log))
}

/// Reports the usage in E2B's form. The CPU share covers the time since the previous call.
pub async fn metrics() -> Response {
    static PREVIOUS: Mutex<(u64, u64)> = Mutex::new((0, 0));
    measured(|now| {
        let (busy, total) = std::mem::replace(&mut *lock(&PREVIOUS), (now.cpu_busy_ticks, now.cpu_total_ticks));
        let (busy, total) = (now.cpu_busy_ticks.saturating_sub(busy), now.cpu_total_ticks.saturating_sub(total));
        Json(json!({
            "ts": jiff::Timestamp::now().as_second(),
            "cpu_count": std::thread::available_parallelism().map_or(1, usize::from),
            "cpu_used_pct": (busy * 10_000 / total.max(busy).max(1)) as f64 / 100.0,
            "mem_total": now.memory_total_bytes,
            "mem_used": now.memory_used_bytes,
            "mem_cache": now.memory_cache_bytes,
            "mem_total_mib": now.memory_total_bytes >> 20,
            "mem_used_mib": now.memory_used_bytes >> 20,
            "disk_used": now.disk_used_bytes,
            "disk_total": now.disk_total_bytes,
        }))
    })
}

/// Measuring reads no disk, so it stays on the runtime's thread.
fn measured<T: IntoResponse>(show: impl FnOnce(aenv_proto::guest::Usage) -> T) -> Response {
    match usage().context("measure the guest's usage") {
        Ok(usage) => show(usage).into_response(),
        Err(error) => ApiError::from(error).into_plain(),
    }
}
