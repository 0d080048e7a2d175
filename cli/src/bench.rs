//! Times a create until its first command's result, as a client sees it.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use serde::Serialize;

use crate::api::{Api, NodeInfo};
use crate::error::{Error, Result};
use crate::process::Envd;

const COMMAND: &str = "echo ready";
/// If a run is interrupted, its sandboxes go by themselves after this long.
const SANDBOX_SECONDS: u64 = 300;

#[derive(Serialize, Clone, Copy)]
pub struct Summary {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub min_ms: f64,
    pub max_ms: f64,
}

impl Summary {
    /// Percentiles by nearest rank, so of fewer than 100 samples p99 is the slowest. There must be a sample.
    pub fn of(samples: impl IntoIterator<Item = Duration>) -> Self {
        let mut samples: Vec<Duration> = samples.into_iter().collect();
        samples.sort();
        let at = |percent: usize| samples[(samples.len() * percent).div_ceil(100).max(1) - 1].as_micros() as f64 / 1e3;
        Self { p50_ms: at(50), p99_ms: at(99), min_ms: at(0), max_ms: at(100) }
    }
}

/// The first two count from the create request.
pub struct Sample {
    pub create: Duration,
    pub first_result: Duration,
    pub next_command: Duration,
    pub kill: Duration,
}

#[derive(Serialize)]
pub struct Report {
    pub node: NodeInfo,
    pub template: String,
    pub count: u32,
    pub concurrency: u32,
    pub create: Summary,
    pub create_to_first_result: Summary,
    pub next_command: Summary,
    pub kill: Summary,
}

/// Runs the command that every benchmark uses, and checks its output.
pub async fn command(envd: &Envd) -> Result<Duration> {
    let started = Instant::now();
    match envd.run(COMMAND).await? {
        output if output.ends_with("ready\n") => Ok(started.elapsed()),
        output => {
            Err(Error::Command { command: COMMAND.to_owned(), status: 0, stderr: format!("it printed {output:?}") })
        }
    }
}

pub async fn sample(api: &Api, template: &str) -> Result<Sample> {
    let started = Instant::now();
    let sandbox = api.create(template, SANDBOX_SECONDS).await?;
    let create = started.elapsed();
    let envd = api.envd(&sandbox);
    let commands = async {
        command(&envd).await?;
        Ok::<_, Error>((started.elapsed(), command(&envd).await?))
    };
    let timed = commands.await;
    let killing = Instant::now();
    let killed = api.kill(&sandbox.id).await;
    let (first_result, next_command) = timed?;
    killed.map(|()| Sample { create, first_result, next_command, kill: killing.elapsed() })
}

pub async fn run(api: &Api, template: &str, count: u32, concurrency: u32) -> Result<Report> {
    let node = api.node().await?;
    // A node's first restore of a template reads its snapshot from disk. That one is not counted.
    sample(api, template).await?;
    // All are awaited even after a failure, so that each kills its sandbox.
    let outcomes = stream::iter(0..count).map(|_| sample(api, template)).buffer_unordered(concurrency as usize);
    let samples = outcomes.collect::<Vec<_>>().await.into_iter().collect::<Result<Vec<_>>>()?;
    let summary = |part: fn(&Sample) -> Duration| Summary::of(samples.iter().map(part));
    Ok(Report {
        node,
        template: template.to_owned(),
        count,
        concurrency,
        create: summary(|sample| sample.create),
        create_to_first_result: summary(|sample| sample.first_result),
        next_command: summary(|sample| sample.next_command),
        kill: summary(|sample| sample.kill),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let of = |count: u64| Summary::of((1..=count).rev().map(Duration::from_millis));
        assert_eq!((of(200).p50_ms, of(200).p99_ms, of(200).min_ms, of(200).max_ms), (100.0, 198.0, 1.0, 200.0));
        assert_eq!((of(5).p50_ms, of(5).p99_ms), (3.0, 5.0));
        assert_eq!((of(1).p50_ms, of(1).p99_ms), (1.0, 1.0));
    }
}
