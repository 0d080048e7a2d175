//! Shared data stays as it was made, and damage never reaches a guest.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use aenv_integration_tests::{Start, eventually};
use aenv_proto::daemon::{StartVmRequest, VmId};
use anyhow::{Context, Result, ensure};
use rustix::fs::FallocateFlags;

use crate::{LIFE_SECONDS, idle_node, refusal, start};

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

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_damaged_disk_layer_ends_the_sandbox_and_is_named() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, guest) = start(&node).await?;
    // The image's own layer lies on the empty file system. A file's content starts a block in it.
    let layer = node.spec(&sandbox.id)?.disk_layers.remove(1);
    let content = b"user ALL=(ALL:ALL) NOPASSWD: ALL\n";
    let file = File::open(node.stored(&layer))?;
    let mut block = [0; 33];
    let mut blocks = (0..file.metadata()?.len()).step_by(4096);
    let offset =
        blocks.find(|at| file.read_exact_at(&mut block, *at).is_ok() && block == *content).context("not found")?;

    let damage = Damage::at(&node.stored(&layer), offset)?;
    // The guest gets neither wrong bytes nor an I/O error that it could report as its own failure.
    let outcome = guest.run("cat /etc/sudoers.d/user; sudo true; echo survived").await;
    assert!(outcome.is_err(), "{outcome:?}");
    let (status, message) = refusal(node.api.get(&sandbox.id).await)?;
    assert!(status == 404 && message.contains(&layer), "{message}");

    drop(damage);
    assert_eq!(start(&node).await?.1.run("sudo cat /etc/sudoers.d/user").await?.as_bytes(), content);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn a_damaged_snapshot_fails_the_create_is_named_and_can_be_rebuilt() -> Result<()> {
    let node = idle_node().await?;
    let (sandbox, _) = start(&node).await?;
    let Start::Restore { memory_layers, device_state } = node.spec(&sandbox.id)?.start;
    // So that nothing of the snapshot is cached.
    node.script("stop").await?;
    node.script("start").await?;
    let before = node.footprint()?;

    for blob in [&memory_layers[0], &device_state] {
        let path = node.stored(blob);
        let _damage = Damage::at(&path, fs::metadata(&path)?.len() / 2)?;
        let (status, message) = refusal(node.api.create("base", LIFE_SECONDS).await)?;
        assert!(status == 500 && message.contains(blob), "{message}");
        node.back_to(&before).await?;
    }

    fs::remove_file(node.stored(&memory_layers[0]))?;
    node.script("stop").await?;
    node.script("start").await?;
    assert_eq!(start(&node).await?.1.run("echo rebuilt").await?, "rebuilt\n");
    eventually(async || {
        ensure!(!node.stored(&device_state).exists(), "the old snapshot's data is still stored");
        Ok(())
    })
    .await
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
    assert!(rustix::fs::fallocate(&view, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 64 << 20).is_err());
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
    // Nobody starts this machine's guest, so any read would be the kernel's or udev's.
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
