//! What the guest uses of its CPUs, memory and root disk.

use std::{fs, io};

use aenv_proto::guest::Usage;

pub fn usage() -> io::Result<Usage> {
    let counted = parse(&fs::read_to_string("/proc/stat")?, &fs::read_to_string("/proc/meminfo")?);
    let disk = rustix::fs::statvfs("/")?;
    Ok(Usage {
        disk_total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
        disk_used_bytes: disk.f_blocks.saturating_sub(disk.f_bfree).saturating_mul(disk.f_frsize),
        ..counted.ok_or_else(|| io::Error::other("/proc/stat or /proc/meminfo lacks a figure"))?
    })
}

fn parse(stat: &str, meminfo: &str) -> Option<Usage> {
    // Two more columns count time in nested guests, which the first two include.
    let ticks: Vec<u64> = numbers(stat, "cpu ")?.take(8).collect();
    let (total, idle) = (ticks.iter().sum::<u64>(), ticks.get(3..5)?.iter().sum::<u64>());
    let bytes = |name| numbers(meminfo, name)?.next()?.checked_mul(1024);
    Some(Usage {
        cpu_busy_ticks: total - idle,
        cpu_total_ticks: total,
        memory_total_bytes: bytes("MemTotal:")?,
        memory_used_bytes: bytes("MemTotal:")?.saturating_sub(bytes("MemAvailable:")?),
        memory_cache_bytes: bytes("Cached:")?,
        ..Usage::default()
    })
}

fn numbers<'a>(text: &'a str, name: &str) -> Option<impl Iterator<Item = u64> + use<'a>> {
    let line = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(line.split_whitespace().map_while(|word| word.parse().ok()))
}
