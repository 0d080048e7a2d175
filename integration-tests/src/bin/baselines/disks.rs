//! fio on a disk of 16 layers, beside other servers of the same kind of front end.
//!
//! The bottom layer has all of the disk, and each of the others a random sixteenth of its 64 KiB clusters. Every server
//! reads and writes through the host's page cache, and fio bypasses the one above it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use aenv_integration_tests::{Bare, DAEMON, TestNode, eventually, run};
use anyhow::{Context, Result, ensure};
use rand::prelude::*;
use serde_json::Value;

use crate::figures::Target::AtLeast;
use crate::figures::{Figures, median};

const SIZE_MIB: u32 = 256;
const CLUSTER: usize = 64 << 10;
const LAYERS: usize = 16;
/// Reads come first, while the layers are not yet hidden.
const JOBS: [(&str, &str, &str); 4] = [
    ("4 KiB random reads", "randread", "4k"),
    ("1 MiB sequential reads", "read", "1m"),
    ("4 KiB random writes", "randwrite", "4k"),
    ("1 MiB sequential writes", "write", "1m"),
];

struct Peer {
    name: &'static str,
    path: PathBuf,
    least: f64,
    end: End,
}

enum End {
    Rublk(&'static str),
    Process(Child),
}

impl Drop for Peer {
    fn drop(&mut self) {
        match &mut self.end {
            End::Rublk(number) => drop(run(Command::new("rublk").args(["del", "-n", number]))),
            End::Process(child) => {
                let _ = aenv_integration_tests::Process(child.id() as i32).signal(rustix::process::Signal::TERM);
                let _ = child.wait();
            }
        }
    }
}

pub async fn fio(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let (dir, info) = (tempfile::tempdir_in(&node.home)?, node.api.node().await?);
    let vm = Bare::start(node, SIZE_MIB, 0).await?;
    // A stopped server merges no layers.
    let server = node.pid(aenv_integration_tests::SERVER)?;
    server.signal(rustix::process::Signal::STOP)?;
    let measures = async {
        let (raw, chain) = build(&vm, dir.path()).await?;
        let peers = match info.disks.as_str() {
            "ublk" => {
                vec![rublk("rublk qcow2", "qcow2", &chain, "900", 1.0)?, rublk("rublk loop", "loop", &raw, "901", 0.8)?]
            }
            _ => vec![storage_daemon(&chain).await?],
        };
        let paths = Vec::from_iter([vm.disk(0)].into_iter().chain(peers.iter().map(|peer| peer.path.clone())));
        for (name, pattern, block) in JOBS {
            let mut rates = vec![Vec::new(); paths.len()];
            // The first round fills the caches, and gives the writes their space.
            for _ in 0..=rounds {
                for (path, rates) in paths.iter().zip(&mut rates) {
                    rates.push(mib_per_second(path, pattern, block)?);
                }
            }
            let rates = Vec::from_iter(rates.into_iter().map(|rates| median(rates[1..].to_vec())));
            figures.add(format!("{name} through {}, MiB/s", info.disks), rates[0], None);
            for (peer, rate) in peers.iter().zip(&rates[1..]) {
                figures.add(format!("  that / {}", peer.name), rates[0] / rate, AtLeast(peer.least));
            }
        }
        Ok(())
    };
    let outcome: Result<()> = measures.await;
    server.signal(rustix::process::Signal::CONT)?;
    vm.destroy().await.and(outcome)
}

/// Gives the VM its layers, and returns a raw file and a chain of qcow2 files of the same build.
async fn build(vm: &Bare<'_>, dir: &Path) -> Result<(PathBuf, PathBuf)> {
    let (raw, file) = (dir.join("raw"), |layer: usize| dir.join(format!("{layer}.qcow2")));
    let (mut rng, clusters) = (SmallRng::seed_from_u64(0), ((SIZE_MIB as usize) << 20) / CLUSTER);
    let (plain, disk, mut layers) = (File::create(&raw)?, File::options().write(true).open(vm.disk(0))?, Vec::new());
    for layer in 0..LAYERS {
        let picked = (0..clusters).filter(|_| layer == 0 || rng.random_ratio(1, LAYERS as u32));
        let (offsets, data) =
            (Vec::from_iter(picked.map(|cluster| (cluster * CLUSTER) as u64)), vec![layer as u8 + 1; CLUSTER]);
        for offset in &offsets {
            disk.write_all_at(&data, *offset).and_then(|()| plain.write_all_at(&data, *offset))?;
        }
        disk.sync_all()?;
        layers = vm.seal().await?;
        if layer == 0 {
            run(Command::new("qemu-img").args(["convert", "-f", "raw", "-O", "qcow2"]).args([&raw, &file(0)]))?;
            continue;
        }
        overlay(&file(layer - 1), &file(layer))?;
        let writes =
            offsets.iter().flat_map(|offset| ["-c".to_owned(), format!("write -q -P {} {offset} 64k", layer + 1)]);
        run(Command::new("qemu-io").args(["-t", "unsafe"]).args(writes).arg(file(layer)))?;
    }
    ensure!(layers.len() == LAYERS, "the disk has {} layers", layers.len());
    vm.cache(layers).await?;
    overlay(&file(LAYERS - 1), &file(LAYERS))?;
    rustix::fs::syncfs(&plain)?;
    Ok((raw, file(LAYERS)))
}

fn overlay(below: &Path, file: &Path) -> Result<()> {
    run(Command::new("qemu-img").args(["create", "-f", "qcow2", "-F", "qcow2", "-b"]).args([below, file])).map(drop)
}

fn rublk(name: &'static str, target: &str, file: &Path, number: &'static str, least: f64) -> Result<Peer> {
    let zero_copy = (target == "loop" && aenv_host::kernel()? >= aenv_host::Version(6, 16, 0)).then_some("-z");
    let mut command = Command::new("rublk");
    command.args(["add", target, "-n", number, "--quiet", "--buffered-io"]).args(zero_copy).arg("-f").arg(file);
    // It leaves a daemon behind, which would keep pipes open.
    ensure!(command.stdout(std::process::Stdio::null()).status()?.success(), "{command:?} failed");
    Ok(Peer { name, path: format!("/dev/ublkb{number}").into(), least, end: End::Rublk(number) })
}

async fn storage_daemon(chain: &Path) -> Result<Peer> {
    let path = chain.with_file_name("export");
    File::create(&path)?;
    let disk = format!("driver=qcow2,node-name=disk,file.driver=file,file.filename={}", chain.display());
    let export = format!("type=fuse,id=export,node-name=disk,writable=on,mountpoint={}", path.display());
    let child = Command::new("qemu-storage-daemon").args(["--blockdev", &disk, "--export", &export]).spawn()?;
    let peer = Peer { name: "qemu-storage-daemon", path, least: 1.0, end: End::Process(child) };
    eventually(async || {
        ensure!(fs::metadata(&peer.path)?.len() > 0, "nothing is exported");
        Ok(())
    })
    .await
    .map(|()| peer)
}

fn mib_per_second(path: &Path, pattern: &str, block: &str) -> Result<f64> {
    let job = format!(
        "--name=job --ioengine=libaio --direct=1 --iodepth=16 --time_based --runtime=4 --fallocate=none --output-format=json \
         --size={SIZE_MIB}m --rw={pattern} --bs={block}"
    );
    let report: Value =
        serde_json::from_str(&run(Command::new("fio").args(job.split(' ')).arg("--filename").arg(path))?)?;
    let side = if pattern.ends_with("read") { "read" } else { "write" };
    Ok(report["jobs"][0][side]["bw_bytes"].as_f64().context("fio gave no rate")? / f64::from(1 << 20))
}

/// More than a thousand disks, each written to and read from.
pub async fn many(node: &TestNode, figures: &mut Figures) -> Result<()> {
    const VMS: usize = 112;
    const DISKS: usize = 9;
    let (daemon, mut vms) = (node.pid(DAEMON)?, Vec::new());
    let before = daemon.mib("status", "VmRSS")?;
    for _ in 0..VMS {
        vms.push(Bare::start(node, 16, DISKS - 1).await?);
    }
    for path in vms.iter().flat_map(|vm| (0..DISKS).map(|number| vm.disk(number))) {
        let (mark, mut found) = (rand::random::<[u8; 32]>().repeat(128), vec![0; 4096]);
        // The last close of a device writes its cache out, and drops it.
        File::options().write(true).open(&path)?.write_all_at(&mark, 0)?;
        File::open(&path)?.read_exact_at(&mut found, 0)?;
        ensure!(found == mark, "{} has other data", path.display());
    }
    let each = (daemon.mib("status", "VmRSS")? - before) * 1024.0 / (VMS * DISKS) as f64;
    figures.add("disks in use at once", (VMS * DISKS) as f64, AtLeast(1000.0));
    figures.add("  the daemon's memory for each, KiB", each, None);
    for vm in vms {
        vm.destroy().await?;
    }
    Ok(())
}
