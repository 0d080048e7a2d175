//! `aenv node` and `aenv fsck`.

use std::io::{self, Write};

use aenv_cli::api::{Api, Checked, Durability};
use aenv_cli::error::Result;
use aenv_cli::table::printable;
use clap::Subcommand;

use crate::images::progress::spin;
use crate::print_json;

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Pause every sandbox, print their ids, and refuse starts until `reopen` or a restart.
    Drain {
        /// Return once all paused sandboxes are there.
        #[arg(long, value_name = "FOR", default_value = "store")]
        wait: Durability,
    },
    /// Let sandboxes start again after a drain.
    Reopen,
}

pub async fn run(api: &Api, command: NodeCommand) -> Result<u8> {
    let NodeCommand::Drain { wait } = command else { return api.reopen().await.map(|()| 0) };
    let drained = spin("Draining".to_owned(), api.drain(wait)).await?;
    drained.paused.iter().try_for_each(|id| writeln!(io::stdout(), "{id}"))?;
    drained.failed.iter().for_each(|(id, cause)| eprintln!("aenv: sandbox {id}: {}", printable(cause)));
    Ok(u8::from(!drained.failed.is_empty()))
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

fn print(Checked { local_blobs, store_records, store_blobs, problems }: &Checked) -> io::Result<()> {
    let mut out = io::stdout();
    for problem in problems {
        writeln!(out, "{}: {}", problem.area, printable(&problem.message))?;
        problem.affects.iter().try_for_each(|key| writeln!(out, "  affects {}", printable(key)))?;
    }
    writeln!(
        out,
        "Checked the catalog, {local_blobs} blobs on the node, and {store_records} records with {store_blobs} blobs in \
         the store. Problems: {}",
        problems.len()
    )
}
