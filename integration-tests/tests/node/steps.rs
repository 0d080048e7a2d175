//! Each step of each lifecycle operation fails in turn.
//!
//! A step is whatever changes something outside the server: a call to the daemon, a descriptor asked of it, or a write
//! to the catalog. They are counted from outside, so a new one is tested without being listed here.

use std::collections::BTreeSet;

use aenv_api_types::NewSnapshot;
use aenv_cli::api::Sandbox;
use aenv_cli::files::Files;
use aenv_integration_tests::{TestNode, entries, eventually};
use anyhow::{Context, Result, ensure};

use crate::faults::{Fault, Faults};
use crate::{LIFE_SECONDS, idle_node, start};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operation {
    Create,
    Snapshot,
    Fork,
    Rollback,
    Pause,
    Resume,
    Reclaim,
    Kill,
}

struct Scene {
    node: TestNode,
    sandbox: Sandbox,
    /// Its note says `0`.
    snapshot: String,
}

impl Scene {
    fn files(&self, sandbox: &Sandbox) -> Files {
        Files { envd: self.node.api.envd(sandbox), user: None }
    }

    async fn note_of(&self, sandbox: &Sandbox) -> Result<String> {
        Ok(self.files(sandbox).read("note").await?.text().await?)
    }

    /// Tells whether the fault struck, which it does not if the operation has fewer steps.
    async fn attempt(&self, faults: &Faults, operation: Operation, fault: Fault, step: u32) -> Result<bool> {
        let (api, id, note) = (&self.node.api, &self.sandbox.id, format!("{operation:?} {fault:?} {step}"));
        self.files(&self.sandbox).write("note", note.clone().into()).await?;
        let mut victim = String::new();
        match operation {
            Operation::Resume => api.pause(id, true).await?,
            Operation::Kill => victim = api.create(&self.snapshot, LIFE_SECONDS).await?.id,
            _ => {}
        }
        faults.arm(fault, step)?;
        let (mut child, mut taken) = (None, None);
        let outcome = match operation {
            Operation::Create => api.create(&self.snapshot, LIFE_SECONDS).await.map(|new| child = Some((new, "0"))),
            Operation::Snapshot => {
                api.snapshot(id, &NewSnapshot::default()).await.map(|new| taken = Some(new.snapshot_id))
            }
            Operation::Fork => {
                let forked = api.fork(id, 1, LIFE_SECONDS).await.and_then(|mut children| children.remove(0));
                forked.map(|new| child = Some((new, &note)))
            }
            Operation::Rollback => api.rollback(id, &self.snapshot).await.map(drop),
            Operation::Pause => api.pause(id, true).await,
            Operation::Resume => api.resume(id, LIFE_SECONDS, true).await.map(drop),
            Operation::Reclaim => api.reclaim(id).await,
            Operation::Kill => api.kill(&victim).await,
        };
        let struck = faults.disarm()?;
        ensure!(struck || outcome.is_ok(), "it failed by itself: {outcome:?}");

        // It has happened whole, or not at all.
        let is_paused = matches!((operation, outcome.is_ok()), (Operation::Pause, true) | (Operation::Resume, false));
        let was_paused = match api.resume(id, LIFE_SECONDS, true).await {
            Err(aenv_cli::error::Error::Refused { status: 409, .. }) => false,
            resumed => resumed.map(|_| true)?,
        };
        ensure!(was_paused == is_paused, "wrong state after {outcome:?}");
        let expected = if operation == Operation::Rollback && outcome.is_ok() { "0" } else { &note };
        ensure!(self.note_of(&self.sandbox).await? == expected, "wrong note after {outcome:?}");
        if let Some(taken) = taken {
            child = Some((api.create(&taken, LIFE_SECONDS).await?, &note));
            api.delete_snapshot(&taken).await?;
        }
        if let Some((child, expected)) = child {
            ensure!(self.note_of(&child).await? == expected);
            api.kill(&child.id).await?;
        }
        ensure!(api.list().await?.len() == 1 && api.snapshots(None).await?.len() == 1, "left after {outcome:?}");
        eventually(async || {
            let vms = entries(&self.node.vms_dir());
            ensure!(vms.len() == 1, "{vms:?}");
            Ok(struck)
        })
        .await
    }
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn any_step_of_any_operation_may_fail() -> Result<()> {
    use Operation::*;
    let node = idle_node().await?;
    let faults = Faults::insert(&node).await?;
    let before = node.footprint()?;
    let (sandbox, guest) = start(&node).await?;
    guest.run("printf 0 >note").await?;
    let snapshot = node.api.snapshot(&sandbox.id, &NewSnapshot::default()).await?.snapshot_id;
    let scene = Scene { node, sandbox, snapshot };

    let mut failed = BTreeSet::new();
    for operation in [Create, Snapshot, Fork, Rollback, Pause, Resume, Reclaim, Kill] {
        for fault in [Fault::Refusal, Fault::LostAnswer, Fault::Dial, Fault::Write] {
            for step in 1.. {
                let name = format!("{operation:?} with {fault:?} at step {step}");
                if !scene.attempt(&faults, operation, fault, step).await.with_context(|| name.clone())? {
                    break;
                }
                failed.insert(name);
            }
        }
    }
    eprintln!("{} steps were failed", failed.len());
    assert!(failed.len() >= 40, "{failed:?}");
    scene.node.api.kill(&scene.sandbox.id).await?;
    scene.node.api.delete_snapshot(&scene.snapshot).await?;
    scene.node.back_to(&before).await?;
    assert!(scene.node.api.fsck(false).await?.problems.is_empty());
    Ok(())
}
