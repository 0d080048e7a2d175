//! Creates and forks with full pools and with empty ones, and many creates at once, each beside the floor.

use std::time::{Duration, Instant};

use aenv_cli::api::Sandbox;
use aenv_cli::bench::{self, SETTLE, Summary};
use aenv_integration_tests::TestNode;
use aenv_proto::daemon::Empty;
use anyhow::{Result, ensure};
use futures_util::future::{join_all, try_join_all};

use crate::by_hand::{ByHand, Floor};
use crate::figures::Target::{AtLeast, AtMost};
use crate::figures::{Figures, median};
use crate::{BASE, HOUR};

/// Longer than one wave of demand.
const GAP: Duration = Duration::from_secs(6);
/// Longer than a small node waits after a start before it refills its pool.
const REFILL_DELAY: Duration = Duration::from_secs(3);

/// The times of one kind of start, and of the bare floor in turns with it.
#[derive(Default)]
struct Samples {
    answer: Vec<Duration>,
    first_result: Vec<Duration>,
    floor: Vec<Duration>,
}

impl Samples {
    /// Lets the node finish refilling its pool first, so that this does not slow the floor.
    async fn add(&mut self, node: &TestNode, by_hand: &ByHand, [answer, first_result]: [Duration; 2]) -> Result<()> {
        pool_at_rest(node).await?;
        self.answer.push(answer);
        self.first_result.push(first_result);
        self.floor.push(by_hand.restore().await?);
        Ok(())
    }

    fn report(&self, name: &str, [answer, first_result]: [Option<f64>; 2], figures: &mut Figures) {
        figures.add(format!("{name}: the floor, ms"), Summary::of(self.floor.clone()).p50_ms, None);
        figures.add_ratio(format!("{name}: answer / floor"), &self.answer, &self.floor, answer.map(AtMost));
        let target = first_result.map(AtMost);
        figures.add_ratio(format!("{name}: first result / floor"), &self.first_result, &self.floor, target);
    }
}

/// Waits until the pool has stopped changing, and returns its restored sandboxes and prepared VMs.
pub async fn pool_at_rest(node: &TestNode) -> Result<(usize, usize)> {
    let mut last = None;
    loop {
        let pool = node.api.node().await?.pool;
        let now = (pool.sandboxes, pool.prepared_vms);
        let is_making_one = node.daemon()?.list_vms(Empty {}).await?.into_inner().ids.len()
            > now.0 + now.1 + node.api.list().await?.len();
        if pool.size == 0 || last.replace(now) == Some(now) && !is_making_one {
            return Ok(now);
        }
        tokio::time::sleep(REFILL_DELAY).await;
    }
}

async fn create(node: &TestNode) -> Result<[Duration; 2]> {
    tokio::time::sleep(SETTLE).await;
    let sample = bench::sample(&node.api, BASE).await?;
    Ok([sample.create, sample.first_result])
}

pub async fn pools(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let by_hand = ByHand::copy(node, BASE).await?;
    by_hand.restore().await?;
    empty_pools(node, &by_hand, rounds, figures).await?;

    let (mut restored, mut prepared) = (Samples::default(), Samples::default());
    let from_pool = async {
        // A template is restored ahead from its second wave of demand on.
        for _ in 0..2 {
            create(node).await?;
            tokio::time::sleep(GAP).await;
        }
        for _ in 0..rounds {
            ensure!(pool_at_rest(node).await?.0 > 0, "the pool has no restored sandbox");
            restored.add(node, &by_hand, create(node).await?).await?;
        }
        Ok(())
    };
    with_default_pool(node, from_pool).await?;
    restored.report("create from the pool", [Some(0.2), Some(0.5)], figures);
    for _ in 0..rounds {
        let in_prepared_vm = async {
            node.api.kill(&node.api.create(BASE, HOUR).await?.id).await?;
            ensure!(pool_at_rest(node).await? == (0, 1), "the pool has more or less than a prepared VM");
            create(node).await
        };
        prepared.add(node, &by_hand, with_default_pool(node, in_prepared_vm).await?).await?;
    }
    prepared.report("create in a prepared VM", [None, Some(1.0)], figures);
    Ok(())
}

/// A test node has no pool otherwise.
pub async fn with_default_pool<T>(node: &TestNode, steps: impl Future<Output = Result<T>>) -> Result<T> {
    node.with_setting("AENV_POOL_SIZE", "64", steps).await
}

async fn empty_pools(node: &TestNode, by_hand: &ByHand, rounds: u32, figures: &mut Figures) -> Result<()> {
    ensure!(node.api.node().await?.pool.size == 0, "this needs AENV_POOL_SIZE=0");
    let (mut samples, mut jailed, mut untracked) = (Samples::default(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        samples.add(node, by_hand, create(node).await?).await?;
        if by_hand.is_firecracker() {
            jailed.push(by_hand.restore_as(Floor::Jailed).await?);
            untracked.push(by_hand.restore_as(Floor::Untracked).await?);
        }
    }
    samples.report("create with empty pools", [None, None], figures);
    if by_hand.is_firecracker() {
        let name = "create with empty pools: first result / jailed floor";
        figures.add_ratio(name, &samples.first_result, &jailed, Some(AtMost(1.1)));
        figures.add_ratio("jailed floor / floor", &jailed, &samples.floor, None);
        figures.add_ratio("floor / floor that tracks no dirty pages", &samples.floor, &untracked, None);
    }
    Ok(())
}

/// Gives each child's share of the times.
pub async fn forks(node: &TestNode, count: u32, rounds: u32, figures: &mut Figures) -> Result<()> {
    let by_hand = ByHand::copy(node, BASE).await?;
    by_hand.restore().await?;
    let fork = async |least_prepared: usize| {
        let parent = first_result(node).await?;
        ensure!(pool_at_rest(node).await?.1 >= least_prepared, "the pool has too few prepared VMs");
        let began = Instant::now();
        let children = node.api.fork(&parent.id, count, HOUR).await?.into_iter().collect::<Result<Vec<_>, _>>()?;
        let answer = began.elapsed();
        try_join_all(children.iter().map(async |child| bench::command(&node.api.envd(child)).await)).await?;
        let first_results = began.elapsed();
        kill_all(node, &[children, vec![parent]].concat()).await?;
        Ok::<_, anyhow::Error>([answer / count, first_results / count])
    };
    let (mut empty, mut again) = (Samples::default(), Samples::default());
    for _ in 0..rounds {
        empty.add(node, &by_hand, fork(0).await?).await?;
    }
    empty.report(&format!("each of {count} children, empty pools"), [None, None], figures);
    let after_a_fork = async {
        fork(0).await?;
        for _ in 0..rounds {
            again.add(node, &by_hand, fork(count as usize).await?).await?;
        }
        Ok(())
    };
    with_default_pool(node, after_a_fork).await?;
    again.report(&format!("each of {count} children, after an earlier fork"), [Some(0.5), None], figures);
    Ok(())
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
        ours.push(count as f64 / timed_burst(node, count).await?.as_secs_f64());
        floor.push(count as f64 / by_hand.burst(count, Floor::Jailed)?.as_secs_f64());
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
    figures.add(format!("{count} at once: that / the jailed floor's"), ours / floor, AtLeast(0.9));
    figures.add("a running sandbox's command in a burst / without one, median", beside.p50_ms / calm.p50_ms, None);
    figures.add("the same, slowest", beside.max_ms / calm.p50_ms, None);
    Ok(())
}

/// A burst on a node that has had such a burst before, beside the bare floor's.
pub async fn again(node: &TestNode, count: usize, rounds: u32, figures: &mut Figures) -> Result<()> {
    let (by_hand, mut ours, mut floor) = (ByHand::copy(node, BASE).await?, Vec::new(), Vec::new());
    let bursts = async {
        timed_burst(node, count).await?;
        for _ in 0..rounds {
            let (restored, _) = pool_at_rest(node).await?;
            ensure!(restored >= count.min(64), "the pool has only {restored} restored sandboxes");
            floor.push(by_hand.burst(count, Floor::Bare)?);
            ours.push(timed_burst(node, count).await?);
        }
        Ok(())
    };
    with_default_pool(node, bursts).await?;
    let rate = median(ours.iter().map(|time| count as f64 / time.as_secs_f64()).collect());
    figures.add(format!("{count} at once, after an earlier burst: first results a second"), rate, None);
    figures.add_ratio(format!("{count} at once: that / the bare floor's"), &floor, &ours, Some(AtLeast(2.0)));
    Ok(())
}

/// Returns the time until all have their first result.
async fn timed_burst(node: &TestNode, count: usize) -> Result<Duration> {
    tokio::time::sleep(SETTLE).await;
    let began = Instant::now();
    let sandboxes = try_join_all((0..count).map(|_| first_result(node))).await?;
    let took = began.elapsed();
    kill_all(node, &sandboxes).await.map(|()| took)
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
