//! Time in which a guest was stopped does not count against its programs.

use std::time::Duration;

use aenv_api_types::NewSnapshot;
use aenv_cli::api::{Sandbox, send};
use aenv_proto::connect::{self, MESSAGE, STREAM_TYPE};
use anyhow::{Result, ensure};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use crate::{LIFE_SECONDS, idle_node, start};

const STOP: Duration = Duration::from_secs(12);

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_stop_does_not_count_against_a_commands_timeout() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    guest.run(":").await?;
    let script = "read -t 1 <> <(:); read -t 1 <> <(:); echo finished >/dev/shm/note";
    let body = json!({"process": {"cmd": "/bin/bash", "args": ["-c", script]}}).to_string();
    let request = guest.route(Method::POST, "process.Process/Start").body(connect::encode(MESSAGE, body.as_bytes()));
    let mut events = send(request.header("content-type", STREAM_TYPE).header("connect-timeout-ms", 10_000)).await?;
    events.chunk().await?;
    // Under every VMM, this lets the guest's clock run on as Firecracker does in a hold.
    let vmm = node.vmm(&sandbox.id)?;
    vmm.signal(Signal::STOP)?;
    sleep(STOP).await;
    vmm.signal(Signal::CONT)?;
    let rest = events.text().await?;
    ensure!(!rest.contains("deadline_exceeded") && guest.run("cat /dev/shm/note").await? == "finished\n", "{rest}");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn time_in_the_pool_does_not_count_for_a_guest_that_has_programs() -> Result<()> {
    let node = idle_node().await?;
    let steps = async {
        let (parent, guest) = start(&node).await?;
        guest.run("sleep 1000 >/dev/null 2>&1 &").await?;
        let snapshot = node.api.snapshot(&parent.id, &NewSnapshot::default()).await?.snapshot_id;
        let uptime = async |sandbox: Sandbox| {
            let seconds = node.api.envd(&sandbox).run("read -r up _ </proc/uptime; echo $up").await?;
            node.api.kill(&sandbox.id).await?;
            anyhow::Ok(seconds.trim().parse::<f64>()?)
        };
        let unpooled = uptime(node.api.create(&snapshot, LIFE_SECONDS).await?).await?;
        // The second wave of demand makes the node restore the snapshot ahead.
        for wait in [Duration::from_secs(6), 2 * STOP] {
            sleep(wait).await;
            let pooled = uptime(node.api.create(&snapshot, LIFE_SECONDS).await?).await?;
            ensure!(pooled < unpooled + STOP.as_secs_f64(), "{pooled} s against {unpooled} s");
        }
        Ok(())
    };
    node.with_setting("AENV_POOL_SIZE", "4", steps).await
}
