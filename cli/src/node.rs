//! `aenv node`, `aenv recover` and `aenv fsck`.

use std::io::{self, Write};

use aenv_api_types::{CheckReport, ClusterNode, DrainUntil};
use aenv_cli::api::Api;
use aenv_cli::error::Result;
use aenv_cli::table::{self, printable};
use clap::Subcommand;

use crate::arguments::Durability;
use crate::images::progress::spin;
use crate::print_json;

#[derive(Subcommand)]
pub enum NodeCommand {
    /// List the nodes behind a gateway.
    Ls {
        #[arg(long)]
        json: bool,
    },
    /// Pause every sandbox, print their ids, and refuse starts until `reopen` or a restart. In a cluster they move to
    /// other nodes, and it fails if one cannot.
    Drain {
        /// Return once all paused sandboxes are there. With `disk`, none moves.
        #[arg(long, value_name = "FOR", default_value = "store")]
        wait: Durability,
        /// Which one, behind a gateway.
        #[arg(long)]
        node: Option<String>,
    },
    /// Let sandboxes start again after a drain.
    Reopen {
        /// Which one, behind a gateway.
        #[arg(long)]
        node: Option<String>,
    },
}

pub async fn run(api: &Api, command: NodeCommand) -> Result<u8> {
    match command {
        NodeCommand::Ls { json: true } => print_json(&api.nodes().await?)?,
        NodeCommand::Ls { json: false } => {
            let row = |ClusterNode { name, state, running, paused, spare_mb, .. }| {
                [name, state.to_string(), running.to_string(), paused.to_string(), spare_mb.to_string()]
            };
            table::print(["NAME", "STATE", "RUNNING", "PAUSED", "SPARE MiB"], api.nodes().await?.into_iter().map(row))?
        }
        NodeCommand::Reopen { node } => api.at_node(node).reopen().await?,
        NodeCommand::Drain { wait, node } => {
            let until = match wait {
                Durability::Disk => DrainUntil::Disk,
                Durability::Store => DrainUntil::Store,
            };
            let drained = spin("Draining".to_owned(), api.at_node(node).drain(until)).await?;
            let mut done = drained.moved.iter().chain(&drained.paused).filter(|id| !drained.waiting.contains_key(*id));
            done.try_for_each(|id| writeln!(io::stdout(), "{id}"))?;
            for (id, cause) in &drained.waiting {
                eprintln!("aenv: sandbox {id} has not moved, and is paused until it can go on: {}", printable(cause));
            }
            drained.failed.iter().for_each(|(id, cause)| eprintln!("aenv: sandbox {id}: {}", printable(cause)));
            return Ok(u8::from(!drained.failed.is_empty() || !drained.waiting.is_empty()));
        }
    }
    Ok(0)
}

pub async fn recover(api: &Api, id: &str, timeout: u64) -> Result<u8> {
    let from = spin("Recovering".to_owned(), api.recover(id, timeout)).await?;
    let state = from.snapshot_id.map_or("its last pause".to_owned(), |id| format!("snapshot {}", printable(&id)));
    eprintln!("It runs again as it was at {:.0}, in {state}.", from.taken_at.0);
    Ok(0)
}

pub async fn fsck(api: &Api, read_store: bool, json: bool) -> Result<u8> {
    let checked = spin("Checking".to_owned(), api.fsck(read_store)).await?;
    if json {
        print_json(&checked)?
    } else {
        print(&checked)?
    }
    Ok(u8::from(!checked.problems.is_empty()))
}

fn print(CheckReport { local_blobs, store_records, store_blobs, problems }: &CheckReport) -> io::Result<()> {
    let mut out = io::stdout();
    for problem in problems {
        let node = problem.node.as_deref().map(|name| format!("{}: ", printable(name))).unwrap_or_default();
        writeln!(out, "{node}{}: {}", problem.area, printable(&problem.message))?;
        problem.affects.iter().try_for_each(|key| writeln!(out, "  affects {}", printable(key)))?;
    }
    writeln!(
        out,
        "Checked the catalog, {local_blobs} blobs on the node, and {store_records} records with {store_blobs} blobs in \
         the store. Problems: {}",
        problems.len()
    )
}
