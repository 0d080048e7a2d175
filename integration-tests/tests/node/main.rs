//! What only root on a node's host can check or cause. These tests kill its processes and damage its files, so they
//! run one at a time, and only against the throwaway node of `machine.sh` or `lab.sh`.

mod captures;
mod clocks;
mod confinement;
mod disks;
mod failures;
mod faults;
mod idle;
mod images;
mod large_guests;
mod limits;
mod pools;
mod restarts;
mod shutdown;
mod stalls;
mod steps;
mod storage;
mod upkeep;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aenv_cli::api::Sandbox;
use aenv_cli::error::Error;
use aenv_cli::process::Envd;
use aenv_integration_tests::{TestNode, eventually};
use anyhow::{Result, bail, ensure};

const LIFE_SECONDS: u64 = 1800;

/// The node, with both processes up and no sandbox or snapshot, whatever an earlier test left.
async fn idle_node() -> Result<TestNode> {
    let node = TestNode::find()?;
    node.script("start").await?;
    for sandbox in node.api.list().await? {
        // One whose VM went with an earlier node may be ending by itself.
        let _ = node.api.kill(&sandbox.identity.sandbox_id).await;
    }
    for snapshot in node.api.snapshots(None).await? {
        node.api.delete_snapshot(&snapshot.snapshot_id).await?;
    }
    let catalog = rusqlite::Connection::open(node.home.join("server/catalog.db"))?;
    let query = "SELECT group_concat(Manifests.record) FROM Shelf JOIN Manifests ON Manifests.key = Shelf.record ->> 'manifest'";
    // The daemon lets go of a VM's last descriptors just after it has answered.
    eventually(async || {
        let held = node.footprint()?;
        ensure!(
            !held
                .iter()
                .any(|path| ["/machines/", "net:", "pidfd", "(deleted)"].iter().any(|part| path.contains(part))),
            "{held:?}"
        );
        let templates: String = catalog.query_row(query, [], |row| row.get(0))?;
        let is_a_templates = |path: &&String| {
            let marker = Path::new(path).file_name().and_then(|name| name.to_str()?.strip_suffix(".remote"));
            marker.is_some_and(|blob| templates.contains(blob))
        };
        let others: Vec<_> = held.iter().filter(|path| path.contains("/store/") && !is_a_templates(path)).collect();
        ensure!(others.is_empty() && node.api.node().await?.store.pending_records == 0, "{others:?}");
        Ok(())
    })
    .await?;
    Ok(node)
}

/// While this lives the server can add no blob to its store, so new blobs stay on the daemon's disk.
struct NoUploads(PathBuf, Permissions);

impl NoUploads {
    fn begin(node: &TestNode) -> Result<Self> {
        let folder = node.home.join("server/store/v1/blobs");
        let this = Self(folder.clone(), fs::metadata(&folder)?.permissions());
        fs::set_permissions(folder, Permissions::from_mode(0o500))?;
        Ok(this)
    }
}

impl Drop for NoUploads {
    fn drop(&mut self) {
        fs::set_permissions(&self.0, self.1.clone()).unwrap();
    }
}

async fn start(node: &TestNode) -> Result<(Sandbox, Envd)> {
    let sandbox = node.api.create("base", LIFE_SECONDS).await?;
    Ok((sandbox.clone(), node.api.envd(&sandbox)))
}

/// Says so if a test cannot run here, because it needs Firecracker or changes the host's kernel.
async fn is_firecracker_lab(node: &TestNode) -> Result<bool> {
    let is_so = Path::new("/lab-init").exists() && node.api.node().await?.vmm == "firecracker";
    if !is_so {
        eprintln!("NOT TESTED: this needs Firecracker in the lab");
    }
    Ok(is_so)
}

/// The status and message of a call that must fail.
fn refusal<T>(outcome: Result<T, Error>) -> Result<(u16, String)> {
    match outcome {
        Err(Error::Refused { status, message }) => Ok((status, message)),
        Err(other) => bail!("the call failed without an answer: {other}"),
        Ok(_) => bail!("the call succeeded"),
    }
}
