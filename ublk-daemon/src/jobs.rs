//! The entry point of a helper process, with the list of all jobs.

use std::collections::HashMap;
use std::io;

use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::frontend::fuse::{FirstStatx, HoldConnection};
use crate::frontend::page_cache::{DropPages, WriteOut};
use crate::helper::Job;
use crate::isolation::jail::{BindMemory, Launch};
use crate::storage::memory::{ApplyPatch, Preload};

pub fn main(job: &str) -> Result<()> {
    // Whatever the daemon's own parent left open must reach neither a VMM nor the holder.
    // SAFETY: this process has opened nothing yet, so no descriptor above the standard three has an owner in it.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) } != 0 {
        return Err(io::Error::last_os_error()).context(|| "close inherited descriptors");
    }
    let named: HashMap<String, Value> = serde_json::from_str(job).context(|| "read the helper's job")?;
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
