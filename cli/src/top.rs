//! `aenv top` shows the node's load and its busiest sandboxes.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use aenv_api_types::{GetNode, GetNodeLoad, Node, NodeChoice, NodeLoad, SandboxLoad};
use aenv_cli::api::Api;
use aenv_cli::error::{Error, Result};
use aenv_cli::process::TerminalSize;
use aenv_cli::table::{self, bytes, printable};
use clap::{Args, ValueEnum, value_parser};

use crate::terminal;

const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Options {
    /// Seconds between two views.
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u64).range(1..=3600))]
    interval: u64,
    #[arg(long, value_enum, default_value_t = Order::Cpu)]
    sort: Order,
    /// Print one view, with all running sandboxes. That is the default if the output is no terminal.
    #[arg(long)]
    once: bool,
}

#[derive(ValueEnum, Clone, Copy)]
enum Order {
    Cpu,
    Memory,
}

struct Sample {
    at: Instant,
    node: Node,
    load: NodeLoad,
}

async fn sample(api: &Api) -> Result<Sample> {
    let node = api.call_within(ANSWER_LIMIT, GetNode { query: NodeChoice::default() }).await?;
    let load = api.call_within(ANSWER_LIMIT, GetNodeLoad { query: NodeChoice::default() }).await?;
    Ok(Sample { at: Instant::now(), node, load })
}

fn view(before: &Sample, Sample { at, node, load }: &Sample, order: Order) -> Vec<String> {
    let seconds = (*at - before.at).as_secs_f64();
    let earlier: HashMap<_, _> = before.load.running.iter().map(|one| (&one.sandbox_id, one.cpu_seconds)).collect();
    // A sandbox that is new, or that has a new VMM, has used all of its CPU time since the previous sample.
    let busy = |one: &SandboxLoad| {
        100.0
            * (one.cpu_seconds
                - earlier.get(&one.sandbox_id).filter(|spent| **spent <= one.cpu_seconds).unwrap_or(&0.0))
            / seconds
    };
    let mut rows = Vec::from_iter(load.running.iter().map(|one| (busy(one), one)));
    rows.sort_by(|(a_cpu, a), (b_cpu, b)| match order {
        Order::Cpu => b_cpu.round().total_cmp(&a_cpu.round()).then(b.private_bytes.cmp(&a.private_bytes)),
        Order::Memory => b.private_bytes.cmp(&a.private_bytes),
    });
    let rate = |count: fn(&Node) -> u64| (count(node).saturating_sub(count(&before.node)) as f64 / seconds) as u64;
    let Node { version, vmm, disks, pool, memory, store, cache, .. } = node;
    let notes =
        [(node.emulated, ", EMULATING"), (node.draining, ", DRAINING")].map(|(is, note)| if is { note } else { "" });
    let summary = [
        format!("aenv {version} on {vmm} and {disks}{}", notes.concat()),
        format!(
            "Sandboxes  {} running, {} of them held; {} paused. Pools: {} sandboxes, {} prepared VMs",
            rows.len(),
            memory.held_sandboxes,
            load.paused,
            pool.sandboxes,
            pool.prepared_vms
        ),
        format!("CPU        {:.0}% of {}00%", rows.iter().fold(0.0, |sum, (cpu, _)| sum + cpu), load.cpu_count),
        format!(
            "Memory     {} used of {} promised; {} available (room: {})",
            bytes(load.running.iter().map(|one| one.private_bytes).sum()),
            bytes(memory.promised_mb << 20),
            bytes(memory.available_mb << 20),
            memory.room
        ),
        format!(
            "Cache      {} of {}; {} hits and {} misses a second",
            bytes(cache.used_bytes),
            bytes(cache.limit_bytes),
            rate(|node| node.cache.hits),
            rate(|node| node.cache.misses)
        ),
        format!(
            "Store      {}/s fetched, {}/s uploaded; {} waiting",
            bytes(rate(|node| node.store.fetched_bytes)),
            bytes(rate(|node| node.store.uploaded_bytes)),
            store.pending_records
        ),
        String::new(),
    ];
    let row = |(cpu, one): (f64, &SandboxLoad)| {
        let state = if one.held { "held" } else { "running" }.to_owned();
        [
            one.sandbox_id.clone(),
            state,
            format!("{cpu:.0}%"),
            bytes(one.private_bytes),
            bytes(u64::from(one.memory_mb) << 20),
            one.alias.clone(),
        ]
    };
    let table = table::lines(["ID", "STATE", "CPU", "USED", "PROMISED", "TEMPLATE"], rows.into_iter().map(row));
    summary.iter().map(|line| printable(line)).chain(table).collect()
}

/// Switches to the terminal's alternate screen until this is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        write!(io::stdout(), "\x1b[?1049h\x1b[?25l").map(|()| Self)
    }

    fn show(&self, lines: &[String]) -> io::Result<()> {
        let TerminalSize { columns, rows } = terminal::size();
        let fitted =
            Vec::from_iter(lines.iter().take(rows.into()).map(|line| format!("\x1b[K{line:.*}", columns.into())));
        write!(io::stdout(), "\x1b[H{}\x1b[J", fitted.join("\r\n")).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write!(io::stdout(), "\x1b[?25h\x1b[?1049l").and_then(|()| io::stdout().flush());
    }
}

pub async fn run(api: &Api, Options { interval, sort, once }: Options) -> Result<()> {
    let mut before = sample(api).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    if once || !io::stdout().is_terminal() {
        return Ok(writeln!(io::stdout(), "{}", view(&before, &sample(api).await?, sort).join("\n"))?);
    }
    let watch = async {
        let screen = Screen::enter()?;
        loop {
            // The loop shows an error and continues, because the node may be restarting.
            match sample(api).await {
                Ok(now) => screen.show(&view(&before, &now, sort)).map(|()| before = now)?,
                Err(error) => screen.show(&[printable(&error.to_string())])?,
            }
            tokio::time::sleep(Duration::from_secs(interval)).await;
        }
    };
    match terminal::interruptible(watch).await {
        Err(Error::Interrupted) => Ok(()),
        outcome => outcome,
    }
}
