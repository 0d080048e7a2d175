//! What only root on a node's host can check or cause. These tests kill its processes and damage its files, so they
//! run one at a time, and only against the throwaway node of `machine.sh` or `lab.sh`.

mod confinement;
mod failures;
mod images;
mod restarts;
mod storage;

use aenv_cli::api::Sandbox;
use aenv_cli::error::Error;
use aenv_cli::process::Envd;
use aenv_integration_tests::{TestNode, eventually};
use anyhow::{Result, bail, ensure};

const LIFE_SECONDS: u64 = 1800;

/// The node, with both processes up and no sandbox, whatever an earlier test left.
async fn idle_node() -> Result<TestNode> {
    let node = TestNode::find()?;
    node.script("start").await?;
    for sandbox in node.api.list().await? {
        node.api.kill(&sandbox.id).await?;
    }
    // The daemon lets go of a machine's last descriptors just after it has answered.
    eventually(async || {
        let held = node.footprint()?;
        ensure!(
            !held.iter().any(|path| ["/machines/", "net:", "pidfd"].iter().any(|part| path.contains(part))),
            "{held:?}"
        );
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
