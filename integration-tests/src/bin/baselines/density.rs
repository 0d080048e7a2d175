//! What sandboxes cost the host in memory and CPU.

use std::path::Path;
use std::time::{Duration, Instant};

use aenv_api_types::{NewSnapshot, WaitFor};
use aenv_cli::api::Sandbox;
use aenv_cli::process::Launch;
use aenv_integration_tests::{DAEMON, SERVER, TestNode, mib_in};
use aenv_proto::daemon::Empty;
use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::bursts::{first_result, kill_all};
use crate::figures::Figures;
use crate::figures::Target::{AtLeast, AtMost};
use crate::{BASE, HOUR, is_lab};

const SETTLE: Duration = Duration::from_secs(15);
const DATA_MIB: f64 = 64.0;

fn host(name: &str) -> Result<f64> {
    mib_in(Path::new("/proc/meminfo"), name)
}

/// With the page cache and the kernel's own, and so with any compressed swap too.
fn used() -> Result<f64> {
    Ok(host("MemTotal")? - host("MemFree")?)
}

fn services(node: &TestNode) -> Result<f64> {
    Ok(node.pid(SERVER)?.mib("smaps_rollup", "Pss")? + node.pid(DAEMON)?.mib("smaps_rollup", "Pss")?)
}

fn of_vmms(node: &TestNode, sandboxes: &[Sandbox], name: &str) -> Result<f64> {
    sandboxes.iter().map(|sandbox| node.vmm(&sandbox.id)?.mib("smaps_rollup", name)).sum()
}

async fn cpu_seconds(node: &TestNode) -> Result<f64> {
    let loads = node.daemon()?.measure_vms(Empty {}).await?.into_inner().vms;
    Ok(loads.values().map(|load| load.cpu_micros as f64 / 1e6).sum())
}

pub async fn idle(node: &TestNode, count: usize, figures: &mut Figures) -> Result<()> {
    kill_all(node, &[first_result(node).await?]).await?;
    sleep(SETTLE).await;
    let (own, all) = (services(node)?, used()?);
    let mut sandboxes = Vec::new();
    for _ in 0..count {
        sandboxes.push(first_result(node).await?);
    }
    sleep(4 * SETTLE).await;
    let each = |total: f64| total / count as f64;
    let (vmms, own) = (of_vmms(node, &sandboxes, "Pss")?, (services(node)? - own).max(0.0));
    figures.add(
        format!("{count} idle: PSS of each, with its share of the services, MiB"),
        each(vmms + own),
        AtMost(12.0),
    );
    for (name, field) in
        [("pages of its own", "Pss_Anon"), ("its jail's copy of the VMM", "Pss_Shmem"), ("shared files", "Pss_File")]
    {
        figures.add(format!("  of which {name}"), each(of_vmms(node, &sandboxes, field)?), None);
    }
    figures.add(format!("{count} idle: fall in the host's free memory for each, MiB"), each(used()? - all), None);
    let cpu = cpu_seconds(node).await?;
    sleep(SETTLE).await;
    let busy = each(cpu_seconds(node).await? - cpu) / SETTLE.as_secs_f64();
    figures.add(format!("{count} idle: per cent of a CPU for each"), 100.0 * busy, None);
    kill_all(node, &sandboxes).await
}

pub async fn freed(node: &TestNode, figures: &mut Figures) -> Result<()> {
    for (mib, seconds) in [(200, 15), (512, 10)] {
        let sandbox = first_result(node).await?;
        let (guest, vmm) = (node.api.envd(&sandbox), node.vmm(&sandbox.id)?);
        let script = format!(r#"exec python3 -c 'held = b"x" * ({mib} << 20); print(flush=True); input()'"#);
        let mut holder = guest.start(Launch { stdin: true, ..Launch::script(&script) }).await?;
        holder.next().await?;
        let full = vmm.mib("status", "RssAnon")?;
        guest.send_input(holder.pid, false, b"\n").await?;
        sleep(Duration::from_secs(seconds)).await;
        let share = 100.0 * (full - vmm.mib("status", "RssAnon")?) / f64::from(mib);
        figures.add(format!("{mib} MiB touched and freed: per cent back after {seconds} s"), share, AtLeast(90.0));
        kill_all(node, &[sandbox]).await?;
    }
    Ok(())
}

pub async fn overcommit(node: &TestNode, count: usize, figures: &mut Figures) -> Result<()> {
    if is_lab() {
        // So that the template's cached memory and layers count too.
        node.script("stop").await?;
        std::fs::write("/proc/sys/vm/drop_caches", "3")?;
        node.script("start").await?;
    }
    let before = used()? - services(node)?;
    let (mut sandboxes, mut first_vmms, mut sums) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..count {
        let sandbox = node.api.create(BASE, 3 * HOUR).await?;
        first_vmms.push(node.vmm(&sandbox.id)?);
        let fill = format!("head -c {DATA_MIB}M /dev/urandom | tee /dev/shm/data | cksum");
        sums.push(node.api.envd(&sandbox).run(&fill).await?);
        sandboxes.push(sandbox);
    }
    // Until it has moved all of them or given up, and what was read ahead is dropped.
    let began = Instant::now();
    let moved = || first_vmms.iter().filter(|vmm| !vmm.file("stat").exists()).count();
    while moved() < count && began.elapsed() < 40 * SETTLE {
        sleep(SETTLE).await;
    }
    sleep(2 * SETTLE).await;
    let (memory, taken) = (node.api.node().await?.memory, used()? - before);
    figures.add(format!("{count} idle with 64 MiB of data: moved unasked"), moved() as f64, None);
    figures.add("  host memory for each, page cache and kernel included, MiB", taken / count as f64, None);
    figures.add("  promised / used", memory.promised_mb as f64 / taken, AtLeast(20.0));
    for (sandbox, sum) in sandboxes.iter().zip(sums) {
        ensure!(node.api.envd(sandbox).run("cksum </dev/shm/data").await? == sum, "{} has other data", sandbox.id);
    }
    kill_all(node, &sandboxes).await
}

/// Counts from the first sibling's read, which leaves the one copy that is needed.
pub async fn sharing(node: &TestNode, count: u32, figures: &mut Figures) -> Result<()> {
    let parent = node.api.create(BASE, HOUR).await?;
    let fill =
        format!("head -c {DATA_MIB}M /dev/urandom | tee /dev/shm/data | dd of=data bs=1M iflag=fullblock oflag=direct");
    node.api.envd(&parent).run(&fill).await?;
    let stored = NewSnapshot { wait_for: Some(WaitFor::Store), ..NewSnapshot::default() };
    let snapshot = node.api.snapshot(&parent.id, &stored).await?.snapshot_id;
    kill_all(node, &[parent]).await?;
    let siblings = try_join_all((0..count).map(|_| node.api.create(&snapshot, HOUR))).await?;
    let read = async |some: &[Sandbox], script: &str| {
        for sibling in some {
            node.api.envd(sibling).run(script).await?;
        }
        sleep(SETTLE).await;
        Ok::<_, anyhow::Error>(host("Buffers")? + host("Cached")? + of_vmms(node, &siblings, "Anonymous")?)
    };
    read(&siblings, "dd if=data of=/dev/null bs=1M count=1 iflag=direct").await?;
    for (name, script) in [
        ("one file", "dd if=data of=/dev/null bs=1M iflag=direct"),
        ("the memory that they have in common", "dd if=/dev/shm/data of=/dev/null bs=1M"),
    ] {
        let first = read(&siblings[..1], script).await?;
        let copies = 1.0 + (read(&siblings[1..], script).await? - first) / DATA_MIB;
        figures.add(format!("{count} siblings read {name}: copies on the host"), copies, None);
    }
    kill_all(node, &siblings).await?;
    Ok(node.api.delete_snapshot(&snapshot).await?)
}

/// Only in the lab, as it fills the host.
pub async fn pressure(node: &TestNode, figures: &mut Figures) -> Result<()> {
    const EACH_MIB: f64 = 320.0;
    const LEFT_MIB: f64 = 1536.0;
    // Guests take far longer to fill memory than this does.
    let _ballast = std::hint::black_box(vec![1_u8; ((host("MemAvailable")? - LEFT_MIB) as usize) << 20]);
    let kills = || Ok::<_, anyhow::Error>(aenv_host::parse_stat(&std::fs::read_to_string("/proc/vmstat")?, "oom_kill"));
    let (before, count) = (kills()?, (1.25 * LEFT_MIB / EACH_MIB).ceil() as usize);
    let sandboxes = try_join_all((0..count).map(|_| node.api.create(BASE, 3 * HOUR))).await?;
    let script = format!(
        r#"exec python3 -c 'held = b"x" * ({EACH_MIB} << 20); print(flush=True); input(); print(set(held[::65536]))'"#
    );
    let hold = async |sandbox| {
        let mut holder = node.api.envd(sandbox).start(Launch { stdin: true, ..Launch::script(&script) }).await?;
        holder.next().await.map(|_| holder)
    };
    let holders = try_join_all(sandboxes.iter().map(hold)).await?;
    figures.add("guests at once fill this part of the available memory", count as f64 * EACH_MIB / LEFT_MIB, None);
    figures.add("  moves", node.api.node().await?.memory.reclaims as f64, None);
    for (sandbox, mut holder) in sandboxes.iter().zip(holders) {
        node.api.envd(sandbox).send_input(holder.pid, false, b"\n").await?;
        ensure!(matches!(holder.next().await?, aenv_cli::process::Event::Stdout(text) if text.starts_with(b"{120}")));
    }
    figures.add(
        "  processes that the host's kernel killed",
        (kills()?.unwrap_or(0) - before.unwrap_or(0)) as f64,
        AtMost(0.0),
    );
    kill_all(node, &sandboxes).await
}
