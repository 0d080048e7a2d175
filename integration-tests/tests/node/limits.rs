//! A guest that takes all that it can hurts only itself.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use aenv_cli::process::Launch;
use aenv_integration_tests::eventually;
use anyhow::{Result, ensure};

use crate::{LIFE_SECONDS, idle_node, refusal, start};

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_vmm_has_limits_and_its_death_for_memory_is_named() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    let (vmm, cgroup) = (node.vmm(&sandbox.id)?, node.cgroup()?.join(&sandbox.id));
    let limits = fs::read_to_string(vmm.file("limits"))?.split_whitespace().collect::<Vec<_>>().join(" ");
    for limit in ["processes 256 256", "open files 2048 2048", "core file size 0 0"] {
        assert!(limits.contains(limit), "{limits}");
    }
    assert_eq!(fs::read_to_string(vmm.file("oom_score_adj"))?, "1000\n");
    if let Err(lack) = aenv_host::controllers() {
        eprintln!("NOT TESTED here, but in the lab: {lack}");
        return Ok(());
    }
    let read = |name| fs::read_to_string(cgroup.join(name));
    assert_eq!([read("cpu.max")?, read("pids.max")?], ["200000 100000\n", "256\n"]);
    assert_eq!(read("memory.max")?.trim().parse::<u64>()? >> 20, 2 * 1024 + 640);
    for device in node.ublk_devices() {
        // The kernel applies a device's share to the dirty pages that the writer's cgroup may have.
        let number = |path: String| Ok::<_, anyhow::Error>(fs::read_to_string(path)?.trim().parse::<f64>()?);
        let name = device.file_name().unwrap().to_string_lossy().replace("ublkc", "ublkb");
        let share = number(format!("/sys/block/{name}/bdi/max_ratio_fine"))? / 1e6;
        let mib = share * number("/proc/sys/vm/dirty_ratio".to_owned())? / 100.0 * (1024.0 + 640.0);
        assert!((24.0..40.0).contains(&mib), "{name} may have {mib} MiB of dirty pages");
    }

    guest.run("head -c 16M /dev/zero >/dev/shm/held").await?;
    fs::write(cgroup.join("memory.max"), "8M")?;
    let (_, message) = eventually(async || refusal(node.api.get(&sandbox.id).await)).await?;
    assert!(message.contains("for lack of memory"), "{message}");
    Ok(())
}

/// A slow host only makes these take longer, so the bounds cannot be missed by chance.
#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn disk_and_network_keep_to_their_rates() -> Result<()> {
    let node = idle_node().await?;
    let trainer = TcpListener::bind("127.0.0.1:18001")?;
    let received = std::thread::spawn(move || trainer.accept()?.0.read_to_end(&mut Vec::new()));
    for (setting, script) in [
        ("AENV_DISK_RATE_MB", "dd if=/dev/zero of=file bs=1M count=32 oflag=direct status=none"),
        ("AENV_NETWORK_RATE_MB", "exec 3<>/dev/tcp/trainer.internal/18001; head -c 48M /dev/zero >&3"),
    ] {
        let steps = async {
            let (sandbox, guest) = start(&node).await?;
            node.api.pause(&sandbox.id, true).await?;
            node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
            let began = Instant::now();
            guest.run(script).await?;
            ensure!(began.elapsed() > Duration::from_secs(6), "{setting}: {:?}", began.elapsed());
            eventually(async || {
                ensure!(setting.contains("DISK") || received.is_finished());
                Ok(())
            })
            .await
        };
        node.with_setting(setting, "4", steps).await?;
    }
    assert_eq!(received.join().unwrap()?, 48 << 20);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_guest_that_runs_wild_leaves_its_neighbour_alone_and_can_be_killed() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let (neighbour, bystander) = start(&node).await?;
    for script in [
        "bomb() { bomb | bomb & }; echo; bomb; sleep 1000",
        "echo; yes >/dev/console & yes",
        // A crash's handler runs outside the workload's PID namespace.
        "echo '|/usr/bin/unshare --mount-proc /usr/bin/pkill -STOP -x agent' >/proc/sys/kernel/core_pattern
         echo; sh -c 'kill -ABRT $$'; sleep 1000",
    ] {
        let (sandbox, guest) = start(&node).await?;
        let mut wild = guest.start(Launch { user: Some("root".to_owned()), ..Launch::script(script) }).await?;
        // The agent may be stopped before it has passed the line on.
        let _ = tokio::time::timeout(Duration::from_secs(5), wild.next()).await;
        assert_eq!(bystander.run("echo calm").await?, "calm\n", "{script}");
        node.api.pause(&sandbox.id, true).await?;
        node.api.kill(&sandbox.id).await?;
    }
    node.api.kill(&neighbour.id).await?;
    node.back_to(&before).await
}
