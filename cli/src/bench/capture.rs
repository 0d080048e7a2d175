//! Measures what a snapshot or a pause costs, in time and in bytes.

use std::time::Duration;

use aenv_api_types::{NewSnapshot, WaitFor};
use serde::Serialize;

use super::scratch::{Scratch, timed};
use super::{Group, Plan, Summary, command};
use crate::api::Sandbox;
use crate::error::Error;
use crate::process::{Event, Launch};

/// Defines the shell function `mib N`, which prints N MiB by repeating one random block. The block is small, because
/// the snapshot also captures the memory that holds it.
const SOURCE: &str = "set -eo pipefail; cd /dev/shm; head -c 256K /dev/urandom >b
    mib() { cat $(printf 'b b b b %.0s' $(seq $1)); }";
const WRITE: &str = "dd of=/var/tmp/written bs=256K iflag=fullblock oflag=direct status=none";
const HALFWAY: &str = "halfway";

#[derive(Serialize)]
pub struct Captures {
    /// The time of a sandbox's first snapshot, which holds all changes since the sandbox started.
    pub snapshot: Summary,
    pub next_snapshot: Summary,
    /// The time of a first snapshot when the client waits until it is on the node's disk.
    pub durable_snapshot: Summary,
    pub pause: Summary,
}

/// The time of a sandbox's first snapshot with no disk writes, after writes and during writes.
#[derive(Serialize)]
pub struct Writes {
    pub idle: Summary,
    pub after: Summary,
    pub during: Summary,
}

/// The bytes that the snapshot after each step added, as the node reports them.
#[derive(Serialize)]
pub struct Steps {
    pub second_bytes: u64,
    pub last_bytes: u64,
    pub added_bytes: Vec<u64>,
}

pub async fn idle<E: From<Error>>(
    scratch: &Scratch<'_>,
    plan: &Plan<'_>,
    baseline: &mut impl AsyncFnMut(Group) -> Result<(), E>,
) -> Result<Captures, E> {
    let (mut first, mut next, mut durable, mut pause) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..plan.sizes.rounds {
        let sandbox = scratch.start(plan.template).await?;
        first.push(scratch.snapshot(&sandbox).await?.0);
        command(&scratch.api.envd(&sandbox)).await?;
        next.push(scratch.snapshot(&sandbox).await?.0);
        scratch.clear().await?;

        let sandbox = scratch.start(plan.template).await?;
        let new = NewSnapshot { wait_for: Some(WaitFor::Disk), ..NewSnapshot::default() };
        durable.push(timed(scratch.api.snapshot(&sandbox.id, &new)).await?.0);
        scratch.clear().await?;

        let sandbox = scratch.start(plan.template).await?;
        pause.push(timed(scratch.api.pause(&sandbox.id, true)).await?.0);
        scratch.clear().await?;
        baseline(Group::Capture).await?;
    }
    let [snapshot, next_snapshot, durable_snapshot, pause] = [first, next, durable, pause].map(Summary::of);
    Ok(Captures { snapshot, next_snapshot, durable_snapshot, pause })
}

pub async fn writes(scratch: &Scratch<'_>, plan: &Plan<'_>) -> Result<Writes, Error> {
    let mib = plan.sizes.write_mib;
    let (mut idle, mut after, mut during) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..plan.sizes.heavy_rounds {
        let sandbox = scratch.start(plan.template).await?;
        idle.push(scratch.snapshot(&sandbox).await?.0);
        scratch.clear().await?;

        let sandbox = scratch.start(plan.template).await?;
        scratch.step(&sandbox, &format!("{SOURCE}; mib {mib} | {WRITE}")).await?;
        after.push(scratch.snapshot(&sandbox).await?.0);
        scratch.clear().await?;

        let sandbox = scratch.start(plan.template).await?;
        during.push(snapshot_while_writing(scratch, &sandbox, mib).await?);
        scratch.clear().await?;
    }
    Ok(Writes { idle: Summary::of(idle), after: Summary::of(after), during: Summary::of(during) })
}

/// Times a snapshot that starts once the guest has written half of `mib`. The writer never ends, so it runs throughout
/// even a slow snapshot.
async fn snapshot_while_writing(scratch: &Scratch<'_>, sandbox: &Sandbox, mib: u32) -> Result<Duration, Error> {
    let feed = format!("mib {}; echo {HALFWAY} >&2; while :; do mib 64; done", mib / 2);
    let script = format!("{SOURCE}; {{ {feed}; }} | {WRITE}");
    let envd = scratch.api.envd(sandbox);
    let mut writer = envd.start(Launch::script(&script)).await?;
    let mut stderr = String::new();
    while !stderr.contains(HALFWAY) {
        match writer.next().await? {
            Event::Stdout(_) => {}
            Event::Stderr(data) => stderr += &String::from_utf8_lossy(&data),
            Event::Exit(status) => return Err(Error::Command { command: script, status, stderr }),
        }
    }
    let (took, _) = scratch.snapshot(sandbox).await?;
    // This fails if the writer had stopped.
    envd.kill(writer.pid).await?;
    Ok(took)
}

pub async fn steps(scratch: &Scratch<'_>, plan: &Plan<'_>) -> Result<Steps, Error> {
    let sandbox = scratch.start(plan.template).await?;
    let mut added_bytes = Vec::new();
    for step in 1..=plan.sizes.steps {
        scratch.step(&sandbox, &format!("head -c {}M /dev/urandom >/dev/shm/step-{step}", plan.sizes.step_mib)).await?;
        added_bytes.push(scratch.snapshot(&sandbox).await?.1.added_bytes);
    }
    scratch.clear().await?;
    Ok(Steps { second_bytes: added_bytes[1], last_bytes: added_bytes[added_bytes.len() - 1], added_bytes })
}
