//! Times a node beside its two baselines, in one run, and the proxy beside a direct connection.
//!
//! Everything runs on one thread, which moves between network namespaces to reach the guests without the node.

mod by_hand;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use aenv_cli::api::http_client;
use aenv_cli::bench::{self, Summary};
use aenv_cli::process::{Envd, Launch};
use aenv_integration_tests::TestNode;
use aenv_proto::guest::{ENVD_PORT, GUEST_ADDRESS};
use anyhow::Result;
use clap::{Parser, value_parser};
use serde_json::json;

use crate::by_hand::ByHand;

const INTERPRETER: &str = "code-interpreter-v1";
/// Before each start, so that the kernel has finished cleaning up after the one before.
const SETTLE: Duration = Duration::from_secs(1);
const HOUR: u64 = 3600;

#[derive(Parser)]
struct Arguments {
    /// Restores of each template, by the node and by hand in turn.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    restores: u32,
    /// Cold boots of each template.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    boots: u32,
    /// Commands through the proxy and directly, in turn.
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    commands: u32,
    #[arg(long)]
    json: bool,
}

fn enter(namespace: &File) -> Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?)
}

fn direct_url() -> String {
    format!("http://{GUEST_ADDRESS}:{ENVD_PORT}")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let node = TestNode::find()?;
    let home = File::open("/proc/self/ns/net")?;
    let info = node.api.node().await?;
    // In the lab the node sees KVM, but the machine under it is emulated.
    let emulated = info.emulated || Path::new("/lab-init").exists();
    let mut lines = vec![format!(
        "{} {}, {} disks{}; milliseconds until the first command's result",
        info.vmm,
        info.vmm_version,
        info.disks,
        if emulated { ", UNDER EMULATION" } else { "" }
    )];

    let mut templates = Vec::new();
    for template in ["base", INTERPRETER] {
        let by_hand = ByHand::copy(&node, template).await?;
        let (mut ours, mut creates, mut floor, mut cold) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // Each side's first round fills the caches, and is dropped below.
        for _ in 0..=arguments.restores {
            tokio::time::sleep(SETTLE).await;
            let sample = bench::sample(&node.api, template).await?;
            ours.push(sample.first_result);
            creates.push(sample.create);
            floor.push(by_hand.restore().await?);
            enter(&home)?;
        }
        for _ in 0..arguments.boots {
            cold.push(by_hand.boot(template == INTERPRETER).await?);
            enter(&home)?;
        }
        let [ours, creates, floor] = [ours, creates, floor].map(|times| Summary::of(times.into_iter().skip(1)));
        let cold = Summary::of(cold);
        let (over_floor, under_cold) = (ours.p50_ms / floor.p50_ms, cold.p50_ms / ours.p50_ms);
        lines.push(format!("{template:28}{:>10}{:>10}", "p50", "p99"));
        for (name, times) in [("aenv", ours), ("  of which the create", creates), ("floor", floor), ("cold boot", cold)]
        {
            lines.push(format!("  {name:26}{:>10.1}{:>10.1}", times.p50_ms, times.p99_ms));
        }
        lines.push(format!("  aenv takes {over_floor:.2}x the floor, and is {under_cold:.1}x faster than a cold boot"));
        templates.push(json!({
            "template": template, "aenv": ours, "create": creates, "floor": floor, "cold_boot": cold,
            "over_floor": over_floor, "faster_than_cold_boot": under_cold,
        }));
    }

    let (proxied, direct, added_ms) = round_trips(&node, &home, arguments.commands).await?;
    lines.push(format!(
        "a command takes {:.2} through the proxy and {:.2} directly; the median of the differences is {added_ms:.2}",
        proxied.p50_ms, direct.p50_ms
    ));
    if arguments.json {
        let proxy = json!({"proxied": proxied, "direct": direct, "added_ms": added_ms});
        println!("{:#}", json!({"node": info, "emulated": emulated, "templates": templates, "proxy": proxy}));
    } else {
        println!("{}", lines.join("\n"));
    }
    Ok(())
}

/// The cheapest command, since the guest's own jitter would otherwise drown the difference.
async fn round_trips(node: &TestNode, home: &File, count: u32) -> Result<(Summary, Summary, f64)> {
    let sandbox = node.api.create("base", HOUR).await?;
    let slot = File::open(node.vmm(&sandbox.id)?.file("ns/net"))?;
    let routes = [(node.api.envd(&sandbox), home), (Envd::new(http_client(), direct_url(), sandbox.clone()), &slot)];
    let mut pairs = Vec::new();
    for round in 0..=count as usize {
        let mut pair = [Duration::ZERO; 2];
        // Each route goes first in half of the rounds.
        for side in [round % 2, 1 - round % 2] {
            let (envd, namespace) = &routes[side];
            enter(namespace)?;
            let started = Instant::now();
            envd.complete(Launch { arguments: vec!["-c".to_owned(), ":".to_owned()], ..Launch::default() }).await?;
            pair[side] = started.elapsed();
        }
        pairs.push(pair);
    }
    enter(home)?;
    node.api.kill(&sandbox.id).await?;

    // The first round opened the connections.
    let pairs = &pairs[1..];
    let mut added: Vec<f64> =
        pairs.iter().map(|[proxied, direct]| (proxied.as_secs_f64() - direct.as_secs_f64()) * 1e3).collect();
    added.sort_by(f64::total_cmp);
    let side = |side: usize| Summary::of(pairs.iter().map(|pair| pair[side]));
    Ok((side(0), side(1), added[added.len() / 2]))
}
