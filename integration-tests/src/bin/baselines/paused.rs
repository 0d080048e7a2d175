//! The server's cost for each call, with few paused sandboxes and with many.
//!
//! Pausing so many would take hours under emulation. So one is paused and reaches the store, and its rows in the catalog
//! are copied under new ids, as sandboxes whose records have been sent.

use std::fs;
use std::time::{Duration, Instant};

use aenv_api_types::{
    CommaSeparated, CreateSandbox, IDEMPOTENCY_HEADER, ListSandboxes, MetadataFilter, NewSandbox, NewSnapshot,
    SandboxQuery, SandboxState, WaitFor,
};
use aenv_cli::api::{response, send};
use aenv_integration_tests::{SERVER, TestNode, entries};
use anyhow::{Context, Result};
use rusqlite::Connection;
use rustix::process::Signal;

use crate::figures::Target::AtMost;
use crate::figures::{Figures, median};
use crate::{BASE, HOUR};

const COUNTS: [u32; 2] = [100, 10_000];
/// In seconds. Calls that leave garbage run until the server has looked for it.
const BRIEF: u64 = 2;
const UNTIL_TIDIED: u64 = 32;
const CALLS: [(&str, u64); 7] = [
    ("get", BRIEF),
    ("set a timeout", BRIEF),
    ("list a page", BRIEF),
    ("list the running", BRIEF),
    ("list by metadata", BRIEF),
    ("create with a key, and kill", UNTIL_TIDIED),
    ("snapshot, and delete", UNTIL_TIDIED),
];
const COPY: &str = "copy";

pub async fn run(node: &TestNode, rounds: u32, figures: &mut Figures) -> Result<()> {
    let (model, running) = (node.api.create(BASE, HOUR).await?.id, node.api.create(BASE, 3 * HOUR).await?.id);
    node.api.pause_until(&model, true, WaitFor::Store).await?;
    let mut costs = [const { [const { Vec::new() }; CALLS.len()] }; 2];
    let mut resident = [0.0; 2];
    for _ in 0..rounds {
        for (side, count) in COUNTS.into_iter().enumerate() {
            fill(node, &model, count - 1).await?;
            resident[side] = node.pid(SERVER)?.mib("status", "RssAnon")?;
            for (call, costs) in CALLS.into_iter().zip(&mut costs[side]) {
                costs.push(cost(node, call, &running).await?);
            }
        }
    }
    fill(node, &model, 0).await?;
    let [few, many] = costs.map(|costs| costs.map(median));
    for (((call, _), few), many) in CALLS.iter().zip(few).zip(many) {
        figures.add(format!("{call}: server CPU with 10,000 paused / with 100 ({few:.0} µs)"), many / few, AtMost(1.2));
    }
    figures.add(
        "the server's memory for each paused sandbox, KiB",
        (resident[1] - resident[0]) * 1024.0 / 9900.0,
        None,
    );
    node.api.kill(&model).await?;
    Ok(node.api.kill(&running).await?)
}

async fn fill(node: &TestNode, model: &str, copies: u32) -> Result<()> {
    node.pid(SERVER)?.end(Signal::TERM).await?;
    let catalog = Connection::open(node.home.join("server/catalog.db"))?;
    let (of_model, id) = (format!("key LIKE '%{model}%'"), format!("printf('{COPY}%016d', n)"));
    let manifest = format!("(SELECT record ->> '$.state.Paused.manifest' FROM Sandboxes WHERE {of_model})");
    let numbers = format!(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 WHERE {copies} UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies})"
    );
    catalog.execute_batch("BEGIN")?;
    for table in ["Sandboxes", "Shelf", "Manifests"] {
        catalog.execute_batch(&format!("DELETE FROM {table} WHERE key LIKE '%{COPY}%'"))?;
        let copied = |column| format!("replace(replace({column}, {manifest}, {id}), '{model}', {id})");
        let (key, record) = (copied("key"), copied("record"));
        let rows = format!("SELECT {key}, {record} FROM {table}, numbers WHERE {of_model} OR key = {manifest}");
        catalog.execute_batch(&format!("{numbers} INSERT INTO {table} {rows}"))?;
    }
    catalog.execute_batch("COMMIT")?;
    // Or the node would take them for sandboxes that another has killed.
    let records = node.home.join("server/store/v1/records/sandboxes");
    for folder in entries(&records).iter().filter(|folder| folder.to_string_lossy().contains(&format!("/{COPY}0"))) {
        fs::remove_dir_all(folder)?;
    }
    let record = entries(&records.join(model)).pop().context("the pause is not in the store")?;
    for folder in (1..=copies).map(|number| records.join(format!("{COPY}{number:016}"))) {
        fs::create_dir(&folder)?;
        fs::hard_link(&record, folder.join(record.file_name().unwrap_or_default()))?;
    }
    node.script("start").await?;
    // Until its first look at all manifests is over.
    let mut spent = None;
    while spent.replace(node.pid(SERVER)?.cpu_micros()?).zip(spent).is_none_or(|(before, now)| now - before > 50_000.0)
    {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    anyhow::ensure!(node.api.list().await?.len() == copies as usize + 2, "the copies are not all there");
    Ok(())
}

async fn cost(node: &TestNode, (call, seconds): (&str, u64), running: &str) -> Result<f64> {
    let (api, before, began, mut count) = (&node.api, node.pid(SERVER)?.cpu_micros()?, Instant::now(), 0);
    let list = |query: SandboxQuery| async move {
        Ok::<_, anyhow::Error>(send(api.request(&ListSandboxes { query })?).await?.bytes().await.map(drop)?)
    };
    // The clock has ticks of 10 ms.
    while began.elapsed() < Duration::from_secs(seconds) || node.pid(SERVER)?.cpu_micros()? - before < 300_000.0 {
        match call {
            "get" => drop(api.get(running).await?),
            "set a timeout" => api.set_timeout(running, 3 * HOUR).await?,
            "list a page" => list(SandboxQuery::default()).await?,
            "list the running" => {
                let state = Some(CommaSeparated(vec![SandboxState::Running]));
                list(SandboxQuery { state, ..SandboxQuery::default() }).await?
            }
            "list by metadata" => {
                let metadata = Some(MetadataFilter(vec![("step".to_owned(), "7".to_owned())]));
                list(SandboxQuery { metadata, ..SandboxQuery::default() }).await?
            }
            "snapshot, and delete" => {
                api.delete_snapshot(&api.snapshot(running, &NewSnapshot::default()).await?.snapshot_id).await?
            }
            _ => {
                let body = NewSandbox { template_id: Some(BASE.to_owned()), ..NewSandbox::default() };
                let request = api.request(&CreateSandbox { body })?.header(IDEMPOTENCY_HEADER, count);
                api.kill(&response::<CreateSandbox>(request).await?.identity.sandbox_id).await?;
            }
        }
        count += 1;
    }
    Ok((node.pid(SERVER)?.cpu_micros()? - before) / f64::from(count))
}
