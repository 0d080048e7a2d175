//! Measures what a resume or a rollback costs. Except in `rollback_again`, each one restores a state that was never
//! restored before.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::scratch::{Scratch, TIMEOUT_SECONDS};
use super::{Group, Plan, Summary, command};
use crate::api::Sandbox;
use crate::error::Error;

/// This script adds a little data to memory and to the disk each time it runs.
const CHAIN_STEP: &str = "head -c 64K /dev/urandom | tee -a /dev/shm/chain |
    dd of=/var/tmp/chain oflag=append conv=notrunc,fsync status=none";

/// Both times are measured from the request.
#[derive(Serialize)]
pub struct Restore {
    pub answer: Summary,
    pub first_result: Summary,
}

#[derive(Serialize)]
pub struct Restores {
    pub resume: Restore,
    pub rollback: Restore,
    pub rollback_again: Restore,
}

#[derive(Serialize)]
pub struct Chain {
    pub start: ChainPoint,
    pub end: ChainPoint,
}

#[derive(Serialize)]
pub struct ChainPoint {
    pub snapshot: Summary,
    pub resume: Restore,
    pub rollback: Restore,
}

struct Sample {
    answer: Duration,
    first_result: Duration,
}

#[derive(Default)]
struct Samples {
    snapshots: Vec<Duration>,
    resumes: Vec<Sample>,
    rollbacks: Vec<Sample>,
}

impl Restore {
    fn of(samples: &[Sample]) -> Self {
        let summary = |part: fn(&Sample) -> Duration| Summary::of(samples.iter().map(part));
        Self { answer: summary(|sample| sample.answer), first_result: summary(|sample| sample.first_result) }
    }
}

impl Samples {
    async fn take(&mut self, scratch: &Scratch<'_>, sandbox: &Sandbox) -> Result<(), Error> {
        scratch.step(sandbox, CHAIN_STEP).await?;
        let (took, snapshot) = scratch.snapshot(sandbox).await?;
        self.snapshots.push(took);
        scratch.step(sandbox, CHAIN_STEP).await?;
        self.rollbacks.push(rollback(scratch, sandbox, &snapshot.snapshot_id).await?);
        self.resumes.push(pause_and_resume(scratch, sandbox).await?);
        Ok(())
    }

    fn summarize(self) -> ChainPoint {
        let [resume, rollback] = [self.resumes, self.rollbacks].map(|samples| Restore::of(&samples));
        ChainPoint { snapshot: Summary::of(self.snapshots), resume, rollback }
    }
}

async fn sample(scratch: &Scratch<'_>, call: impl Future<Output = Result<Sandbox, Error>>) -> Result<Sample, Error> {
    let started = Instant::now();
    let sandbox = call.await?;
    let answer = started.elapsed();
    command(&scratch.api.envd(&sandbox)).await?;
    Ok(Sample { answer, first_result: started.elapsed() })
}

async fn pause_and_resume(scratch: &Scratch<'_>, sandbox: &Sandbox) -> Result<Sample, Error> {
    scratch.api.pause(&sandbox.id, true).await?;
    scratch.rest().await;
    sample(scratch, scratch.api.resume(&sandbox.id, TIMEOUT_SECONDS, true)).await
}

/// Times a rollback without waiting for the host to settle, because a tree search rolls back as soon as it has seen a
/// step's result.
async fn rollback(scratch: &Scratch<'_>, sandbox: &Sandbox, snapshot: &str) -> Result<Sample, Error> {
    sample(scratch, scratch.api.rollback(&sandbox.id, snapshot)).await
}

pub async fn fresh<E: From<Error>>(
    scratch: &Scratch<'_>,
    plan: &Plan<'_>,
    baseline: &mut impl AsyncFnMut(Group) -> Result<(), E>,
) -> Result<Restores, E> {
    let (mut resumes, mut rollbacks, mut again) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..plan.sizes.rounds {
        let sandbox = scratch.start(plan.template).await?;
        resumes.push(pause_and_resume(scratch, &sandbox).await?);
        scratch.clear().await?;

        let sandbox = scratch.start(plan.template).await?;
        let (_, snapshot) = scratch.snapshot(&sandbox).await?;
        command(&scratch.api.envd(&sandbox)).await?;
        rollbacks.push(rollback(scratch, &sandbox, &snapshot.snapshot_id).await?);
        again.push(rollback(scratch, &sandbox, &snapshot.snapshot_id).await?);
        scratch.clear().await?;
        baseline(Group::Restore).await?;
    }
    let [resume, rollback, rollback_again] = [resumes, rollbacks, again].map(|samples| Restore::of(&samples));
    Ok(Restores { resume, rollback, rollback_again })
}

/// Measures the end of a long chain of snapshots. New sandboxes represent the chain's start, and the samples alternate
/// between the two so that both see the same noise.
pub async fn chain<E: From<Error>>(
    scratch: &Scratch<'_>,
    plan: &Plan<'_>,
    baseline: &mut impl AsyncFnMut(Group) -> Result<(), E>,
) -> Result<Chain, E> {
    let old = scratch.start(plan.template).await?;
    // The first sample adds the chain's last snapshot.
    for _ in 1..plan.sizes.chain {
        scratch.step(&old, CHAIN_STEP).await?;
        scratch.snapshot(&old).await?;
    }
    let (mut start, mut end) = (Samples::default(), Samples::default());
    for _ in 0..plan.sizes.rounds {
        end.take(scratch, &old).await?;
        let new = scratch.start(plan.template).await?;
        start.take(scratch, &new).await?;
        scratch.discard(&new.id).await?;
        baseline(Group::Chain).await?;
        scratch.rest().await;
    }
    scratch.clear().await?;
    Ok(Chain { start: start.summarize(), end: end.summarize() })
}
