//! A node that is drained or stopped, and what it remembers of sandboxes that failed.

use aenv_api_types::{DrainUntil, SandboxState};
use aenv_integration_tests::{SERVER, entries, eventually};
use anyhow::{Context, Result};
use rustix::process::Signal;

use crate::{LIFE_SECONDS, idle_node, refusal, start};

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_stop_pauses_what_runs() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    guest.run("echo kept >/dev/shm/note").await?;
    let vmm = node.vmm(&sandbox.id)?;
    node.script("stop").await?;
    vmm.gone().await?;
    node.script("start").await?;
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    assert_eq!(guest.run("cat /dev/shm/note").await?, "kept\n");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_drain_takes_in_starts_that_are_under_way_and_refuses_later_ones() -> Result<()> {
    let node = idle_node().await?;
    let drain = async {
        eventually(async || entries(&node.vms_dir()).pop().context("there is no VM")).await?;
        Ok::<_, anyhow::Error>(node.api.drain(DrainUntil::Store).await?)
    };
    let (started, drained) = tokio::join!(start(&node), drain);
    let (sandbox, drained) = (started?.0, drained?);
    let refusals = [node.api.create("base", LIFE_SECONDS).await, node.api.resume(&sandbox.id, 60, true).await];
    node.api.reopen().await?;

    assert!(drained.paused == [sandbox.id.clone()] && drained.failed.is_empty());
    assert_eq!(node.api.list().await?[0].state, SandboxState::Paused);
    assert_eq!(node.api.node().await?.store.pending_records, 0);
    for (status, message) in refusals.into_iter().map(refusal).collect::<Result<Vec<_>>>()? {
        assert!(status == 503 && message.contains("drained"), "{message}");
    }
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_failure_is_listed_with_its_cause_after_a_restart() -> Result<()> {
    let node = idle_node().await?;
    let ((failing, guest), (killed, _)) = (start(&node).await?, start(&node).await?);
    node.api.kill(&killed.id).await?;
    assert!(guest.run("echo c | sudo tee /proc/sysrq-trigger >/dev/null").await.is_err());
    node.pid(SERVER)?.end(Signal::KILL).await?;
    node.script("start").await?;

    let newest = node.api.failed().await?.into_iter().next().context("none is listed")?;
    assert!(newest.sandbox_id == failing.id && newest.cause.contains("sysrq triggered crash"), "{}", newest.cause);
    assert!(eventually(async || refusal(node.api.get(&failing.id).await)).await?.1.ends_with(&newest.cause));
    Ok(())
}
