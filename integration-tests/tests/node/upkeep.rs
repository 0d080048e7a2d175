//! What sandboxes share, and what the node frees or merges in the background.

use std::fs;
use std::os::unix::fs::MetadataExt;

use aenv_api_types::NewSnapshot;
use aenv_cli::process::Envd;
use aenv_integration_tests::{TestNode, eventually};
use anyhow::{Result, ensure};

use crate::{LIFE_SECONDS, idle_node, start};

const READ: &str = "sudo sysctl -q vm.drop_caches=1; cat steps /dev/shm/steps";

async fn step(guest: &Envd, number: usize) -> Result<()> {
    Ok(guest.run(&format!("echo {number} >>steps; echo {number} >>/dev/shm/steps; sync")).await.map(drop)?)
}

fn after_steps(count: usize) -> String {
    (0..count).map(|number| format!("{number}\n")).collect::<String>().repeat(2)
}

/// Waits until the stacks of a sandbox have at most so many layers, the template's included.
async fn compacted(node: &TestNode, sandbox: &str, disk: usize, memory: usize) -> Result<()> {
    eventually(async || {
        let record = node.record(sandbox)?;
        let depths = (record.disk_layers().len(), record.memory_layers.len());
        ensure!(depths.0 <= disk && depths.1 <= memory, "the stacks have {depths:?} layers");
        Ok(())
    })
    .await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn stacks_are_compacted_under_a_running_sandbox_and_all_goes_with_the_last_user() -> Result<()> {
    const STEPS: usize = 10;
    let node = idle_node().await?;
    let before = node.footprint()?;
    let (sandbox, guest) = start(&node).await?;
    let template = node.record(&sandbox.id)?.disk_layers();
    let mut snapshots = Vec::new();
    for number in 0..70 {
        if number < STEPS {
            step(&guest, number).await?;
        }
        snapshots.push(node.api.snapshot(&sandbox.id, &NewSnapshot::default()).await?.snapshot_id);
    }
    // Too deep, although every layer is some snapshot's top.
    compacted(&node, &sandbox.id, usize::MAX, 1 + 64).await?;
    let middle = node.api.create(&snapshots[4], LIFE_SECONDS).await?;
    assert_eq!(node.api.envd(&middle).run(READ).await?, after_steps(5));
    node.api.kill(&middle.id).await?;

    // Now nothing ends inside the stacks, so their layers go, even though the guest's disk was made of them.
    let layers = node.record(&sandbox.id)?.disk_layers();
    for snapshot in &snapshots {
        node.api.delete_snapshot(snapshot).await?;
    }
    compacted(&node, &sandbox.id, template.len() + 7, 1 + 14).await?;
    assert!(node.record(&sandbox.id)?.disk_layers().starts_with(&template));
    eventually(async || {
        let (held, merged) = (node.footprint()?, &layers[template.len() + 3]);
        ensure!(!held.iter().any(|path| path.contains(merged) || path.contains("(deleted)")), "{held:?}");
        Ok(())
    })
    .await?;
    step(&guest, STEPS).await?;
    assert_eq!(guest.run(READ).await?, after_steps(STEPS + 1));

    let children = node.api.fork(&sandbox.id, 2, LIFE_SECONDS).await?.into_iter().collect::<Result<Vec<_>, _>>()?;
    node.api.kill(&sandbox.id).await?;
    let memory = |id| Ok::<_, anyhow::Error>(fs::metadata(node.vmm(id)?.file("root/memory"))?.ino());
    assert_eq!(memory(&children[0].id)?, memory(&children[1].id)?, "siblings map one file");
    node.api.kill(&children[0].id).await?;

    // A paused sandbox holds nothing but files in the store.
    node.api.pause(&children[1].id, true).await?;
    eventually(async || {
        let more: Vec<_> = node.footprint()?.difference(&before).cloned().collect();
        ensure!(more.iter().all(|path| path.contains("/store/v1/")), "{more:?}");
        Ok(())
    })
    .await?;
    node.api.resume(&children[1].id, LIFE_SECONDS, true).await?;
    assert_eq!(node.api.envd(&children[1]).run(READ).await?, after_steps(STEPS + 1));
    node.api.kill(&children[1].id).await?;
    node.back_to(&before).await
}
