//! Reports to the log and the node when the guest runs out of memory, disk or inodes, and traces OOM kills to commands.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use aenv_proto::guest::OUT_OF_MEMORY_ADDRESS;
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

use crate::envd::note;
use crate::error::{Context, OsError};
use crate::sandbox::lock;
use crate::{uplink, workload};

/// The buffer must hold a whole record of the kernel's log, or the read fails.
const RECORD_BYTES: usize = 8192;
const KEPT_KILLS: usize = 256;
const MAX_ANCESTORS: usize = 256;

static KERNEL_LOG: OnceLock<File> = OnceLock::new();
/// The recent kills, oldest first. The lock is also held while the kernel's log is read.
static KILLS: Mutex<VecDeque<Kill>> = Mutex::new(VecDeque::new());

struct Kill {
    at: Instant,
    victim: Pid,
    /// The sessions of the victim and its ancestors. This is empty if the victim was reaped before it could be
    /// inspected.
    sessions: Vec<u32>,
    description: String,
}

/// Starts a thread that follows the kernel's log.
pub fn watch() -> Result<(), OsError> {
    let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").context("open /dev/kmsg")?;
    let log = KERNEL_LOG.get_or_init(|| log);
    let follow = || {
        // With real-time priority, this thread inspects a victim before the workload can reap it.
        // SAFETY: the call reads one `sched_param`, and changes this thread alone.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 }) };
        while rustix::io::retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(log, PollFlags::IN)], None)).is_ok() {
            catch_up(&mut lock(&KILLS));
        }
    };
    std::thread::Builder::new().spawn(follow).map(drop).context("start a thread")
}

/// A program that the agent has started as the leader of a session.
#[derive(Clone, Copy)]
pub struct Leader {
    pub pid: Pid,
    /// Its pid as the workload knows it.
    pub session: u32,
    started: Instant,
}

impl Leader {
    /// `started` is an instant from before the child was spawned.
    pub fn new(child: &tokio::process::Child, started: Instant) -> Self {
        let (pid, session) = workload::pids_of(child);
        Self { pid, session, started }
    }

    /// Describes the last OOM kill of this process or a descendant. The kernel logs a kill before its victim can exit.
    /// A victim that could not be traced counts only if `saw_a_kill`, which the caller derives from the exit status.
    pub fn oom_kill(&self, saw_a_kill: bool) -> Option<String> {
        let mut kills = lock(&KILLS);
        catch_up(&mut kills);
        let is_ours = |kill: &&Kill| {
            kill.victim == self.pid || kill.sessions.contains(&self.session) || kill.sessions.is_empty() && saw_a_kill
        };
        kills.iter().rev().take_while(|kill| kill.at >= self.started).find(is_ours).map(|kill| kill.description.clone())
    }
}

fn catch_up(kills: &mut VecDeque<Kill>) {
    let mut record = [0; RECORD_BYTES];
    while let Some(mut log) = KERNEL_LOG.get() {
        match log.read(&mut record) {
            Ok(length @ 1..) => {
                let Some((victim, name)) = str::from_utf8(&record[..length]).ok().and_then(parse) else { continue };
                let kill = Kill::of(victim, name);
                note(true, &kill.description, &[]);
                // A failure is ignored, because the guest's log has the report even if the node is unreachable.
                let _ = uplink::within(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))
                    .and_then(|socket| socket.send_to(kill.description.as_bytes(), OUT_OF_MEMORY_ADDRESS));
                if kills.len() == KEPT_KILLS {
                    kills.pop_front();
                }
                kills.push_back(kill);
            }
            // Older records have been overwritten.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
}

/// Returns the victim and its name. Kills within a container's own limit begin with other words, and are left out.
fn parse(record: &str) -> Option<(Pid, &str)> {
    // The kernel's own errors have priority 3. A message that a process writes to the log never has that value.
    let message = record.strip_prefix("3,")?.split_once(';')?.1;
    let (pid, rest) = message.strip_prefix("Out of memory: Killed process ")?.split_once(' ')?;
    Some((Pid::from_raw(pid.parse().ok().filter(|pid| *pid > 0)?)?, rest.split_once(" total-vm:")?.0))
}

impl Kill {
    fn of(victim: Pid, name: &str) -> Self {
        // These two calls need no memory, so the shortage cannot delay them.
        let pid = workload::pid_inside(victim);
        let own_session = rustix::process::getsid(Some(victim)).ok().and_then(workload::pid_inside);
        let stat = |pid: i32| procfs::process::Process::new(pid).and_then(|process| process.stat()).ok();
        let ancestry = std::iter::successors(pid.and_then(|pid| stat(pid.cast_signed())), |child| stat(child.ppid));
        let sessions = ancestry.take(MAX_ANCESTORS).map(|process| process.session.cast_unsigned());
        let process = pid.map_or_else(|| "a process".to_owned(), |pid| format!("process {pid}"));
        let description =
            format!("out of memory: the sandbox's kernel killed {process} {name}; ask for more with memoryMB");
        Self { at: Instant::now(), victim, sessions: own_session.into_iter().chain(sessions).collect(), description }
    }
}

/// Logs that the root disk has run out of inodes or of space, once each time that happens. Programs report both as "No
/// space left on device".
pub fn check_disk() {
    static OUT_OF_INODES: AtomicBool = AtomicBool::new(false);
    static OUT_OF_SPACE: AtomicBool = AtomicBool::new(false);
    let Ok(disk) = rustix::fs::statvfs("/") else { return };
    let is_news = |lacked: &AtomicBool, lacks: bool| !lacked.swap(lacks, Ordering::Relaxed) && lacks;
    if is_news(&OUT_OF_INODES, disk.f_ffree == 0) {
        let inodes = disk.f_files;
        note(true, &format!("out of inodes: the disk holds at most {inodes} files; ask for more with diskSizeMB"), &[]);
    }
    if is_news(&OUT_OF_SPACE, disk.f_bavail == 0) {
        note(true, "out of disk space: the root disk is full; ask for more with diskSizeMB", &[]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_own_kills_for_the_whole_guest_count() {
        let kill = "Killed process 312 (a b) total-vm:9kB, anon-rss:8kB";
        let record = format!("3,9,1,-;Out of memory: {kill}");
        assert_eq!(parse(&record), Some((Pid::from_raw(312).unwrap(), "(a b)")));
        assert_eq!(parse(&format!("3,9,1,-;Memory cgroup out of memory: {kill}")), None);
        assert_eq!(parse(&format!("11,9,1,-;Out of memory: {kill}")), None);
    }
}
