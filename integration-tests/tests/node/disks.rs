//! A disk through its front end, with no guest in between.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use aenv_integration_tests::{Bare, DAEMON};
use anyhow::{Result, ensure};
use rand::prelude::*;
use rustix::fs::OFlags;
use rustix::process::Signal;

use crate::idle_node;

const SIZE: usize = 16 << 20;
const MAX_LENGTH: usize = 600 << 10;

/// Small requests and large ones, which zero copy takes another way.
fn churn(disk: &File, model: &mut [u8], rng: &mut SmallRng) -> Result<()> {
    let mut space = vec![0; MAX_LENGTH + 4096];
    let aligned = space.as_ptr().align_offset(4096);
    for _ in 0..60 {
        let most = if rng.random() { 8192 } else { MAX_LENGTH };
        let length = 512 * rng.random_range(1..=most / 512);
        let offset = 512 * rng.random_range(0..=(SIZE - length) / 512);
        let (buffer, expected) = (&mut space[aligned..][..length], &mut model[offset..][..length]);
        if rng.random_bool(0.3) {
            rng.fill_bytes(buffer);
            disk.write_all_at(buffer, offset as u64)?;
            expected.copy_from_slice(buffer);
        }
        buffer.fill(0xEE);
        disk.read_exact_at(buffer, offset as u64)?;
        ensure!(buffer == expected, "{length} bytes at {offset} differ");
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs a node: run integration-tests/run.sh"]
async fn direct_io_gives_what_was_written_through_seals_and_kills_of_the_daemon() -> Result<()> {
    let node = idle_node().await?;
    let before = node.footprint()?;
    let vm = Bare::start(&node, (SIZE >> 20) as u32, 0).await?;
    // The first close on a FUSE mount asks the daemon. It must not be that of the child that is to start the daemon.
    drop(File::open(vm.disk(0))?);
    let disk = File::options().read(true).write(true).custom_flags(OFlags::DIRECT.bits() as i32).open(vm.disk(0))?;
    let mut state = (disk, vec![0; SIZE], SmallRng::seed_from_u64(7));
    for round in 0..6 {
        let churning = tokio::task::spawn_blocking(move || churn(&state.0, &mut state.1, &mut state.2).map(|()| state));
        match round % 3 {
            0 => drop(vm.seal().await?),
            1 => node.restart(DAEMON, Signal::KILL).await?,
            _ => vm.cache(vm.seal().await?).await?,
        }
        state = churning.await??;
    }
    drop(state);
    vm.destroy().await?;
    // Which has the server look for garbage.
    node.api.kill(&crate::start(&node).await?.0.id).await?;
    node.back_to(&before).await
}
