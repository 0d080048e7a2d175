//! Frees the page cache of an idle guest, which its balloon then reports to the host.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{Context, OsError};

/// The agent trims only once the cache has grown by this much. A trim also drops the template's cached pages, which
/// cost the host nothing and speed the guest up.
const MIN_GROWTH_KIB: u64 = 32 << 10;

static BASELINE_KIB: AtomicU64 = AtomicU64::new(0);

fn cached_kib() -> Result<u64, OsError> {
    let report = fs::read_to_string("/proc/meminfo").context("read /proc/meminfo")?;
    let of_files = report.lines().filter_map(|line| line.split_once("ctive(file):")?.1.split_whitespace().next());
    Ok(of_files.flat_map(str::parse::<u64>).sum())
}

pub fn note_baseline() -> Result<(), OsError> {
    cached_kib().map(|cached| BASELINE_KIB.store(cached, Ordering::Relaxed))
}

pub fn page_cache() -> Result<(), OsError> {
    if cached_kib()? < BASELINE_KIB.load(Ordering::Relaxed) + MIN_GROWTH_KIB {
        return Ok(());
    }
    rustix::fs::sync();
    fs::write("/proc/sys/vm/drop_caches", "1").context("drop the page cache")?;
    note_baseline()
}
