//! `aenv store`.

use std::io::{self, Write};

use aenv_api_types::{CollectOptions, Collected, Node};
use aenv_cli::api::{Api, seconds};
use aenv_cli::error::Result;
use aenv_cli::table::bytes;

use super::arguments::StoreCommand;
use super::progress::spin;
use crate::print_json;

pub async fn run(api: &Api, command: StoreCommand) -> Result<()> {
    match command {
        StoreCommand::Status { json } => {
            let Node { store, cache, .. } = api.node().await?;
            if json {
                return print_json(&serde_json::json!({"store": store, "cache": cache}));
            }
            print([
                ("Store", store.location),
                ("Waiting to be stored", store.pending_records.to_string()),
                ("Requests", store.requests.to_string()),
                ("Fetched", bytes(store.fetched_bytes)),
                ("Uploaded", bytes(store.uploaded_bytes)),
                ("Cache", format!("{} of {}", bytes(cache.used_bytes), bytes(cache.limit_bytes))),
                ("A read waits up to", format!("{} s", cache.wait_seconds)),
            ])
        }
        StoreCommand::Gc { dry_run, min_age, keep_cache, json } => {
            let options = CollectOptions {
                dry_run: Some(dry_run),
                min_age_seconds: Some(seconds(min_age)?),
                keep_cache_seconds: Some(seconds(keep_cache)?),
            };
            let collected = spin("Collecting".to_owned(), api.collect_garbage(options)).await?;
            if json {
                return print_json(&collected);
            }
            let Collected { dry_run, cache_entries, blobs, pieces, bytes: freed, kept_bytes } = collected;
            print([
                (if dry_run { "Would free" } else { "Freed" }, bytes(freed)),
                ("Blobs", blobs.to_string()),
                ("Pieces", pieces.to_string()),
                ("Cache entries", cache_entries.to_string()),
                (if dry_run { "Would keep" } else { "Kept" }, bytes(kept_bytes)),
            ])
        }
    }
}

fn print<const N: usize>(rows: [(&str, String); N]) -> Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    Ok(rows.iter().try_for_each(|(name, value)| writeln!(io::stdout(), "{name:width$}  {value}"))?)
}
