//! What only root on a node's host can check or cause. These tests kill its processes and damage its files, so they
//! run one at a time, and only against the throwaway node of `machine.sh` or `lab.sh`.

mod captures;
mod confinement;
mod failures;
mod images;
mod restarts;
mod storage;
mod upkeep;

use std::path::Path;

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
        // One whose machine went with an earlier node may be ending by itself.
        let _ = node.api.kill(&sandbox.id).await;
    }
    for snapshot in node.api.snapshots(None).await? {
        node.api.delete_snapshot(&snapshot.id).await?;
    }
    let catalog = rusqlite::Connection::open(node.home.join("server/catalog.db"))?;
    let query =
        "SELECT group_concat(Manifests.record) FROM Builds JOIN Manifests ON Manifests.key = Builds.record ->> '$'";
    // The daemon lets go of a machine's last descriptors just after it has answered.
    eventually(async || {
        let held = node.footprint()?;
        ensure!(
            !held
                .iter()
                .any(|path| ["/machines/", "net:", "pidfd", "(deleted)"].iter().any(|part| path.contains(part))),
            "{held:?}"
        );
        let templates: String = catalog.query_row(query, [], |row| row.get(0))?;
        let blobs = held
            .iter()
            .filter(|path| path.contains("/store/"))
            .filter_map(|path| Path::new(path).file_stem()?.to_str());
        ensure!(blobs.clone().all(|blob| templates.contains(blob)), "{:?}", blobs.collect::<Vec<_>>());
        Ok(())
    })
    .await?;
    Ok(node)
}

async fn start(node: &TestNode) -> Result<(Sandbox, Envd)> {
    let sandbox = node.api.create("base", LIFE_SECONDS).await?;
    Ok((sandbox.clone(), node.api.envd(&sandbox)))
}

/// The status and message of a call that must fail.
fn refusal<T>(outcome: Result<T, Error>) -> Result<(u16, String)> {
    match outcome {
        Err(Error::Refused { status, message }) => Ok((status, message)),
        Err(other) => bail!("the call failed without an answer: {other}"),
        Ok(_) => bail!("the call succeeded"),
    }
}
