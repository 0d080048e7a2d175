//! Times a node beside its baselines, in one run, and the proxy beside a direct connection.
//!
//! Everything runs on one thread, which moves between network namespaces to reach the guests without the node.

mod bursts;
mod by_hand;
mod creates;
mod density;
mod disks;
mod fake_daemon;
mod figures;
mod guest_disks;
mod namespace;
mod paused;
mod proxy;
mod qmp;
mod simulated;
mod states;
mod transfers;

use std::path::Path;

use aenv_cli::bench::{Group, Plan, Sizes};
use aenv_integration_tests::TestNode;
use aenv_proto::guest::{ENVD_PORT, GUEST_ADDRESS};
use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum, value_parser};
use serde_json::json;

use crate::by_hand::ByHand;
use crate::figures::Figures;

const BASE: &str = "base";
const INTERPRETER: &str = "code-interpreter-v1";
const PROXY: &str = "proxy";
const FILES: &str = "files";
/// With what each measures.
const LOADS: [(&str, &str); 14] = [
    ("pools", "Creates from full pools and from empty ones"),
    ("forks", "Forks of `base` with full pools and with empty ones"),
    ("burst", "Many creates at once, with empty pools"),
    ("burst-again", "The same on a node that has had such a burst before"),
    ("simulated", "Creates with 5,000 sandboxes alive, over fake VMs"),
    ("idle", "Memory and CPU of 50 idle sandboxes"),
    ("freed", "Memory that a guest frees"),
    ("overcommit", "32 idle sandboxes that hold data"),
    ("sharing", "What 16 siblings read in common"),
    ("pressure", "Guests that want more than the host has; only in the lab"),
    ("disks", "fio on 16 layers, beside other servers"),
    ("guest-disks", "fio, git and tar in a guest with 16 layers, beside one with a raw file"),
    ("devices", "1,008 disks at once; only in the lab"),
    ("paused", "Calls with 10,000 paused sandboxes"),
];
const HOUR: u64 = 3600;

/// Time a node beside the same VMM, driven by hand.
#[derive(Parser)]
struct Arguments {
    /// Take only these groups of measures.
    #[arg(long, value_name = "GROUP,...", value_delimiter = ',', value_parser = group_names())]
    only: Vec<String>,
    /// Creates of each template, by the node and by hand in turn.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    restores: u32,
    /// The creates in a burst.
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    burst: u16,
    /// Cold boots of each template.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    boots: u32,
    /// Commands through the proxy and directly, in turn.
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    commands: u32,
    /// The file that is uploaded and downloaded. The server's memory is also read with 8 times less and more.
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(8..=1024))]
    file_mib: u16,
    #[command(flatten)]
    sizes: Sizes,
    #[arg(long)]
    json: bool,
}

fn group_names() -> PossibleValuesParser {
    let proxy = PossibleValue::new(PROXY).help("A command through the proxy");
    let files = PossibleValue::new(FILES).help("Upload and download");
    let loads = LOADS.map(|(name, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(
        Group::value_variants().iter().filter_map(Group::to_possible_value).chain([proxy, files]).chain(loads),
    )
}

fn is_lab() -> bool {
    Path::new("/lab-init").exists()
}

fn direct_url() -> String {
    format!("http://{GUEST_ADDRESS}:{ENVD_PORT}")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { only, restores, burst, boots, commands, file_mib, sizes, json } = Arguments::parse();
    let named: Vec<Group> = only.iter().filter_map(|name| Group::from_str(name, false).ok()).collect();
    let groups = if only.is_empty() { Group::value_variants() } else { &named };
    let plan = Plan { groups, template: BASE, fork_template: INTERPRETER, sizes };
    let node = TestNode::find()?;
    let info = node.api.node().await?;
    // In the lab the node sees KVM, but the machine under it is emulated.
    let emulated = info.emulated || is_lab();

    let mut templates = Vec::new();
    if plan.begin(Group::Create) {
        for template in [BASE, INTERPRETER] {
            templates.push(creates::run(&node, template, restores, boots).await?);
        }
    }
    let is_wanted = |group| only.is_empty() || only.iter().any(|name| name == group);
    let proxy = if is_wanted(PROXY) { Some(proxy::run(&node, commands).await?) } else { None };
    let files = if is_wanted(FILES) { Some(transfers::run(&node, file_mib.into()).await?) } else { None };
    let mut cold_boot = None;
    if groups.contains(&Group::Fork) {
        cold_boot = Some(match templates.iter().find(|creates| creates.template == INTERPRETER) {
            Some(creates) => creates.cold_boot,
            None => creates::cold_boots(ByHand::copy(&node, INTERPRETER).await?, INTERPRETER, boots).await?,
        });
    }
    let states = bursts::with_default_pool(&node, states::run(&node, &plan, cold_boot)).await?;
    if !json {
        let emulated = if emulated { ", UNDER EMULATION" } else { "" };
        println!("{} {}, {} disks{emulated}; times in milliseconds", info.vmm, info.vmm_version, info.disks);
        templates.iter().for_each(creates::Creates::print);
        proxy.iter().for_each(proxy::Proxy::print);
        files.iter().for_each(transfers::Transfers::print);
        states.print()?;
    }
    let (mut figures, rounds) = (Figures::default(), sizes.heavy_rounds);
    for (name, _) in LOADS.into_iter().filter(|(name, _)| is_wanted(name)) {
        eprintln!("Measuring: {name}");
        match name {
            "pools" => bursts::pools(&node, restores, &mut figures).await?,
            "forks" => bursts::forks(&node, sizes.children, rounds, &mut figures).await?,
            "burst" => bursts::at_once(&node, burst.into(), rounds, &mut figures).await?,
            "burst-again" => bursts::again(&node, burst.into(), rounds, &mut figures).await?,
            "simulated" => simulated::run(&node, rounds, &mut figures).await?,
            "guest-disks" => guest_disks::run(&node, rounds, &mut figures).await?,
            "idle" => density::idle(&node, 50, &mut figures).await?,
            "freed" => density::freed(&node, &mut figures).await?,
            "overcommit" => density::overcommit(&node, 32, &mut figures).await?,
            "sharing" => density::sharing(&node, 16, &mut figures).await?,
            "disks" => disks::fio(&node, rounds, &mut figures).await?,
            "paused" => paused::run(&node, rounds, &mut figures).await?,
            _ if !is_lab() => eprintln!("NOT MEASURED: this runs only in the lab"),
            "pressure" => density::pressure(&node, &mut figures).await?,
            _ => disks::many(&node, &mut figures).await?,
        }
    }

    if json {
        let all = json!({
            "node": info, "emulated": emulated, "templates": templates, "proxy": proxy, "files": files, "states": states,
            "figures": figures,
        });
        println!("{all:#}");
        return Ok(());
    }
    figures.print();
    Ok(())
}
