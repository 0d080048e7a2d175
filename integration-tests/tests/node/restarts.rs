//! Guests outlive both services, and a stop leaves nothing.

use std::process::Command;

use aenv_cli::process::{Event, Launch};
use aenv_integration_tests::{DAEMON, Process, SERVER, entries, eventually, run};
use aenv_proto::daemon::StartVmRequest;
use anyhow::{Result, ensure};
use rustix::process::Signal;

use crate::{idle_node, refusal, start};

/// Appends blocks past the guest's cache until told to stop, keeping a copy in memory, and then compares the two.
const WRITER: &str = "
    set -e
    echo started
    until [ -e /dev/shm/stop ]; do
        head -c 256K /dev/urandom >/dev/shm/block
        dd if=/dev/shm/block of=data bs=256K oflag=direct,append conv=notrunc status=none
        cat /dev/shm/block >>/dev/shm/copy
        [ $(stat -c%s data) -lt 200000000 ] || sleep 1
    done
    dd if=data bs=1M iflag=direct status=none | cmp - /dev/shm/copy";

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_guest_loses_no_write_when_the_daemon_is_killed_or_restarted() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let (sandbox, guest) = start(&node).await?;
    let mut writer = guest.start(Launch::script(WRITER)).await?;
    assert!(matches!(writer.next().await?, Event::Stdout(_)));

    let mut written = 0;
    let mut signals = vec![Signal::KILL, Signal::TERM, Signal::KILL];
    if aenv_host::kernel()? < aenv_host::Version(6, 9, 0) {
        eprintln!("NOT TESTED: surviving a killed daemon needs Linux 6.9, which the lab has");
        signals = vec![Signal::TERM];
    }
    for signal in signals {
        node.pid(DAEMON)?.end(signal).await?;
        // Of two commands at once, one needs a new connection. It waits for the daemon instead of failing.
        let (first, second, started) = tokio::join!(guest.run("echo a"), guest.run("echo b"), node.script("start"));
        started?;
        assert_eq!(first? + &second?, "a\nb\n");
        let earlier = written;
        written = eventually(async || {
            let size: u64 = guest.run("stat -c%s data").await?.trim().parse()?;
            ensure!(size > earlier + (1 << 20), "the guest has stopped writing");
            Ok(size)
        })
        .await?;
    }
    guest.run("touch /dev/shm/stop").await?;
    assert!(matches!(writer.next().await?, Event::Exit(0)));
    node.api.kill(&sandbox.id).await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_new_server_adopts_its_sandboxes_and_destroys_strays() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let ((kept, guest), (dying, _)) = (start(&node).await?, start(&node).await?);
    guest.run("echo remembered >/dev/shm/note").await?;
    node.api.set_timeout(&kept.id, 1234).await?;
    let deadline =
        node.api.list().await?.into_iter().find(|one| one.identity.sandbox_id == kept.id).map(|one| one.end_at);

    node.pid(SERVER)?.end(Signal::KILL).await?;
    node.vmm(&dying.id)?.end(Signal::KILL).await?;
    let stray =
        StartVmRequest { id: "stray".to_owned(), cpu_count: 1, memory_mib: 128, disk_mib: 64, ..Default::default() };
    node.daemon()?.start_vm(stray).await?;
    node.script("start").await?;

    assert_eq!(guest.run("cat /dev/shm/note").await?, "remembered\n");
    assert_eq!(refusal(node.api.get(&dying.id).await)?.0, 404);
    let listed: Vec<_> =
        node.api.list().await?.into_iter().map(|one| (one.identity.sandbox_id, Some(one.end_at))).collect();
    assert_eq!(listed, [(kept.id.clone(), deadline)]);
    node.api.kill(&kept.id).await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_stop_leaves_nothing_even_after_a_crash() -> Result<()> {
    let node = idle_node().await?;
    let network = || run(Command::new("ip").args(["-brief", "address"]));
    let links = network()?;
    let (sandbox, guest) = start(&node).await?;
    assert_eq!(network()?, links);
    let _writer = guest.start(Launch::script(WRITER)).await?;
    let processes = [node.vmm(&sandbox.id)?, node.vmm("fuse-holder")?, node.pid(SERVER)?];

    node.pid(DAEMON)?.end(Signal::KILL).await?;
    node.script("kill").await?;
    for process in processes {
        process.gone().await?;
    }
    let left: Vec<String> = node.footprint()?.into_iter().filter(|path| !path.contains("/store/")).collect();
    assert!(left.is_empty(), "{left:?}");
    assert!(!node.run_dir.exists() && !node.cgroup()?.exists());
    let name = node.cgroup()?.file_name().unwrap().to_string_lossy().into_owned();
    assert!(!entries("/run/udev/rules.d".as_ref()).iter().any(|rule| rule.to_string_lossy().contains(&name)));

    node.script("start").await?;
    assert_eq!(start(&node).await?.1.run("echo again").await?, "again\n");
    assert_eq!(refusal(node.api.get(&sandbox.id).await)?.0, 404);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn the_daemon_replaces_a_fork_server_that_has_died() -> Result<()> {
    let node = idle_node().await?;
    let (first, guest) = start(&node).await?;
    let child = run(Command::new("ps").args(["-o", "pid=", "--ppid", &node.pid(DAEMON)?.0.to_string()]))?;
    Process(child.trim().parse()?).end(Signal::KILL).await?;
    let (second, _) = start(&node).await?;
    assert_eq!(guest.run("echo alive").await?, "alive\n");
    node.api.kill(&first.id).await?;
    Ok(node.api.kill(&second.id).await?)
}
