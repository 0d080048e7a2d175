//! Memory that the node wins back from running sandboxes.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::SystemTime;

use aenv_api_types::{GetMetrics, MemoryRoom, MetricsQuery};
use aenv_cli::process::{Event, Launch};
use aenv_integration_tests::{DAEMON, PATIENCE, TestNode, eventually};
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::{LIFE_SECONDS, idle_node, refusal, start};

/// More than a VMM of any kind is left with.
const FILL: &str =
    "head -c 1M /dev/urandom >/dev/shm/seed; for _ in {1..160}; do cat /dev/shm/seed; done >/dev/shm/data";
const SUM: &str = "cksum /dev/shm/data";

fn private_mib(node: &TestNode, sandbox: &str) -> Result<f64> {
    node.vmm(sandbox)?.mib("status", "RssAnon")
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn an_idle_sandbox_gives_its_memory_back_and_keeps_its_jobs_and_connections() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let trainer = TcpListener::bind("127.0.0.1:18001")?;
    let steps = async {
        let (sandbox, guest) = start(&node).await?;
        // It passes lines from the trainer to its client, and sends the trainer the time every second. One `read -t` for
        // both would lose a newline that arrives just as its time is up.
        let relay = "exec 3<>/dev/tcp/trainer.internal/18001 4<> <(:)
            while :; do read -t 1 -u 4; echo $EPOCHSECONDS >&3; done &
            while read -r -u 3 line; do echo $line; done";
        let mut relay = guest.start(Launch::script(relay)).await?;
        let mut outside = trainer.accept()?.0;
        outside.set_read_timeout(Some(PATIENCE))?;
        let mut ticks = BufReader::new(outside.try_clone()?).lines();
        let sum = guest.run(&format!("{FILL}; {SUM}")).await?;
        let full = private_mib(&node, &sandbox.id)?;
        eventually(async || {
            ensure!(node.api.node().await?.memory.reclaims == 1);
            ensure!(private_mib(&node, &sandbox.id)? < full - 128.0);
            Ok(())
        })
        .await?;
        for round in 0..3 {
            let asked = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
            writeln!(outside, "{round}")?;
            let answer = timeout(PATIENCE, relay.next()).await.context("the relay is silent")??;
            ensure!(matches!(answer, Event::Stdout(line) if line == format!("{round}\n").as_bytes()), "round {round}");
            while ticks.next().context("the ticks have ended")?.context("no tick")?.parse::<u64>()? <= asked {}
            match round {
                // Back to the slot's first tap, by a daemon that has only its record.
                0 => node.restart(DAEMON, Signal::KILL).await?,
                1 => guest.run("echo written >note").await.map(drop)?,
                _ => break,
            }
            eventually(async || Ok(node.api.reclaim(&sandbox.id).await?)).await?;
        }
        ensure!(guest.run(&format!("cat note; {SUM}")).await? == format!("written\n{sum}"));
        let now = guest.run("echo $EPOCHSECONDS").await?.trim().parse::<u64>()?;
        ensure!(now.abs_diff(SystemTime::UNIX_EPOCH.elapsed()?.as_secs()) <= 2, "its clock says {now}");
        node.api.pause(&sandbox.id, true).await?;
        node.api.resume(&sandbox.id, LIFE_SECONDS, true).await?;
        ensure!(guest.run("cat note").await? == "written\n");
        Ok(node.api.kill(&sandbox.id).await?)
    };
    node.with_setting("AENV_IDLE_SECONDS", "2", steps).await?;
    node.back_to(&before).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn freed_memory_and_an_idle_page_cache_return_to_the_host() -> Result<()> {
    let node = idle_node().await?;
    if node.api.node().await?.vmm == "qemu" && aenv_host::qemu()?.version >= aenv_host::Version(8, 2, 0) {
        eprintln!("NOT TESTED: this QEMU cannot free a guest's pages");
        return Ok(());
    }
    let steps = async {
        let ((sandbox, guest), (_, sibling)) = (start(&node).await?, start(&node).await?);
        let vmm = node.vmm(&sandbox.id)?;
        for (fill, then) in [(FILL, "rm /dev/shm/data"), ("head -c 160M /dev/zero >file", ":")] {
            guest.run(fill).await?;
            let full = private_mib(&node, &sandbox.id)?;
            guest.run(then).await?;
            eventually(async || {
                ensure!(vmm.mib("status", "RssAnon")? < full - 64.0, "after {fill}");
                Ok(())
            })
            .await?;
        }
        ensure!(guest.run("cksum <file").await? == sibling.run("head -c 160M /dev/zero | cksum").await?);
        Ok(())
    };
    node.with_setting("AENV_IDLE_SECONDS", "5", steps).await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_host_that_is_short_of_memory_stops_guests_until_traffic_and_refuses_starts() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    guest.run(&format!("{FILL}; echo kept >/dev/shm/note")).await?;
    let full = private_mib(&node, &sandbox.id)?;
    let steps = async {
        let (status, message) = refusal(node.api.create("base", LIFE_SECONDS).await)?;
        ensure!(status == 429 && message.contains("maximum number of concurrent") && message.contains("MiB of memory"));
        eventually(async || {
            let memory = node.api.node().await?.memory;
            ensure!(
                memory.room == MemoryRoom::Out && memory.held_sandboxes == 1 && memory.reclaims == 1,
                "{}",
                serde_json::json!(memory)
            );
            ensure!(private_mib(&node, &sandbox.id)? < full - 128.0);
            Ok(())
        })
        .await?;
        // A sample would let the guest go on.
        let metrics = GetMetrics { id: sandbox.id.clone(), query: MetricsQuery::default() };
        ensure!(node.api.call(metrics).await?.is_empty());
        ensure!(node.api.node().await?.memory.held_sandboxes == 1);
        ensure!(guest.run("cat /dev/shm/note").await? == "kept\n");
        Ok(())
    };
    node.with_setting("AENV_RESERVE_MB", "100000000", steps).await?;
    ensure!(guest.run("cat /dev/shm/note").await? == "kept\n");
    Ok(())
}
