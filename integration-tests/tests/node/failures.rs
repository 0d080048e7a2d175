//! Creates that fail, each for a real reason at another step, and VMMs that die.

use std::fs;
use std::process::Command;

use aenv_cli::process::Launch;
use aenv_integration_tests::{DAEMON, Process, TestNode, entries, eventually, run};
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use crate::{LIFE_SECONDS, idle_node, refusal, start};

async fn failed_create(node: &TestNode) -> Result<(u16, String)> {
    refusal(node.api.create("base", LIFE_SECONDS).await)
}

/// Waits for the VMM of a create that is under way.
async fn starting_vmm(node: &TestNode) -> Result<Process> {
    eventually(async || {
        let vm = entries(&node.vms_dir()).pop().context("no VM yet")?;
        node.vmm(&vm.file_name().context("no name")?.to_string_lossy())
    })
    .await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_create_that_fails_at_any_step_leaves_nothing() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let check = async |(status, message): (u16, String), expected: &str| {
        let wanted = if message.contains("No space left") { 507 } else { 500 };
        ensure!(status == wanted && message.contains(expected), "expected {expected:?}, got {status}: {message}");
        ensure!(node.api.list().await?.is_empty());
        node.back_to(&before).await.context(expected.to_owned())
    };

    let remount =
        |options: &str| run(Command::new("mount").args(["-o", &format!("remount,{options}")]).arg(node.vms_dir()));
    remount("ro")?;
    let outcome = failed_create(&node).await;
    remount("rw")?;
    check(outcome?, "create the jail").await?;

    let limit = node.cgroup()?.join("cgroup.max.descendants");
    fs::write(&limit, "1")?;
    let outcome = failed_create(&node).await;
    fs::write(&limit, "max")?;
    check(outcome?, "create the cgroup").await?;

    let (tops, aside) = (node.home.join("daemon/tops"), node.home.join("aside"));
    fs::rename(&tops, &aside)?;
    fs::write(&tops, "")?;
    let outcome = failed_create(&node).await;
    fs::remove_file(&tops)?;
    fs::rename(&aside, &tops)?;
    check(outcome?, "tops").await?;

    // Room for the jail's folders and console but not its files, so the disk and the network slot exist by then.
    let used = rustix::fs::statfs(node.vms_dir()).map(|tmpfs| (tmpfs.f_files, tmpfs.f_files - tmpfs.f_ffree))?;
    remount(&format!("nr_inodes={}", used.1 + 5))?;
    let outcome = failed_create(&node).await;
    remount(&format!("nr_inodes={}", used.0))?;
    check(outcome?, "fill the jail").await?;

    let (outcome, killed) =
        tokio::join!(failed_create(&node), async { starting_vmm(&node).await?.signal(Signal::KILL) });
    killed?;
    check(outcome?, "").await?;

    let catalog = rusqlite::Connection::open(node.home.join("server/catalog.db"))?;
    catalog.execute_batch("CREATE TRIGGER full BEFORE INSERT ON Sandboxes BEGIN SELECT RAISE(FAIL, 'no room'); END")?;
    let outcome = failed_create(&node).await;
    catalog.execute_batch("DROP TRIGGER full")?;
    check(outcome?, "no room").await?;

    assert_eq!(start(&node).await?.1.run("echo fine").await?, "fine\n");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_create_whose_caller_hangs_up_leaves_nothing() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    tokio::select! {
        _ = node.api.create("base", LIFE_SECONDS) => anyhow::bail!("the create finished before its VMM was seen"),
        vmm = starting_vmm(&node) => vmm?,
    };
    node.back_to(&before).await?;
    assert!(node.api.list().await?.is_empty());
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_create_that_loses_its_daemon_leaves_nothing() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let crash = async {
        // Stopped, so that the create cannot finish first.
        starting_vmm(&node).await?.signal(Signal::STOP)?;
        node.pid(DAEMON)?.signal(Signal::KILL)?;
        node.cgroup().and_then(|cgroup| {
            let vm = entries(&node.vms_dir()).pop().context("no VM")?;
            Ok(fs::write(cgroup.join(vm.file_name().context("no name")?).join("cgroup.kill"), "1")?)
        })
    };
    let (outcome, crashed) = tokio::join!(failed_create(&node), crash);
    crashed?;
    assert!(matches!(outcome?.0, 500 | 503));
    let (status, message) = failed_create(&node).await?;
    assert!(status == 503 && message.contains(DAEMON), "{status}: {message}");

    node.script("start").await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_guest_that_panics_ends_its_sandbox_and_says_why() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let (sandbox, guest) = start(&node).await?;
    let mut waiting = guest.start(Launch::script("sleep 1000")).await?;
    assert!(guest.run("echo c | sudo tee /proc/sysrq-trigger >/dev/null").await.is_err());

    assert!(waiting.next().await.is_err_and(|error| error.to_string().contains("sysrq triggered crash")));
    let (status, message) = refusal(node.api.get(&sandbox.id).await)?;
    assert!(
        status == 404 && message.contains("the machine stopped") && message.contains("sysrq triggered crash"),
        "{message}"
    );
    node.back_to(&before).await
}
