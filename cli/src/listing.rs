//! The tables of sandboxes and of snapshots.

use std::io;

use aenv_cli::api::{Listed, PAUSED, Snapshot};
use aenv_cli::table;
use jiff::{SignedDuration, Timestamp};

fn span(from: Timestamp, to: Timestamp) -> String {
    format!("{:#}", SignedDuration::from_secs(from.duration_until(to).as_secs().max(0)))
}

pub fn sandboxes(all: Vec<Listed>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: Listed| {
        let metadata: Vec<String> = one.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let size = format!("{} CPU, {} MiB", one.cpu_count, one.memory_mb);
        // A paused sandbox has no timeout, only a retention.
        let end = if one.state == PAUSED { one.expires_at } else { Some(one.end_at) };
        let ends_in = end.map_or_else(|| "never".to_owned(), |end| span(now, end));
        [one.id, one.template, one.state, size, span(one.started_at, now), ends_in, metadata.join(" ")]
    };
    table::print(["ID", "TEMPLATE", "STATE", "SIZE", "AGE", "ENDS IN", "METADATA"], all.into_iter().map(row))
}

pub fn snapshots(all: Vec<Snapshot>) -> io::Result<()> {
    let now = Timestamp::now();
    let row = |one: Snapshot| {
        let kind = if one.memory { "full" } else { "disk-only" }.to_owned();
        let (added, age) = (table::bytes(one.added_bytes), span(one.created_at, now));
        [one.id, one.sandbox_id, kind, added, one.durability, age, one.names.join(" ")]
    };
    table::print(["ID", "SANDBOX", "KIND", "ADDED", "DURABILITY", "AGE", "NAME"], all.into_iter().map(row))
}
