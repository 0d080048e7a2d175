//! How many creates a second the real server, with its API, orchestrator and catalog, makes over fake VMs.
//!
//! The client and the fakes run on the same host, and take their share of its CPUs.

use std::time::Instant;

use aenv_cli::api::Sandbox;
use aenv_integration_tests::{SERVER, TestNode};
use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::process::Signal;

use crate::fake_daemon::FakeDaemon;
use crate::figures::Target::AtLeast;
use crate::figures::{Figures, median};
use crate::{BASE, HOUR};

const ALIVE: usize = 5000;
const TIMED: usize = 1000;
const AT_ONCE: usize = 64;

pub async fn run(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let (mut rates, mut costs) = (Vec::new(), Vec::new());
    let daemon = FakeDaemon::start(node)?;
    let measures = async {
        let (alive, server) = (create(node, ALIVE).await?, node.pid(SERVER)?);
        for _ in 0..rounds {
            let (began, cpu) = (Instant::now(), server.cpu_micros()?);
            let more = create(node, TIMED).await?;
            rates.push(TIMED as f64 / began.elapsed().as_secs_f64());
            costs.push((server.cpu_micros()? - cpu) / TIMED as f64);
            kill(node, more).await?;
        }
        kill(node, alive).await
    };
    let outcome = node.with_setting("AENV_MAX_SANDBOXES", "8192", measures).await;
    daemon.stop()?;
    node.restart(SERVER, Signal::TERM).await.and(outcome)?;
    figures.add("SIMULATED: creates a second with 5,000 sandboxes alive", median(rates), AtLeast(1000.0));
    figures.add("  the server's CPU time for each, µs", median(costs), None);
    Ok(())
}

async fn create(node: &TestNode, count: usize) -> Result<Vec<Sandbox>> {
    Ok(stream::iter(0..count).map(|_| node.api.create(BASE, HOUR)).buffer_unordered(AT_ONCE).try_collect().await?)
}

async fn kill(node: &TestNode, sandboxes: Vec<Sandbox>) -> Result<()> {
    let kills = stream::iter(&sandboxes).map(|sandbox| node.api.kill(&sandbox.id));
    Ok(kills.buffer_unordered(AT_ONCE).try_collect().await?)
}
