//! A sandbox's use of CPU, memory and disk. A sample wakes the guest, so it is sampled only while somebody asks.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_orchestrator::{Error, Sandbox};
use aenv_proto::guest::Usage;
use axum::Json;
use axum::extract::State;
use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::extract::{Caller, Named, Parameters};
use super::{Answer, Shared, views};
use crate::error::ApiError;

const INTERVAL: Duration = Duration::from_secs(5);
const FRESH_FOR: Duration = Duration::from_secs(1);
/// The CPU's share in a first sample is that of so long.
const FIRST_SPAN: Duration = Duration::from_millis(100);
const WATCHED_FOR: Duration = Duration::from_secs(600);
const KEPT_SAMPLES: usize = 720;
const MAX_SANDBOXES: usize = 100;

#[derive(Clone, Copy)]
struct Sample {
    time: Timestamp,
    taken: Instant,
    usage: Usage,
    cpu_percent: f64,
}

#[derive(Default)]
struct Series {
    samples: VecDeque<Sample>,
    watched_until: Option<Instant>,
}

type Watched = Arc<tokio::sync::Mutex<Series>>;

#[derive(Default)]
pub struct Metrics(Mutex<HashMap<String, (Weak<Sandbox>, Watched)>>);

impl Series {
    async fn refresh(&mut self, sandbox: &Sandbox) -> Result<(), Error> {
        let before = match self.samples.back() {
            Some(last) if last.taken.elapsed() < FRESH_FOR => return Ok(()),
            Some(last) if last.taken.elapsed() < 2 * INTERVAL => last.usage,
            _ => {
                let Some(usage) = sandbox.usage().await? else { return Ok(()) };
                tokio::time::sleep(FIRST_SPAN).await;
                usage
            }
        };
        let Some(usage) = sandbox.usage().await? else { return Ok(()) };
        // A rollback turns the counters back.
        let busy = usage.cpu_busy_ticks.saturating_sub(before.cpu_busy_ticks) as f64;
        let total = usage.cpu_total_ticks.saturating_sub(before.cpu_total_ticks).max(1) as f64;
        if self.samples.len() == KEPT_SAMPLES {
            self.samples.pop_front();
        }
        let cpu_percent = (100.0 * busy / total).min(100.0);
        self.samples.push_back(Sample { time: Timestamp::now(), taken: Instant::now(), usage, cpu_percent });
        Ok(())
    }
}

impl Metrics {
    async fn samples(&self, sandbox: &Arc<Sandbox>) -> Result<Vec<Sample>, Error> {
        let watched = {
            let mut all = self.0.lock();
            all.retain(|_, (sandbox, _)| sandbox.strong_count() > 0);
            all.entry(sandbox.info().id.clone()).or_insert_with(|| (Arc::downgrade(sandbox), Arc::default())).1.clone()
        };
        let mut series = watched.lock().await;
        if series.watched_until.replace(Instant::now() + WATCHED_FOR).is_none() {
            tokio::spawn(watch(Arc::downgrade(sandbox), watched.clone()));
        }
        series.refresh(sandbox).await?;
        Ok(series.samples.iter().copied().collect())
    }
}

async fn watch(sandbox: Weak<Sandbox>, watched: Watched) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut series = watched.lock().await;
        series.watched_until.take_if(|until| *until < Instant::now());
        let (Some(sandbox), Some(_)) = (sandbox.upgrade(), series.watched_until) else { return };
        // Whoever asks next is told.
        let _ = series.refresh(&sandbox).await;
    }
}

fn view(sandbox: &Sandbox, Sample { time, usage, cpu_percent, .. }: &Sample) -> Value {
    json!({
        "timestamp": views::time(*time),
        "timestampUnix": time.as_second(),
        "cpuCount": sandbox.info().size.cpu_count,
        "cpuUsedPct": cpu_percent,
        "memUsed": usage.memory_used_bytes,
        "memTotal": usage.memory_total_bytes,
        "memCache": usage.memory_cache_bytes,
        "diskUsed": usage.disk_used_bytes,
        "diskTotal": usage.disk_total_bytes,
    })
}

#[derive(Deserialize)]
pub struct Range {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn of_one(
    State(api): Shared,
    Named(sandbox): Named,
    Parameters(range): Parameters<Range>,
) -> Answer<Json<Value>> {
    let seconds = range.start.unwrap_or(i64::MIN)..=range.end.unwrap_or(i64::MAX);
    if seconds.is_empty() {
        return Err(ApiError::bad_request("start must not be after end"));
    }
    let samples = api.metrics.samples(&sandbox).await?;
    let wanted = samples.iter().filter(|sample| seconds.contains(&sample.time.as_second()));
    Ok(Json(wanted.map(|sample| view(&sandbox, sample)).collect()))
}

#[derive(Deserialize)]
pub struct Several {
    sandbox_ids: String,
}

/// The newest sample of each that has one.
pub async fn of_several(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(several): Parameters<Several>,
) -> Answer<Json<Value>> {
    let ids: Vec<&str> = several.sandbox_ids.split(',').collect();
    if ids.len() > MAX_SANDBOXES {
        return Err(ApiError::bad_request(format!("sandbox_ids may name at most {MAX_SANDBOXES}")));
    }
    let newest = async |id: &str| {
        let sandbox = api.node.sandbox(id).ok().filter(|sandbox| team.sees(&sandbox.info().team))?;
        Some((id.to_owned(), view(&sandbox, api.metrics.samples(&sandbox).await.ok()?.last()?)))
    };
    let found: Map<_, _> = join_all(ids.into_iter().map(newest)).await.into_iter().flatten().collect();
    Ok(Json(json!({"sandboxes": found})))
}
