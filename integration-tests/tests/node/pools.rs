//! VMs that are made ahead of creates.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use aenv_api_types::NewSnapshot;
use aenv_cli::api::Sandbox;
use aenv_integration_tests::{DAEMON, TestNode, entries, eventually};
use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::{LIFE_SECONDS, idle_node};

/// Longer than a wave of demand.
const GAP: Duration = Duration::from_millis(5100);

/// Waits until the pools have at least so many. Returns the ids of all VMs.
async fn filled(node: &TestNode, sandboxes: usize, prepared_vms: usize) -> Result<BTreeSet<String>> {
    eventually(async || {
        let pool = node.api.node().await?.pool;
        ensure!(pool.sandboxes >= sandboxes && pool.prepared_vms >= prepared_vms, "{}", serde_json::json!(pool));
        Ok(entries(&node.vms_dir()).iter().flat_map(|path| path.file_name()?.to_str()).map(str::to_owned).collect())
    })
    .await
}

/// Checks that it is itself and now, and returns what it drew from its kernel's generator.
async fn meet(node: &TestNode, sandbox: &Sandbox) -> Result<String> {
    let before = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let script = "echo $E2B_SANDBOX_ID $EPOCHSECONDS $(</proc/sys/kernel/random/uuid); ! test -e left && touch left";
    let printed = node.api.envd(sandbox).run(script).await?;
    let words = Vec::from_iter(printed.split_whitespace());
    ensure!(words[0] == sandbox.id && words[1].parse::<u64>()? + 2 >= before, "{printed}");
    Ok(words[2].to_owned())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn pools_follow_demand_and_hand_over_fresh_sandboxes() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let create = async |template: &str| node.api.create(template, LIFE_SECONDS).await;
    let steps = async {
        let first = create("base").await?;
        node.api.envd(&first).run("echo kept >note").await?;
        let snapshot = node.api.snapshot(&first.id, &NewSnapshot::default()).await?.snapshot_id;
        let mut drawn = BTreeSet::from([meet(&node, &first).await?]);

        // One burst of creates makes only prepared VMs, which can restore any snapshot of their size.
        let waiting = filled(&node, 0, 1).await?;
        ensure!(node.api.node().await?.pool.sandboxes == 0);
        let in_shell = create(&snapshot).await?;
        ensure!(waiting.contains(&in_shell.id) && node.api.envd(&in_shell).run("cat note").await? == "kept\n");
        ensure!(drawn.insert(meet(&node, &in_shell).await?));
        node.api.kill(&in_shell.id).await?;
        node.api.delete_snapshot(&snapshot).await?;

        tokio::time::sleep(GAP).await;
        node.api.kill(&create("base").await?.id).await?;
        for trouble in ["none", "the daemon dies", "their VMMs die"] {
            let waiting = filled(&node, 1, 1).await?;
            match trouble {
                "none" => tokio::time::sleep(GAP).await,
                "the daemon dies" => node.restart(DAEMON, Signal::KILL).await?,
                _ => {
                    for vmm in waiting.iter().filter(|id| **id != first.id).flat_map(|id| node.vmm(id)) {
                        vmm.end(Signal::KILL).await?;
                    }
                }
            }
            let sandbox = create("base").await?;
            ensure!(waiting.contains(&sandbox.id) == (trouble != "their VMMs die"), "{trouble}");
            ensure!(drawn.insert(meet(&node, &sandbox).await?), "{trouble}");
            node.api.kill(&sandbox.id).await?;
        }
        // The shell has met both troubles.
        let child = node.api.fork(&first.id, 1, LIFE_SECONDS).await?.remove(0)?;
        ensure!(node.api.envd(&child).run("cat note").await? == "kept\n");
        node.api.kill(&child.id).await?;
        node.api.kill(&first.id).await?;
        filled(&node, 1, 1).await
    };
    node.with_setting("AENV_POOL_SIZE", "4", steps).await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn resumes_and_rollbacks_take_prepared_vms_and_a_rehearsal_leaves_no_trace() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let first_impression = async |sandbox: &Sandbox| {
        let guest = node.api.envd(sandbox);
        let seen = guest.run("echo $$ /proc/[0-9]*; ls -A /tmp /dev/shm ~; echo kept >/dev/shm/note").await?;
        let log = serde_json::to_string(&node.api.logs(&sandbox.id, 0).await?)?;
        anyhow::Ok((seen, log.matches("/bin/bash").count()))
    };
    let steps = async {
        let sandbox = node.api.create("base", LIFE_SECONDS).await?;
        let unpooled = first_impression(&sandbox).await?;
        let snapshot = node.api.snapshot(&sandbox.id, &NewSnapshot::default()).await?.snapshot_id;
        for is_rollback in [false, true] {
            let waiting = filled(&node, 0, 1).await?;
            if is_rollback {
                node.api.rollback(&sandbox.id, &snapshot).await?;
            } else {
                node.api.pause(&sandbox.id, true).await?;
                node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
            }
            ensure!(waiting.contains(&node.vm_id(&sandbox.id)?));
            ensure!(node.api.envd(&sandbox).run("cat /dev/shm/note").await? == "kept\n");
        }
        node.api.kill(&sandbox.id).await?;
        node.api.delete_snapshot(&snapshot).await?;

        tokio::time::sleep(GAP).await;
        node.api.kill(&node.api.create("base", LIFE_SECONDS).await?.id).await?;
        filled(&node, 1, 0).await?;
        let rehearsed = node.api.create("base", LIFE_SECONDS).await?;
        let pooled = first_impression(&rehearsed).await?;
        ensure!(pooled == unpooled, "{pooled:?} against {unpooled:?}");
        Ok(node.api.kill(&rehearsed.id).await?)
    };
    node.with_setting("AENV_POOL_SIZE", "8", steps).await?;
    node.back_to(&before).await
}
