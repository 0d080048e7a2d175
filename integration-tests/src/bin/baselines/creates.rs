//! A create until its first command's result, beside the floor and a cold boot.

use aenv_cli::bench::{self, SETTLE, Summary};
use aenv_integration_tests::TestNode;
use anyhow::Result;
use serde::Serialize;

use crate::INTERPRETER;
use crate::by_hand::ByHand;

#[derive(Serialize)]
pub struct Creates {
    pub template: &'static str,
    aenv: Summary,
    create: Summary,
    floor: Summary,
    pub cold_boot: Summary,
    over_floor: f64,
    faster_than_cold_boot: f64,
}

impl Creates {
    pub fn print(&self) {
        let Self { template, aenv, create, floor, cold_boot, over_floor, faster_than_cold_boot: faster } = self;
        println!("\n{:48}{:>10}{:>10}", format!("{template}, until the first result"), "p50", "p99");
        for (name, times) in
            [("aenv", aenv), ("  of which the create", create), ("floor", floor), ("cold boot", cold_boot)]
        {
            println!("  {name:46}{:>10.1}{:>10.1}", times.p50_ms, times.p99_ms);
        }
        println!("  aenv takes {over_floor:.2}x the floor, and is {faster:.1}x faster than a cold boot");
    }
}

pub async fn run(node: &TestNode, template: &'static str, restores: u32, boots: u32) -> Result<Creates> {
    let by_hand = ByHand::copy(node, template).await?;
    let (mut ours, mut creates, mut floor) = (Vec::new(), Vec::new(), Vec::new());
    // Each side's first round fills the caches, and is dropped below.
    for _ in 0..=restores {
        tokio::time::sleep(SETTLE).await;
        let sample = bench::sample(&node.api, template).await?;
        ours.push(sample.first_result);
        creates.push(sample.create);
        floor.push(by_hand.restore().await?);
    }
    let [aenv, create, floor] = [ours, creates, floor].map(|times| Summary::of(times.into_iter().skip(1)));
    let cold_boot = cold_boots(by_hand, template, boots).await?;
    let (over_floor, faster_than_cold_boot) = (aenv.p50_ms / floor.p50_ms, cold_boot.p50_ms / aenv.p50_ms);
    Ok(Creates { template, aenv, create, floor, cold_boot, over_floor, faster_than_cold_boot })
}

pub async fn cold_boots(by_hand: ByHand, template: &str, count: u32) -> Result<Summary> {
    let mut times = Vec::new();
    for _ in 0..count {
        times.push(by_hand.boot(template == INTERPRETER).await?);
    }
    Ok(Summary::of(times))
}
