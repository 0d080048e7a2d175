//! The processes behind requests.

use std::time::Duration;

use procfs::ProcResult;
use procfs::process::Process;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::process::Pid;
use rustix::time::ClockId;

use super::fuse::DeviceNumber;
use crate::workload;

pub fn since_boot() -> Duration {
    rustix::time::clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// A thread's id as `/proc` shows it. The agent's own threads have none.
pub fn in_workload(thread: u32) -> Option<u32> {
    Pid::from_raw(thread.cast_signed()).and_then(workload::pid_inside)
}

/// Whether the thread's process or an ancestor has one of those inodes open, and was started before the time that comes
/// with it. Ancestors count because a program that takes a lock often leaves the work to another.
pub fn relies_on(thread: u32, device: DeviceNumber, inodes: &[(u64, Duration)]) -> ProcResult<bool> {
    let Some(thread) = in_workload(thread) else { return Ok(false) };
    let mut pid = Process::new(thread.cast_signed())?.status()?.tgid;
    // An ancestor that has just ended has nothing open.
    while let Ok(stat) = Process::new(pid).and_then(|process| process.stat()) {
        let started = Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second());
        if open_inodes(pid, device).any(|open| inodes.iter().any(|&(inode, time)| inode == open && started <= time)) {
            return Ok(true);
        }
        pid = stat.ppid;
    }
    Ok(false)
}

fn open_inodes(pid: i32, device: DeviceNumber) -> impl Iterator<Item = u64> {
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // This asks no file system for anything.
    let files = descriptors.flat_map(|fd| rustix::fs::statx(CWD, fd.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO));
    files.filter(move |file| (file.stx_dev_major, file.stx_dev_minor) == device).map(|file| file.stx_ino)
}
