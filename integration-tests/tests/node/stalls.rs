//! A daemon, a store or a vCPU that stands still for a while.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use aenv_api_types::{NewSnapshot, WaitFor};
use aenv_cli::process::Launch;
use aenv_integration_tests::{DAEMON, entries, eventually};
use aenv_proto::daemon::Empty;
use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::{LIFE_SECONDS, idle_node, is_firecracker_lab, refusal, start};

/// This is longer than Firecracker waits for a vCPU.
const STALL: Duration = Duration::from_secs(40);

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn cancelled_calls_to_a_daemon_that_lags_fail_no_other_call() -> Result<()> {
    let node = idle_node().await?;
    let (mut daemon, process) = (node.daemon()?, node.pid(DAEMON)?);
    daemon.describe(Empty {}).await?;
    process.signal(Signal::STOP)?;
    let call = async || daemon.clone().describe(Empty {}).await;
    join_all((0..50).map(|_| timeout(Duration::from_millis(200), call()))).await;
    let go_on = async {
        sleep(Duration::from_millis(200)).await;
        process.signal(Signal::CONT)
    };
    let (answer, continued) = tokio::join!(call(), go_on);
    continued.and(answer.map(drop).map_err(Into::into))
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_pause_waits_for_a_store_that_withholds_the_guests_memory() -> Result<()> {
    let node = idle_node().await?;
    if !is_firecracker_lab(&node).await? {
        return Ok(());
    }
    let (parent, guest) = start(&node).await?;
    let sum = guest.run("head -c 24M /dev/urandom | tee /dev/shm/data | cksum").await?;
    let stored = NewSnapshot { wait_for: Some(WaitFor::Store), ..NewSnapshot::default() };
    let snapshot = node.api.snapshot(&parent.id, &stored).await?.snapshot_id;
    let layer = node.record(&parent.id)?.memory_layers.pop().context("no layers")?;
    eventually(async || Ok(fs::metadata(node.stored(&layer).with_extension("remote"))?)).await?;
    node.api.kill(&parent.id).await?;
    node.script("kill").await?;
    fs::remove_dir_all(node.home.join("daemon/cache"))?;
    node.script("start").await?;

    let sandbox = node.api.create(&snapshot, LIFE_SECONDS).await?;
    let guest = node.api.envd(&sandbox);
    let mut reader =
        guest.start(Launch { stdin: true, ..Launch::script("echo; read; cksum </dev/shm/data >/dev/shm/sum") }).await?;
    reader.next().await?;
    let store = node.home.join("server/store/v1");
    let permissions = fs::metadata(&store)?.permissions();
    fs::set_permissions(&store, Permissions::from_mode(0o000))?;
    let pause = async {
        sleep(Duration::from_secs(5)).await;
        node.api.pause(&sandbox.id, true).await
    };
    let stall = async {
        sleep(Duration::from_secs(5) + STALL).await;
        let has_waited = !node.api.is_paused(&sandbox.id).await?;
        fs::set_permissions(&store, permissions)?;
        anyhow::Ok(has_waited)
    };
    // The guest may need the store to answer this.
    let (_, paused, has_waited) = tokio::join!(guest.send_input(reader.pid, false, b"\n"), pause, stall);
    ensure!(has_waited?);
    paused?;
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    ensure!(guest.run("cksum </dev/shm/data").await? == sum);
    Ok(node.api.pause(&sandbox.id, true).await?)
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_vcpu_that_does_not_stop_in_time_fails_its_sandbox_with_that_cause() -> Result<()> {
    let node = idle_node().await?;
    if !is_firecracker_lab(&node).await? {
        return Ok(());
    }
    let (sandbox, _) = start(&node).await?;
    let is_vcpu = |task: &PathBuf| fs::read_to_string(task.join("comm")).is_ok_and(|name| name.contains("vcpu"));
    let vcpu = entries(&node.vmm(&sandbox.id)?.file("task")).into_iter().find(is_vcpu);
    let vcpu: i32 = vcpu.as_ref().and_then(|task| task.file_name()?.to_str()?.parse().ok()).context("no vCPU")?;
    let (attached, outcome) = std::sync::mpsc::channel();
    // A traced thread stands still at its next signal, until its tracer ends.
    std::thread::spawn(move || {
        // SAFETY: this request touches no memory.
        attached.send(unsafe { libc::ptrace(libc::PTRACE_SEIZE, vcpu, 0_usize, 0_usize) }).unwrap();
        std::thread::sleep(STALL);
    });
    ensure!(outcome.recv()? == 0);
    for (_, message) in [
        refusal(node.api.pause(&sandbox.id, true).await)?,
        eventually(async || refusal(node.api.get(&sandbox.id).await)).await?,
    ] {
        ensure!(message.contains("did not stop within 30 seconds"), "{message}");
    }
    Ok(())
}
