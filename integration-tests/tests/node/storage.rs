//! Shared data stays as it was made, and damage never reaches a guest.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use aenv_api_types::{NewSnapshot, WaitFor};
use aenv_integration_tests::entries;
use aenv_proto::daemon::{StartVmRequest, VmId};
use anyhow::{Context, Result, ensure};
use rustix::fs::FallocateFlags;

use crate::{LIFE_SECONDS, NoUploads, idle_node, refusal, start};

/// Flips a bit, and flips it back when dropped.
struct Damage(File, u64);

impl Damage {
    fn at(path: &Path, offset: u64) -> Result<Self> {
        let damage = Self(File::options().read(true).write(true).open(path)?, offset);
        damage.flip()?;
        Ok(damage)
    }

    fn flip(&self) -> Result<()> {
        let mut byte = [0];
        self.0.read_exact_at(&mut byte, self.1)?;
        Ok(self.0.write_all_at(&[byte[0] ^ 1], self.1)?)
    }
}

impl Drop for Damage {
    fn drop(&mut self) {
        self.flip().unwrap();
    }
}

/// Of the first block that starts with `content`, as a file's content does in a layer.
fn find_block(path: &Path, content: &[u8]) -> Result<u64> {
    let (file, mut block) = (File::open(path)?, vec![0; content.len()]);
    let mut blocks = (0..file.metadata()?.len()).step_by(4096);
    blocks.find(|at| file.read_exact_at(&mut block, *at).is_ok() && block == content).context("not found")
}

fn on_disk() -> NewSnapshot {
    NewSnapshot { wait_for: Some(WaitFor::Disk), ..NewSnapshot::default() }
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_damaged_disk_layer_ends_the_sandbox_and_is_named() -> Result<()> {
    let node = idle_node().await?;
    let _local = NoUploads::begin(&node)?;
    let (sandbox, guest) = start(&node).await?;
    guest.run("echo precious >note; sync; sudo sysctl -q vm.drop_caches=1").await?;
    let snapshot = node.api.snapshot(&sandbox.id, &on_disk()).await?.snapshot_id;
    let layer = node.record(&sandbox.id)?.disk_layers().pop().context("no layers")?;
    let second = node.api.create(&snapshot, LIFE_SECONDS).await?;

    let damage = Damage::at(&node.stored(&layer), find_block(&node.stored(&layer), b"precious\n")?)?;
    // The guest gets neither wrong bytes nor an I/O error that it could report as its own failure.
    let outcome = node.api.envd(&second).run("cat note; echo survived").await;
    assert!(outcome.is_err(), "{outcome:?}");
    let (status, message) = refusal(node.api.get(&second.id).await)?;
    assert!(status == 404 && message.contains(&layer), "{message}");

    let problems = node.api.fsck(false).await?.problems;
    assert!(problems.len() == 1 && problems[0].message.contains(&layer), "{}", serde_json::json!(problems));
    assert_eq!(problems[0].affects, [format!("snapshots/{}", snapshot.trim_end_matches(":default"))]);

    drop(damage);
    assert_eq!(node.api.envd(&node.api.create(&snapshot, LIFE_SECONDS).await?).run("cat note").await?, "precious\n");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn fsck_finds_damage_in_the_store() -> Result<()> {
    let node = idle_node().await?;
    let pieces =
        || BTreeSet::from_iter(entries(&node.home.join("server/store/v1/pieces")).iter().flat_map(|it| entries(it)));
    let (earlier, (sandbox, _)) = (pieces(), start(&node).await?);
    let stored = NewSnapshot { wait_for: Some(WaitFor::Store), ..NewSnapshot::default() };
    let key = format!(
        "snapshots/{}",
        node.api.snapshot(&sandbox.id, &stored).await?.snapshot_id.trim_end_matches(":default")
    );
    let piece = pieces().difference(&earlier).next().context("nothing was uploaded")?.clone();
    let expect = async |read_store, defect: &str| {
        let problems = node.api.fsck(read_store).await?.problems;
        let found = problems.len() == 1 && problems[0].message.contains(defect) && problems[0].affects == [key.clone()];
        ensure!(found, "{}", serde_json::json!(problems));
        Ok(())
    };
    let damage = Damage::at(&piece, 10)?;
    assert!(node.api.fsck(false).await?.problems.is_empty());
    expect(true, "is corrupt").await?;
    drop(damage);
    fs::remove_file(piece)?;
    expect(false, "is missing").await
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_damaged_chunk_in_the_cache_is_fetched_again() -> Result<()> {
    let node = idle_node().await?;
    let (read, content) = ("sudo cat /etc/sudoers.d/user", "user ALL=(ALL:ALL) NOPASSWD: ALL\n");
    assert_eq!(start(&node).await?.1.run(read).await?, content);
    let chunks = node.home.join("daemon/cache/v2/chunks");
    let layer = node.record(&start(&node).await?.0.id)?.disk_layers().remove(1);
    let sound = node.read_blob(&layer).await?;

    // Every chunk, of whichever blob.
    let file = File::options().write(true).open(&chunks)?;
    (0..file.metadata()?.len()).step_by(64 << 10).try_for_each(|at| file.write_all_at(b"damage", at))?;
    let fetched = node.api.node().await?.store.fetched_bytes;
    assert_eq!(start(&node).await?.1.run(read).await?, content);
    assert!(node.read_blob(&layer).await? == sound && node.api.node().await?.store.fetched_bytes > fetched);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_damaged_snapshot_fails_the_create_and_is_named() -> Result<()> {
    let node = idle_node().await?;
    let _local = NoUploads::begin(&node)?;
    let (sandbox, _) = start(&node).await?;
    let snapshot = node.api.snapshot(&sandbox.id, &on_disk()).await?.snapshot_id;
    let mut record = node.record(&node.api.create(&snapshot, LIFE_SECONDS).await?.id)?;
    // So that nothing of the snapshot is cached.
    node.script("kill").await?;
    node.script("start").await?;

    for blob in [record.memory_layers.pop().context("no layers")?, record.device_state] {
        let _damage = Damage::at(&node.stored(&blob), 0)?;
        let (status, message) = refusal(node.api.create(&snapshot, LIFE_SECONDS).await)?;
        assert!(status == 500 && message.contains(&blob), "{message}");
    }
    assert_eq!(node.api.envd(&node.api.create(&snapshot, LIFE_SECONDS).await?).run("echo sound").await?, "sound\n");
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn siblings_map_one_memory_file_that_nobody_can_change() -> Result<()> {
    let node = idle_node().await?;
    let ((first, guest), (second, sibling)) = (start(&node).await?, start(&node).await?);
    let (path, other) = (node.vmm(&first.id)?.file("root/memory"), node.vmm(&second.id)?.file("root/memory"));
    let (metadata, other) = (fs::metadata(&path)?, fs::metadata(other)?);
    assert_eq!((metadata.dev(), metadata.ino()), (other.dev(), other.ino()));

    // Through the mount itself, which is writable even where a jail's view of it is not.
    let view =
        File::options().read(true).write(true).open(node.run_dir.join(format!("private/views/{}", metadata.ino())))?;
    let kernel_text = || -> Result<Vec<u8>> {
        let mut bytes = vec![0; 1 << 20];
        view.read_exact_at(&mut bytes, 16 << 20)?;
        Ok(bytes)
    };
    let original = kernel_text()?;
    assert!(original.iter().any(|byte| *byte != 0));
    let punch =
        |length| rustix::fs::fallocate(&view, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, length);
    assert!(punch(4096).is_err() && punch(64 << 20).is_ok());
    assert!(view.set_len(0).is_err());
    assert!(kernel_text()? == original);

    guest.run("echo mine | tee /dev/shm/in-memory >on-disk; sync").await?;
    assert_eq!(
        sibling.run("sudo sysctl -q vm.drop_caches=3; cat /dev/shm/in-memory on-disk 2>/dev/null; true").await?,
        ""
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn the_host_reads_nothing_from_a_new_block_device() -> Result<()> {
    let node = idle_node().await?;
    if node.api.node().await?.disks != "ublk" {
        eprintln!("NOT TESTED here: partition scans and udev concern ublk, which the lab has");
        return Ok(());
    }
    // Nobody starts this VM's guest, so any read would be the kernel's or udev's.
    let request =
        StartVmRequest { id: "unread".to_owned(), cpu_count: 1, memory_mib: 128, disk_mib: 64, ..Default::default() };
    node.daemon()?.start_vm(request).await?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let name = node.ublk_devices()[0].file_name().unwrap().to_string_lossy().replace("ublkc", "ublkb");
    let counters = fs::read_to_string(format!("/sys/block/{name}/stat"));
    node.daemon()?.destroy_vm(VmId { id: "unread".to_owned() }).await?;
    let reads: u32 = counters?.split_whitespace().next().context("no counters")?.parse()?;
    // QEMU itself reads twice, to find the alignment of direct I/O.
    assert!(reads <= if node.api.node().await?.vmm == "qemu" { 2 } else { 0 }, "{reads} reads");
    Ok(())
}
