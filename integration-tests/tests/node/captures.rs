//! Captures that fail or are cut short, and what outlives a restart.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use aenv_api_types::{Durability, NewSnapshot, SandboxState, WaitFor};
use aenv_cli::api::Sandbox;
use aenv_cli::process::{Event, Launch};
use aenv_integration_tests::{DAEMON, SERVER, TestNode, entries, eventually, run};
use anyhow::{Result, ensure};
use rustix::fs::FallocateFlags;
use rustix::process::Signal;

use crate::{LIFE_SECONDS, NoUploads, idle_node, is_firecracker_lab, refusal, start};

const MIB: u64 = 1 << 20;

async fn snapshot(node: &TestNode, sandbox: &Sandbox) -> Result<String> {
    Ok(node.api.snapshot(&sandbox.id, &NewSnapshot::default()).await?.snapshot_id)
}

/// In a new sandbox, whose cache of its disk is then dropped.
async fn run_from(node: &TestNode, snapshot: &str, script: &str) -> Result<String> {
    let sandbox = node.api.create(snapshot, LIFE_SECONDS).await?;
    let output = node.api.envd(&sandbox).run(&format!("sync; sudo sysctl -q vm.drop_caches=1; {script}")).await;
    node.api.kill(&sandbox.id).await?;
    Ok(output?)
}

/// Puts the daemon's state on a small file system, with links to the templates and their cache.
struct SmallDisk {
    state: PathBuf,
}

impl SmallDisk {
    async fn mount(node: &TestNode) -> Result<Self> {
        node.script("kill").await?;
        let disk = Self { state: node.home.join("daemon") };
        let real = disk.state.with_extension("real");
        fs::rename(&disk.state, &real)?;
        fs::create_dir(&disk.state)?;
        run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=400M", "small"]).arg(&disk.state))?;
        fs::create_dir_all(disk.state.join("store/v1"))?;
        for blob in entries(&real.join("store/v1")) {
            std::os::unix::fs::symlink(&blob, disk.state.join(blob.strip_prefix(&real)?))?;
        }
        std::os::unix::fs::symlink(real.join("cache"), disk.state.join("cache"))?;
        node.script("start").await.map(|()| disk)
    }

    fn leave_free(&self, bytes: u64) -> Result<()> {
        let ballast = File::create(self.state.join("ballast"))?;
        let space = rustix::fs::statvfs(&self.state)?;
        let excess = (space.f_bavail * space.f_frsize).saturating_sub(bytes);
        if excess != 0 {
            rustix::fs::fallocate(ballast, FallocateFlags::empty(), 0, excess)?;
        }
        Ok(())
    }

    async fn unmount(self, node: &TestNode) -> Result<()> {
        node.script("kill").await?;
        run(Command::new("umount").arg(&self.state))?;
        Ok(fs::rename(self.state.with_extension("real"), &self.state)?)
    }
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn on_a_full_disk_a_capture_fails_the_sandbox_runs_on_and_the_next_is_complete() -> Result<()> {
    let node = idle_node().await?;
    let disk = SmallDisk::mount(&node).await?;
    let steps = async {
        let (sandbox, guest) = start(&node).await?;
        let sums = "cksum /dev/shm/memory on-disk";
        let fill = "yes $RANDOM | head -c 68M >/dev/shm/memory; head -c 64K /dev/urandom >on-disk; sync";
        let expected = guest.run(&format!("{fill}; {sums}")).await?;

        // Enough to begin, so the disk is sealed and the VMM has handed over its dirty pages before it fails.
        disk.leave_free(66 * MIB)?;
        ensure!(refusal(node.api.pause(&sandbox.id, true).await)?.0 == 507);
        ensure!(guest.run("echo running").await? == "running\n");

        disk.leave_free(0)?;
        let mut writer = guest.start(Launch::script("echo late >late; sync")).await?;
        let (status, message) = refusal(node.api.fork(&sandbox.id, 2, LIFE_SECONDS).await)?;
        ensure!(status == 507 && message.contains("full"), "{status}: {message}");
        ensure!(tokio::time::timeout(Duration::from_secs(3), writer.next()).await.is_err(), "the write did not wait");

        disk.leave_free(u64::MAX)?;
        ensure!(matches!(writer.next().await?, Event::Exit(0)));
        let taken = snapshot(&node, &sandbox).await?;
        ensure!(run_from(&node, &taken, &format!("{sums}; cat late")).await? == expected + "late\n");
        Ok(node.api.delete_snapshot(&taken).await?)
    };
    let outcome = steps.await;
    disk.unmount(&node).await.and(outcome)
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn what_the_catalog_refuses_does_not_happen() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let (sandbox, guest) = start(&node).await?;
    let empty = snapshot(&node, &sandbox).await?;
    guest.run("echo kept | tee /dev/shm/note >note; sync").await?;
    let catalog = rusqlite::Connection::open(node.home.join("server/catalog.db"))?;
    let refuse = "CREATE TRIGGER full BEFORE INSERT ON Sandboxes BEGIN SELECT RAISE(FAIL, 'no room'); END";

    catalog.execute_batch(refuse)?;
    let outcomes = (node.api.pause(&sandbox.id, true).await, node.api.rollback(&sandbox.id, &empty).await);
    catalog.execute_batch("DROP TRIGGER full")?;
    assert!(refusal(outcomes.0)?.1.contains("no room") && refusal(outcomes.1)?.1.contains("no room"));
    assert_eq!(guest.run("cat note").await?, "kept\n");

    node.api.pause(&sandbox.id, true).await?;
    catalog.execute_batch(refuse)?;
    let outcome = node.api.resume(&sandbox.id, LIFE_SECONDS, true).await;
    catalog.execute_batch("DROP TRIGGER full")?;
    assert!(refusal(outcome)?.1.contains("no room"));
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    assert_eq!(guest.run("sudo sysctl -q vm.drop_caches=1; cat note /dev/shm/note").await?, "kept\nkept\n");

    node.api.kill(&sandbox.id).await?;
    node.api.delete_snapshot(&empty).await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn forced_huge_pages_fail_a_capture_by_name_and_spoil_no_later_one() -> Result<()> {
    const POLICY: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";
    let node = idle_node().await?;
    if !is_firecracker_lab(&node).await? {
        return Ok(());
    }
    let (sandbox, guest) = start(&node).await?;
    guest.run("echo kept >/dev/shm/note").await?;
    fs::write(POLICY, "force")?;
    let outcome = node.api.pause(&sandbox.id, true).await;
    fs::write(POLICY, "never")?;
    let (_, message) = refusal(outcome)?;
    assert!(message.contains(POLICY), "{message}");

    // A mount gets these from the kernel's command line, unless it says otherwise.
    run(Command::new("mount").args(["-o", "remount,huge=always"]).arg(node.vms_dir()))?;
    node.api.pause(&sandbox.id, true).await?;
    node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
    assert_eq!(guest.run("cat /dev/shm/note").await?, "kept\n");
    Ok(())
}

/// Keeps one copy of a growing file in memory and another on disk.
const WRITER: &str = "
    echo started
    until [ -e /dev/shm/stop ]; do
        head -c 16K /dev/urandom | tee -a /dev/shm/copy | dd of=data bs=16K iflag=fullblock oflag=direct,append conv=notrunc status=none
    done
    touch /dev/shm/stopped";

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_service_that_dies_in_a_capture_spoils_no_later_one() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    assert!(matches!(guest.start(Launch::script(WRITER)).await?.next().await?, Event::Stdout(_)));
    let saved = node.vmm(&sandbox.id)?.file("root/saved-state");
    let mut services = vec![SERVER, DAEMON];
    if aenv_host::kernel()? < aenv_host::Version(6, 9, 0) {
        eprintln!("NOT TESTED: surviving a killed daemon needs Linux 6.9, which the lab has");
        services.pop();
    }
    for service in services {
        let (victim, saved) = (node.pid(service)?, saved.clone());
        // The file is there only while the guest is stopped.
        let killer = tokio::task::spawn_blocking(move || {
            while !saved.exists() {
                std::thread::sleep(Duration::from_millis(1));
            }
            victim.signal(Signal::KILL)
        });
        while snapshot(&node, &sandbox).await.is_ok() {}
        killer.await??;
        victim.gone().await?;
        node.script("start").await?;
        assert_eq!(guest.run("echo running").await?, "running\n");

        let check = "touch /dev/shm/stop; until [ -e /dev/shm/stopped ]; do sleep 0.1; done; cmp data /dev/shm/copy && test -s data";
        run_from(&node, &snapshot(&node, &sandbox).await?, check).await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn paused_sandboxes_and_snapshots_outlive_the_node_and_a_loss_is_reported() -> Result<()> {
    let node = idle_node().await?;
    let _local = NoUploads::begin(&node)?;
    let (sandbox, guest) = start(&node).await?;
    guest.run("echo first | tee /dev/shm/note >note").await?;
    let named = NewSnapshot { name: Some("first".to_owned()), ..NewSnapshot::default() };
    node.api.snapshot(&sandbox.id, &named).await?;
    let (other, _) = start(&node).await?;
    let doomed =
        node.api.snapshot(&other.id, &NewSnapshot { wait_for: Some(WaitFor::Disk), ..NewSnapshot::default() }).await?;
    let layer = node.record(&other.id)?.memory_layers.pop().unwrap();
    assert!(doomed.durability == Some(Durability::Disk) && node.stored(&layer).exists());

    guest.run("echo second | tee -a /dev/shm/note >>note; sleep 1000 >/dev/null 2>&1 & echo $! >pid").await?;
    let vmm = node.vmm(&sandbox.id)?;
    node.api.pause(&sandbox.id, true).await?;
    // At once, before its data is likely to be on disk.
    for service in [DAEMON, SERVER] {
        node.pid(service)?.end(Signal::KILL).await?;
    }
    node.script("kill").await?;
    vmm.gone().await?;
    assert_eq!(entries(&node.staging()?), [] as [PathBuf; 0]);
    fs::remove_file(node.stored(&layer))?;
    node.script("start").await?;

    assert_eq!(node.api.get_snapshot(&doomed.snapshot_id).await?.durability, Some(Durability::Lost));
    assert_eq!(refusal(node.api.create(&doomed.snapshot_id, LIFE_SECONDS).await)?.0, 410);
    eventually(async || {
        let listed: Vec<_> =
            node.api.list().await?.into_iter().map(|one| (one.identity.sandbox_id, one.state)).collect();
        ensure!(listed == [(sandbox.id.clone(), SandboxState::Paused)]);
        Ok(())
    })
    .await?;
    assert_eq!(node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?.token, sandbox.token);
    assert_eq!(guest.run("kill -0 $(<pid) && cat note /dev/shm/note").await?, "first\nsecond\n".repeat(2));
    assert_eq!(node.api.lineage(Some(&sandbox.id)).await?.len(), 3);
    node.api.rollback(&sandbox.id, "first").await?;
    assert_eq!(guest.run("cat note /dev/shm/note").await?, "first\n".repeat(2));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_full_node_refuses_single_children_and_resumes_but_not_a_rollback() -> Result<()> {
    let node = idle_node().await?;
    node.restart_server_with("AENV_MAX_SANDBOXES", "2").await?;
    let steps = async {
        let (sandbox, guest) = start(&node).await?;
        let taken = snapshot(&node, &sandbox).await?;
        let (started, refused): (Vec<_>, _) =
            node.api.fork(&sandbox.id, 3, LIFE_SECONDS).await?.into_iter().partition(|child| child.is_ok());
        ensure!(
            started.len() == 1
                && refused.into_iter().all(|child| refusal(child).is_ok_and(|(status, _)| status == 429))
        );
        node.api.rollback(&sandbox.id, &taken).await?;

        node.api.pause(&sandbox.id, true).await?;
        let (third, _) = start(&node).await?;
        ensure!(refusal(node.api.resume(&sandbox.id, LIFE_SECONDS, true).await)?.0 == 429);
        node.api.kill(&third.id).await?;
        node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
        ensure!(guest.run("echo back").await? == "back\n");
        Ok(())
    };
    let outcome = steps.await;
    node.pid(SERVER)?.end(Signal::TERM).await.and(outcome)
}
