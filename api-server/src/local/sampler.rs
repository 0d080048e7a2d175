//! Samples a sandbox's use of CPU, memory and disk. A sample wakes the guest, so that happens only while somebody asks.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_api_types::{Metric, Time};
use aenv_orchestrator::{Error, Sandbox};
use aenv_proto::guest::Usage;
use aenv_service::tasks::spawn_background;
use jiff::Timestamp;
use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(5);
const FRESH_FOR: Duration = Duration::from_secs(1);
/// A first sample measures the CPU's share over this time.
const FIRST_SPAN: Duration = Duration::from_millis(100);
const WATCHED_FOR: Duration = Duration::from_secs(600);
const KEPT_SAMPLES: usize = 720;

#[derive(Clone, Copy)]
pub struct Sample {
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
pub struct Sampler(Mutex<HashMap<String, (Weak<Sandbox>, Watched)>>);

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

impl Sampler {
    /// Returns the samples so far, oldest first, and goes on sampling for a while.
    pub async fn samples(&self, sandbox: &Arc<Sandbox>) -> Result<Vec<Sample>, Error> {
        let watched = {
            let mut all = self.0.lock();
            all.retain(|_, (sandbox, _)| sandbox.strong_count() > 0);
            all.entry(sandbox.info().id.to_string())
                .or_insert_with(|| (Arc::downgrade(sandbox), Arc::default()))
                .1
                .clone()
        };
        let mut series = watched.lock().await;
        if series.watched_until.replace(Instant::now() + WATCHED_FOR).is_none() {
            spawn_background("sample a sandbox", watch(Arc::downgrade(sandbox), watched.clone()));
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
        // The next caller gets the error, if it lasts.
        let _ = series.refresh(&sandbox).await;
    }
}

impl Sample {
    pub fn view(&self, sandbox: &Sandbox) -> Metric {
        Metric {
            timestamp: Time(self.time),
            timestamp_unix: self.time.as_second(),
            cpu_count: sandbox.info().size.cpu_count,
            cpu_used_pct: self.cpu_percent,
            mem_used: self.usage.memory_used_bytes,
            mem_total: self.usage.memory_total_bytes,
            mem_cache: self.usage.memory_cache_bytes,
            disk_used: self.usage.disk_used_bytes,
            disk_total: self.usage.disk_total_bytes,
        }
    }
}
