//! The state measures of `aenv bench`, beside a full snapshot, the floor and a cold boot.

use std::io;

use aenv_cli::bench::{self, Group, Plan, Ratio, Sizes, States, Summary};
use aenv_integration_tests::TestNode;
use anyhow::Result;
use serde::Serialize;

use crate::bursts::pool_at_rest;
use crate::by_hand::ByHand;

#[derive(Serialize)]
pub struct Compared {
    sizes: Sizes,
    #[serde(flatten)]
    states: States,
    baselines: Baselines,
    ratios: Vec<Ratio>,
}

/// Each floor took turns with its own group, as the machine's speed drifts over a run.
#[derive(Serialize)]
struct Baselines {
    full_snapshot: Option<Summary>,
    floor: Option<Summary>,
    chain_floor: Option<Summary>,
    cold_boot: Option<Summary>,
}

/// `cold_boot` is of the template that is forked.
pub async fn run(node: &TestNode, plan: &Plan<'_>, cold_boot: Option<Summary>) -> Result<Compared> {
    let wanted = |group| plan.groups.contains(&group);
    let mut by_hand = None;
    if [Group::Capture, Group::Restore, Group::Chain].into_iter().any(wanted) {
        let by_hand = by_hand.insert(ByHand::copy(node, plan.template).await?);
        // To fill the caches. The node gets no such round, since each state that it restores is new.
        if wanted(Group::Capture) {
            by_hand.full_snapshot().await?
        } else {
            by_hand.restore().await?
        };
    }
    let (mut full, mut floor, mut chain_floor) = (Vec::new(), Vec::new(), Vec::new());
    let beside = async |group| {
        pool_at_rest(node).await?;
        match (group, &by_hand) {
            (Group::Capture, Some(by_hand)) => full.push(by_hand.full_snapshot().await?),
            (Group::Restore, Some(by_hand)) => floor.push(by_hand.restore().await?),
            (Group::Chain, Some(by_hand)) => chain_floor.push(by_hand.restore().await?),
            _ => {}
        }
        anyhow::Ok(())
    };
    let states = bench::states(&node.api, plan, beside).await?;
    let [full_snapshot, floor, chain_floor] =
        [full, floor, chain_floor].map(|times| (!times.is_empty()).then(|| Summary::of(times)));
    let baselines = Baselines { full_snapshot, floor, chain_floor, cold_boot };
    Ok(Compared { sizes: plan.sizes, ratios: ratios(&states, &baselines), states, baselines })
}

fn ratios(states: &States, baselines: &Baselines) -> Vec<Ratio> {
    let mut ratios = Vec::new();
    if let (Some(capture), Some(full)) = (&states.capture, baselines.full_snapshot) {
        for (name, times) in [("snapshot", capture.snapshot), ("pause", capture.pause)] {
            ratios.push(Ratio::of_medians(format!("full snapshot / {name}"), full, times).at_least(50.0));
        }
        // Firecracker's full snapshot waits for the disk, so there this is the like-for-like figure.
        ratios.push(Ratio::of_medians(
            "full snapshot / snapshot, waiting for the disk",
            full,
            capture.durable_snapshot,
        ));
    }
    let fresh = states.restore.as_ref().map(|at| ("", &at.resume, &at.rollback)).zip(baselines.floor);
    let end = states.chain.as_ref().map(|at| (", chain's end", &at.end.resume, &at.end.rollback));
    for ((place, resume, rollback), floor) in fresh.into_iter().chain(end.zip(baselines.chain_floor)) {
        for (name, times) in [("resume", resume), ("rollback", rollback)] {
            let name = format!("{name} to first result{place} / floor");
            ratios.push(Ratio::of_medians(name, times.first_result, floor).at_most(1.0));
        }
    }
    if let (Some(fork), Some(cold)) = (&states.fork, baselines.cold_boot) {
        ratios.push(Ratio::of_medians("cold boot / fork, per child", cold, fork.answer_per_child).at_least(100.0));
        let name = "cold boot / fork to all first results, per child";
        ratios.push(Ratio::of_medians(name, cold, fork.first_result_per_child));
    }
    ratios.extend(states.ratios());
    ratios
}

impl Compared {
    pub fn print(&self) -> io::Result<()> {
        let Baselines { full_snapshot, floor, chain_floor, cold_boot } = self.baselines;
        let forked = self.states.fork.as_ref().map_or("", |fork| &fork.template);
        let baselines = [
            ("full snapshot", full_snapshot),
            ("floor", floor),
            ("floor, beside the chain", chain_floor),
            (&format!("cold boot of {forked}, which was forked"), cold_boot),
        ];
        let mut rows = self.states.rows(self.sizes);
        rows.extend(baselines.into_iter().filter_map(|(name, times)| Some((format!("by hand: {name}"), times?, None))));
        bench::print_times(rows)?;
        self.states.stages.print()?;
        bench::print_ratios(&self.ratios)
    }
}
