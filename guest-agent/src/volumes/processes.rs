//! Inspects the processes that make FUSE requests.

use std::time::{Duration, Instant};

use procfs::ProcResult;
use procfs::process::Process;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::process::Pid;
use rustix::time::ClockId;

use super::fuse::DeviceNumber;
use crate::workload;

/// The numbers of `pwritev2`. The second is that of 32-bit programs, and unused by others.
const PWRITEV2: [libc::c_long; 2] = [libc::SYS_pwritev2, 379];
const RWF_APPEND: u64 = 0x10;
const RWF_NOAPPEND: u64 = 0x20;
/// A thread that has made a request may need the CPU again before it falls asleep.
const SLEEP_LIMIT: Duration = Duration::from_secs(30);

pub fn since_boot() -> Duration {
    rustix::time::clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// A thread's id as `/proc` shows it. The agent's own threads have none.
pub fn in_workload(thread: u32) -> Option<u32> {
    Pid::from_raw(thread.cast_signed()).and_then(workload::pid_inside)
}

/// Returns whether the system call in which a thread waits asks to append or not to, whatever its file was opened for.
/// FUSE does not pass that on. The thread's id is that of [`in_workload`].
pub fn asks_to_append(thread: u32) -> Option<bool> {
    let file = std::fs::File::open(format!("/proc/{thread}/syscall")).ok()?;
    let (mut buffer, mut first_try) = ([0; 256], None);
    loop {
        let length = rustix::io::pread(&file, &mut buffer, 0).ok()?;
        let call = str::from_utf8(&buffer[..length]).ok()?;
        if !call.starts_with("running") {
            return append_flag(call);
        }
        match first_try.map(|then: Instant| then.elapsed()) {
            None => {
                first_try = Some(Instant::now());
                std::thread::yield_now();
            }
            Some(waited) if waited < SLEEP_LIMIT => std::thread::sleep(waited / 4),
            Some(_) => return None,
        }
    }
}

/// `call` is a system call's number, and then its six arguments in hexadecimal.
fn append_flag(call: &str) -> Option<bool> {
    let mut fields = call.split(' ');
    fields.next()?.parse().ok().filter(|number| PWRITEV2.contains(number))?;
    let flags = u64::from_str_radix(fields.nth(5)?.strip_prefix("0x")?, 16).ok()?;
    (flags & (RWF_APPEND | RWF_NOAPPEND) != 0).then_some(flags & RWF_APPEND != 0)
}

/// Returns whether the thread's process or an ancestor has one of those inodes open, and was started before the time
/// that comes with it. Ancestors count because a program that takes a lock often leaves the work to another.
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
    // These flags make `statx` use cached attributes, so it sends no request to any file system.
    let files = descriptors.flat_map(|fd| rustix::fs::statx(CWD, fd.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO));
    files.filter(move |file| (file.stx_dev_major, file.stx_dev_minor) == device).map(|file| file.stx_ino)
}
