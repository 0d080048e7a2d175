//! Work on the disk inside a guest whose disk has 16 layers, beside the same guest on a raw file.
//!
//! The lowest of these layers has fio's file, a source tree and its archive. Each of the others has a random sixteenth of
//! that file's 64 KiB clusters. Both guests empty their caches before each job, and the host's cache holds all data.

use std::process::Command;
use std::time::{Duration, Instant};

use aenv_api_types::{NewSnapshot, WaitFor};
use aenv_cli::api::Sandbox;
use aenv_cli::files::Files;
use aenv_cli::process::{Envd, Launch};
use aenv_integration_tests::TestNode;
use anyhow::{Result, ensure};

use crate::by_hand::ByHand;
use crate::figures::Target::AtLeast;
use crate::figures::{Figures, median};
use crate::{BASE, HOUR};

const LAYERS: usize = 16;
/// The guest's image has no fio, so it gets the host's, with its libraries.
const PACK_FIO: &str = "tar -chf - --transform 's|.*/||' $(command -v fio) $(ldd $(command -v fio) | grep -o '/[^ ]*')";
const FIO: &str = "fio/ld-linux-x86-64.so.2 --library-path fio fio/fio --name=job --filename=data --size=128m --direct=1 \
    --ioengine=libaio --iodepth=16 --output-format=terse";
/// Python's standard library serves as the source tree. The CPU's caches are hidden, because fio aborts at the size of a
/// cache line that a guest in the lab reports.
const SET_UP: &str = "mount -t tmpfs none /sys/devices/system/cpu/cpu0/cache
    mkdir fio tree; tar -C fio -xf fio.tar; rm fio.tar
    tar -C \"$(python3 -c 'import os; print(os.path.dirname(os.__file__))')\" --exclude __pycache__ --exclude site-packages -cf tree.tar .
    tar -C tree --no-same-owner -xf tree.tar; git -C tree init -q; git -C tree add -A";
/// Reads come first, while the layers are not yet hidden.
const JOBS: [(&str, Job); 6] = [
    ("4 KiB random reads", Job::Fio("--rw=randread --bs=4k --io_size=16m")),
    ("1 MiB sequential reads", Job::Fio("--rw=read --bs=1m")),
    ("git status", Job::Script("git -C tree status >/dev/null")),
    ("unpacking a source tree", Job::Script("mkdir copy; tar -C copy -xf tree.tar; sync")),
    ("4 KiB random writes", Job::Fio("--rw=randwrite --bs=4k --io_size=16m --end_fsync=1")),
    ("1 MiB sequential writes", Job::Fio("--rw=write --bs=1m --end_fsync=1")),
];

enum Job {
    Fio(&'static str),
    Script(&'static str),
}

pub async fn run(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let (origin, snapshots) = build(node).await?;
    let (mut ours, mut floor) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        // Making the raw file reads all layers, and so caches them.
        let by_hand = ByHand::copy(node, &snapshots[LAYERS - 1]).await?;
        floor.push(by_hand.with_guest(&origin, time_jobs).await?);
        let sandbox = node.api.create(&snapshots[LAYERS - 1], HOUR).await?;
        ours.push(time_jobs(&node.api.envd(&sandbox)).await?);
        node.api.kill(&sandbox.id).await?;
    }
    for (number, (name, _)) in JOBS.iter().enumerate() {
        let [ours, floor] = [&ours, &floor].map(|rounds| Vec::from_iter(rounds.iter().map(|times| times[number])));
        let millis = median(ours.iter().map(|time| 1e3 * time.as_secs_f64()).collect());
        figures.add_ratio(format!("{name} ({millis:.0} ms): speed / a raw file's"), &floor, &ours, Some(AtLeast(0.9)));
    }
    for snapshot in snapshots {
        node.api.delete_snapshot(&snapshot).await?;
    }
    Ok(())
}

/// Returns a sandbox that has ended, and its snapshot for each layer. They are all kept, so that the node merges none.
async fn build(node: &TestNode) -> Result<(Sandbox, Vec<String>)> {
    let (sandbox, mut snapshots) = (node.api.create(BASE, HOUR).await?, Vec::new());
    let (guest, fio) = (node.api.envd(&sandbox), Command::new("sh").args(["-c", PACK_FIO]).output()?);
    ensure!(fio.status.success(), "cannot pack fio: {}", String::from_utf8_lossy(&fio.stderr));
    Files { envd: node.api.envd(&sandbox), user: None }.write("/var/tmp/fio.tar", fio.stdout.into()).await?;
    as_root(&guest, &format!("{SET_UP}; {FIO} --rw=write --bs=1m")).await?;
    for layer in 0..LAYERS {
        as_root(&guest, &format!("{FIO} --rw=randwrite --bs=64k --io_size=8m --randseed={}; sync", layer + 1)).await?;
        let on_disk = NewSnapshot { wait_for: Some(WaitFor::Disk), ..NewSnapshot::default() };
        snapshots.push(node.api.snapshot(&sandbox.id, &on_disk).await?.snapshot_id);
    }
    node.api.kill(&sandbox.id).await?;
    Ok((sandbox, snapshots))
}

async fn time_jobs(guest: &Envd) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for (_, job) in JOBS {
        as_root(guest, "sync; echo 3 >/proc/sys/vm/drop_caches").await?;
        let began = Instant::now();
        times.push(match job {
            Job::Script(script) => as_root(guest, script).await.map(|_| began.elapsed())?,
            Job::Fio(options) => {
                // These two fields are the run times of the reads and of the writes, in milliseconds.
                let report = as_root(guest, &format!("{FIO} {options}")).await?;
                let fields = Vec::from_iter(report.split(';'));
                ensure!(fields.len() > 49, "fio printed {report}");
                Duration::from_millis(fields[8].parse::<u64>()? + fields[49].parse::<u64>()?)
            }
        });
    }
    Ok(times)
}

async fn as_root(guest: &Envd, script: &str) -> Result<String> {
    let launch = Launch::script(&format!("set -e; cd /var/tmp; {script}"));
    Ok(guest.complete(Launch { user: Some("root".to_owned()), ..launch }).await?)
}
