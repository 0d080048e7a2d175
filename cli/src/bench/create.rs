//! Times a create until its first command's result.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::{Summary, command};
use crate::api::Api;
use crate::error::{Error, Result};

/// The sandboxes' timeout. If a run is interrupted, the node kills them after this long.
const TIMEOUT_SECONDS: u64 = 300;

/// The times of one sandbox. `create` and `first_result` are measured from the create request.
pub struct Sample {
    pub create: Duration,
    pub first_result: Duration,
    pub next_command: Duration,
    pub kill: Duration,
}

#[derive(Serialize)]
pub struct Creates {
    pub count: u32,
    pub concurrency: u32,
    pub create: Summary,
    pub create_to_first_result: Summary,
    pub next_command: Summary,
    pub kill: Summary,
}

pub async fn sample(api: &Api, template: &str) -> Result<Sample> {
    let started = Instant::now();
    let sandbox = api.create(template, TIMEOUT_SECONDS).await?;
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

pub async fn run(api: &Api, template: &str, count: u32, concurrency: u32) -> Result<Creates> {
    // The benchmark awaits all samples even after a failure, so that each one kills its sandbox.
    let outcomes = stream::iter(0..count).map(|_| sample(api, template)).buffer_unordered(concurrency as usize);
    let samples = outcomes.collect::<Vec<_>>().await.into_iter().collect::<Result<Vec<_>>>()?;
    let summary = |part: fn(&Sample) -> Duration| Summary::of(samples.iter().map(part));
    Ok(Creates {
        count,
        concurrency,
        create: summary(|sample| sample.create),
        create_to_first_result: summary(|sample| sample.first_result),
        next_command: summary(|sample| sample.next_command),
        kill: summary(|sample| sample.kill),
    })
}
