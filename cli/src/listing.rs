//! The tables of sandboxes, snapshots and templates.

use std::io;

use aenv_api_types::{FailedSandbox, ListedSandbox, SandboxState, Snapshot, Template};
use aenv_cli::api::template_name;
use aenv_cli::table;
use jiff::{SignedDuration, Timestamp};

fn span(from: Timestamp, to: Timestamp) -> String {
    format!("{:#}", SignedDuration::from_secs(from.duration_until(to).as_secs().max(0)))
}

pub fn sandboxes(all: Vec<ListedSandbox>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: ListedSandbox| {
        let metadata: Vec<String> = one.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let size = format!("{} CPU, {} MiB", one.identity.cpu_count, one.identity.memory_mb);
        // A paused sandbox has no timeout, only a retention.
        let end = if one.state == SandboxState::Paused { one.expires_at } else { Some(one.end_at) };
        let ends_in = end.map_or_else(|| "never".to_owned(), |end| span(now, end.0));
        let (state, age) = (one.state.to_string(), span(one.started_at.0, now));
        [one.identity.sandbox_id, one.identity.template_id, state, size, age, ends_in, metadata.join(" ")]
    };
    if all.iter().all(|one| one.node.is_none()) {
        return table::print(
            ["ID", "TEMPLATE", "STATE", "SIZE", "AGE", "ENDS IN", "METADATA"],
            all.into_iter().map(row),
        );
    }
    let with_node = |mut one: ListedSandbox| {
        let node = one.node.take().unwrap_or_default();
        let [id, template, state, size, age, ends_in, metadata] = row(one);
        [id, template, state, size, age, ends_in, node, metadata]
    };
    let header = ["ID", "TEMPLATE", "STATE", "SIZE", "AGE", "ENDS IN", "NODE", "METADATA"];
    table::print(header, all.into_iter().map(with_node))
}

pub fn failed(all: Vec<FailedSandbox>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: FailedSandbox| {
        // After a kernel panic, the console's last line gives the reason.
        let cause = match (one.cause.split_once("; its console"), one.cause.lines().last()) {
            (Some((cause, _)), Some(last)) => format!("{cause}: {last}"),
            _ => one.cause,
        };
        [one.sandbox_id, one.template_id, span(one.failed_at.0, now), cause]
    };
    table::print(["ID", "TEMPLATE", "AGO", "CAUSE"], all.into_iter().map(row))
}

pub fn snapshots(all: Vec<Snapshot>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: Snapshot| {
        let kind = if one.memory { "full" } else { "disk-only" }.to_owned();
        let (added, age) = (table::bytes(one.added_bytes), span(one.created_at.0, now));
        let durability = one.durability.map(|durability| durability.to_string()).unwrap_or_default();
        [one.snapshot_id, one.sandbox_id, kind, added, durability, age, one.names.join(" ")]
    };
    table::print(["ID", "SANDBOX", "KIND", "ADDED", "DURABILITY", "AGE", "NAME"], all.into_iter().map(row))
}

pub fn templates(all: Vec<Template>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: Template| {
        let size = format!("{} CPU, {} MiB", one.sizes.cpu_count, one.sizes.memory_mb);
        let (disk, age) = (table::bytes(u64::from(one.sizes.disk_size_mb) << 20), span(one.updated_at.0, now));
        let (name, status) = (template_name(&one).to_owned(), one.build_status.to_string());
        [name, one.template_id, status, size, disk, age, one.tags.join(" ")]
    };
    table::print(["NAME", "ID", "STATUS", "SIZE", "DISK", "AGE", "TAGS"], all.into_iter().map(row))
}
