//! The entry point of a helper process, with the list of all jobs.

use std::collections::HashMap;

use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::frontend::fuse::{FirstStatx, HoldConnection};
use crate::frontend::page_cache::{DropPages, WriteOut};
use crate::helper::Job;
use crate::isolation::jail::{BindMemory, Launch};
use crate::storage::memory::{ApplyPatch, Preload};

pub fn run(job: &[u8]) -> Result<()> {
    let named: HashMap<String, Value> = serde_json::from_slice(job).context(|| "read the helper's job")?;
    named.into_iter().try_for_each(|(name, job)| match name.as_str() {
        Launch::NAME => work::<Launch>(job),
        BindMemory::NAME => work::<BindMemory>(job),
        HoldConnection::NAME => work::<HoldConnection>(job),
        FirstStatx::NAME => work::<FirstStatx>(job),
        Preload::NAME => work::<Preload>(job),
        ApplyPatch::NAME => work::<ApplyPatch>(job),
        DropPages::NAME => work::<DropPages>(job),
        WriteOut::NAME => work::<WriteOut>(job),
        _ => Err(Error::Helper(format!("there is no job named {name}"))),
    })
}

fn work<J: Job>(job: Value) -> Result<()> {
    serde_json::from_value::<J>(job).context(|| "read the helper's job")?.work()
}
