//! Creates from full pools, from empty ones and many at once, each beside the floor.

use std::time::{Duration, Instant};

use aenv_cli::api::Sandbox;
use aenv_cli::bench::{self, SETTLE, Summary};
use aenv_integration_tests::{TestNode, eventually};
use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};

use crate::by_hand::ByHand;
use crate::figures::Target::{AtLeast, AtMost};
use crate::figures::{Figures, median};
use crate::{BASE, HOUR};

/// Longer than one wave of demand.
const GAP: Duration = Duration::from_secs(6);

pub async fn pools(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let by_hand = ByHand::copy(node, BASE).await?;
    by_hand.restore().await?;
    let mut report = |name: &str, [create, result, floor]: [f64; 3], targets: [Option<f64>; 2]| {
        figures.add(format!("{name}: the floor, ms"), floor, None);
        figures.add(format!("{name}: create / floor"), create / floor, targets[0].map(AtMost));
        figures.add(format!("{name}: first result / floor"), result / floor, targets[1].map(AtMost));
    };
    report("empty pools", in_turns(&by_hand, rounds, async || sample(node, false).await).await?, [None, Some(1.15)]);
    let warm = async {
        for _ in 0..2 {
            bench::sample(&node.api, BASE).await?;
            tokio::time::sleep(GAP).await;
        }
        in_turns(&by_hand, rounds, async || sample(node, true).await).await
    };
    report("a warm pool", node.with_setting("AENV_POOL_SIZE", "2", warm).await?, [Some(0.2), Some(1.0)]);
    report("a prepared VM", in_turns(&by_hand, rounds, async || in_prepared_vm(node).await).await?, [None, None]);
    Ok(())
}

/// The medians of the create, of its first result and of the floor.
async fn in_turns(
    by_hand: &ByHand,
    rounds: u32,
    sample: impl AsyncFn() -> Result<(Duration, Duration)>,
) -> Result<[f64; 3]> {
    let mut times: [Vec<Duration>; 3] = Default::default();
    for _ in 0..rounds {
        let (create, result) = sample().await?;
        times.iter_mut().zip([create, result, by_hand.restore().await?]).for_each(|(all, one)| all.push(one));
    }
    Ok(times.map(|times| Summary::of(times).p50_ms))
}

async fn timed(node: &TestNode) -> Result<(Duration, Duration)> {
    tokio::time::sleep(SETTLE).await;
    let sample = bench::sample(&node.api, BASE).await?;
    Ok((sample.create, sample.first_result))
}

/// With a pool, it returns when that is full again, so that filling it does not slow the floor.
async fn sample(node: &TestNode, is_pooled: bool) -> Result<(Duration, Duration)> {
    let is_full = async || {
        ensure!(!is_pooled || node.api.node().await?.pool.sandboxes > 0);
        Ok(())
    };
    eventually(is_full).await?;
    let times = timed(node).await?;
    eventually(is_full).await.map(|()| times)
}

/// A new server has seen one wave, so the template is not hot.
async fn in_prepared_vm(node: &TestNode) -> Result<(Duration, Duration)> {
    let steps = async {
        node.api.kill(&node.api.create(BASE, HOUR).await?.id).await?;
        eventually(async || {
            ensure!(node.api.node().await?.pool.prepared_vms > 0);
            Ok(())
        })
        .await?;
        timed(node).await
    };
    node.with_setting("AENV_POOL_SIZE", "1", steps).await
}

pub async fn at_once(node: &TestNode, count: usize, rounds: u32, figures: &mut Figures) -> Result<()> {
    let by_hand = ByHand::copy(node, BASE).await?;
    let bystander = node.api.create(BASE, HOUR).await?;
    let guest = node.api.envd(&bystander);
    bench::command(&guest).await?;
    let mut calm = Vec::new();
    for _ in 0..5 {
        calm.push(bench::command(&guest).await?);
    }
    let (mut ours, mut floor, mut beside) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        tokio::time::sleep(SETTLE).await;
        let began = Instant::now();
        let sandboxes = try_join_all((0..count).map(|_| first_result(node))).await?;
        ours.push(count as f64 / began.elapsed().as_secs_f64());
        kill_all(node, &sandboxes).await?;
        floor.push(count as f64 / by_hand.burst(count)?.as_secs_f64());
    }
    // Apart from the timed bursts, whose floor has no such load.
    let probing = async {
        loop {
            beside.push(bench::command(&guest).await?);
        }
    };
    let sandboxes = tokio::select! {
        sandboxes = try_join_all((0..count).map(|_| first_result(node))) => sandboxes?,
        failure = probing => return failure,
    };
    kill_all(node, &[sandboxes, vec![bystander]].concat()).await?;
    let (ours, floor, calm, beside) = (median(ours), median(floor), Summary::of(calm), Summary::of(beside));
    figures.add(format!("{count} at once, empty pools: first results a second"), ours, None);
    figures.add(format!("{count} at once: that / the floor's"), ours / floor, AtLeast(0.85));
    figures.add("a running sandbox's command in a burst / without one, median", beside.p50_ms / calm.p50_ms, None);
    figures.add("the same, slowest", beside.max_ms / calm.p50_ms, None);
    Ok(())
}

pub async fn first_result(node: &TestNode) -> Result<Sandbox> {
    let sandbox = node.api.create(BASE, HOUR).await?;
    bench::command(&node.api.envd(&sandbox)).await?;
    Ok(sandbox)
}

pub async fn kill_all(node: &TestNode, sandboxes: &[Sandbox]) -> Result<()> {
    Ok(join_all(sandboxes.iter().map(|sandbox| node.api.kill(&sandbox.id)))
        .await
        .into_iter()
        .collect::<Result<(), _>>()?)
}
