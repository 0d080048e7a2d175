//! Captures of guests that have changed more memory than the host has left.

use std::os::fd::OwnedFd;

use aenv_cli::api::Sandbox;
use aenv_integration_tests::TestNode;
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use rustix::fs::{FallocateFlags, MemfdFlags};

use crate::{LIFE_SECONDS, idle_node, is_firecracker_lab, refusal, start};

const SUM: &str = "cksum </dev/shm/data";

/// Starts a sandbox with so many MiB of data in its memory, and returns their checksum too.
async fn filled(node: &TestNode, mib: u32) -> Result<(Sandbox, String)> {
    let (sandbox, guest) = start(node).await?;
    let fill = format!(r#"python3 -c 'import os; s = os.urandom(1 << 20); [os.write(1, s) for _ in range({mib})]'"#);
    Ok((sandbox, guest.run(&format!("{fill} >/dev/shm/data; {SUM}")).await?))
}

/// Takes all of the host's available memory but so many MiB, until the result is dropped.
fn leave_available(mib: u64) -> Result<OwnedFd> {
    let (ballast, mut taken) = (rustix::fs::memfd_create("ballast", MemfdFlags::CLOEXEC)?, 0);
    while aenv_host::memory_mib().1 > mib {
        rustix::fs::fallocate(&ballast, FallocateFlags::empty(), taken, 16 << 20)?;
        taken += 16 << 20;
    }
    Ok(ballast)
}

fn kills_for_memory() -> Result<Option<u64>> {
    Ok(aenv_host::parse_stat(&std::fs::read_to_string("/proc/vmstat")?, "oom_kill"))
}

async fn resumes_whole(node: &TestNode, (sandbox, sum): &(Sandbox, String)) -> Result<()> {
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    ensure!(node.api.envd(sandbox).run(SUM).await? == *sum);
    Ok(node.api.kill(&sandbox.id).await?)
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn pauses_that_do_not_fit_together_take_turns() -> Result<()> {
    let node = idle_node().await?;
    if !is_firecracker_lab(&node).await? {
        return Ok(());
    }
    let steps = async {
        let (guests, kills) = (try_join_all((0..4).map(|_| filled(&node, 128))).await?, kills_for_memory()?);
        let ballast = leave_available(400)?;
        try_join_all(guests.iter().map(|(sandbox, _)| node.api.pause(&sandbox.id, true))).await?;
        drop(ballast);
        ensure!(kills_for_memory()? == kills);
        try_join_all(guests.iter().map(|guest| resumes_whole(&node, guest))).await.map(drop)
    };
    node.with_setting("AENV_IDLE_SECONDS", "0", steps).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_guest_that_is_too_large_to_capture_is_told_so_and_blocks_no_start() -> Result<()> {
    let node = idle_node().await?;
    if !is_firecracker_lab(&node).await? {
        return Ok(());
    }
    let steps = async {
        let (large, kills) = (filled(&node, 400).await?, kills_for_memory()?);
        // From now on the guest is busy, so that the node does not reclaim it while there is still room.
        node.api.envd(&large.0).run("nice yes >/dev/null 2>&1 &").await?;
        let ballast = leave_available(350)?;
        for _ in 0..2 {
            let (status, message) = refusal(node.api.pause(&large.0.id, true).await)?;
            ensure!(status == 503 && message.contains("has left to capture it"), "{status}: {message}");
            ensure!(!node.vmm(&large.0.id)?.file("root/saved-pages").exists());
        }
        let (small, guest) = start(&node).await?;
        ensure!(guest.run("echo started").await? == "started\n");
        node.api.pause(&small.id, true).await?;
        drop(ballast);
        ensure!(kills_for_memory()? == kills);
        node.api.pause(&large.0.id, true).await?;
        resumes_whole(&node, &large).await
    };
    node.with_setting("AENV_RESERVE_MB", "64", steps).await
}
