//! Kills a command's foreground work, and finds the processes that survive. All calls block, because they read `/proc`.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use procfs::net::{TcpState, UdpState};
use procfs::process::{FDInfo, FDPermissions, FDTarget, Process, Stat};
use rustix::process::Signal;

use super::background::{Traits, is_background};
use super::messages::Config;
use crate::workload;

const SHELLS: [&str; 7] = ["bash", "sh", "dash", "ash", "zsh", "ksh", "busybox"];
/// Where bash, and dash or ash, keep the script that they run.
const SCRIPT_DESCRIPTORS: [i32; 2] = [255, 10];
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
/// A process stuck in the kernel outlives SIGKILL, and the call should still return.
pub const REAP_WAIT: Duration = Duration::from_secs(10);
const EXIT_POLL: Duration = Duration::from_millis(2);

/// A process that has outlived its command, with all its descendants.
#[derive(Clone)]
pub struct Survivor {
    pub pid: u32,
    pub config: Config,
    pub session: u32,
    /// The start time, which distinguishes the process from a later one with the same pid.
    started: u64,
}

impl Survivor {
    fn of(proc_entry: &ProcEntry) -> Self {
        let mut words = proc_entry.process.cmdline().unwrap_or_default().into_iter();
        let cmd = words.next().unwrap_or_else(|| proc_entry.stat.comm.clone());
        let cwd = proc_entry.process.cwd().ok().map(|cwd| cwd.to_string_lossy().into_owned());
        let config = Config { cmd, args: words.collect(), cwd, ..Config::default() };
        Self {
            pid: proc_entry.pid(),
            config,
            session: proc_entry.stat.session.cast_unsigned(),
            started: proc_entry.stat.starttime,
        }
    }

    pub fn is_alive(&self) -> bool {
        ProcEntry::find(self.pid).is_some_and(|proc_entry| proc_entry.stat.starttime == self.started)
    }
}

/// Signals each survivor and its descendants.
pub fn signal_all(survivors: &[Survivor], signal: Signal) {
    for survivor in survivors.iter().filter(|survivor| survivor.is_alive()) {
        for pid in stop_tree(survivor.pid, |_, _| Vec::new()) {
            workload::signal(pid, signal);
            workload::signal(pid, Signal::CONT);
        }
    }
}

/// Waits for killed processes to exit, because clients check straight away.
pub fn wait_until_gone(survivors: &[Survivor]) {
    let sent = Instant::now();
    while survivors.iter().any(Survivor::is_alive) && sent.elapsed() < REAP_WAIT {
        std::thread::sleep(EXIT_POLL);
    }
}

/// What is left after [`end_foreground`].
#[derive(Default)]
pub struct Remaining {
    pub survivors: Vec<Survivor>,
    /// The pipes that survivors write into, and whose readers were killed. Closing one would kill its writer.
    pub pipes: Vec<OwnedFd>,
}

/// Kills the leader of `session`, if it still `runs`, and its descendants. It spares background jobs and, with
/// `spare_listeners`, processes that listen on a port. `script` is what the leader was started with.
pub fn end_foreground(session: u32, runs: bool, script: &str, spare_listeners: bool) -> Remaining {
    let mut spared = Vec::new();
    let choose = |parent: &ProcEntry, children: &[ProcEntry]| {
        let own_script = if parent.pid() == session { script } else { "" };
        let (script, traits) = (format!("{own_script}\n{}", parent.script()), parent.traits(None, &[]));
        let lives_on = |child: &&ProcEntry| {
            is_background(&child.traits(Some(parent), children), &traits, &script) || spare_listeners && child.listens()
        };
        let pids: Vec<u32> = children.iter().filter(lives_on).map(ProcEntry::pid).collect();
        spared.extend(&pids);
        pids
    };
    let victims = if runs { stop_tree(session, choose) } else { Vec::new() };

    // These are the processes whose parents have exited, as after `(job &)`.
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    let orphans = all.filter_map(ProcEntry::of).filter(|proc_entry| {
        proc_entry.stat.session.cast_unsigned() == session
            && proc_entry.stat.ppid == 1
            && !victims.contains(&proc_entry.pid())
    });
    let left: Vec<ProcEntry> = spared.into_iter().filter_map(ProcEntry::find).chain(orphans).collect();
    let remaining =
        Remaining { survivors: left.iter().map(Survivor::of).collect(), pipes: take_pipes(&left, &victims) };
    victims.into_iter().for_each(|pid| workload::signal(pid, Signal::KILL));
    remaining
}

/// Stops `root` and its descendants from the top down, so that none can start a child unnoticed, and returns their
/// pids. `spare` selects the children that are left running, together with their descendants.
fn stop_tree(root: u32, mut spare: impl FnMut(&ProcEntry, &[ProcEntry]) -> Vec<u32>) -> Vec<u32> {
    let (mut stopped, mut pending) = (Vec::new(), vec![root]);
    while let Some(pid) = pending.pop() {
        workload::signal(pid, Signal::STOP);
        stopped.push(pid);
        let Some(parent) = ProcEntry::find(pid) else { continue };
        let children = parent.children();
        if !children.is_empty() {
            let spared = spare(&parent, &children);
            pending.extend(children.iter().map(ProcEntry::pid).filter(|child| !spared.contains(child)));
        }
    }
    stopped
}

fn take_pipes(survivors: &[ProcEntry], victims: &[u32]) -> Vec<OwnedFd> {
    let outputs =
        survivors.iter().flat_map(|proc_entry| [1, 2].map(|fd| Some((proc_entry.pipe(fd)?, (proc_entry.pid(), fd)))));
    let mut outputs: HashMap<u64, (u32, i32)> = outputs.flatten().collect();
    let open =
        |(pid, fd)| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/{pid}/fd/{fd}"));
    let files = victims.iter().filter_map(|pid| ProcEntry::find(*pid)).flat_map(|proc_entry| proc_entry.files());
    let read = files.filter(|file| file.mode().contains(FDPermissions::READ)).filter_map(|file| pipe_of(&file));
    read.filter_map(|pipe| Some(open(outputs.remove(&pipe)?).ok()?.into())).collect()
}

fn pipe_of(file: &FDInfo) -> Option<u64> {
    if let FDTarget::Pipe(inode) = file.target { Some(inode) } else { None }
}

/// A living process. It may end at any moment, and then has no files and no children.
struct ProcEntry {
    process: Process,
    stat: Stat,
}

impl ProcEntry {
    fn of(process: Process) -> Option<Self> {
        let stat = process.stat().ok()?;
        // A process whose first thread has exited looks like a zombie.
        (stat.state != 'Z' || stat.num_threads > 1).then_some(Self { process, stat })
    }

    fn find(pid: u32) -> Option<Self> {
        Self::of(Process::new(pid.cast_signed()).ok()?)
    }

    fn pid(&self) -> u32 {
        self.stat.pid.cast_unsigned()
    }

    /// Lists the children. Those of a shell come oldest first.
    fn children(&self) -> Vec<Self> {
        let threads = self.process.tasks().into_iter().flatten().flatten();
        threads.flat_map(|thread| thread.children().unwrap_or_default()).filter_map(Self::find).collect()
    }

    fn files(&self) -> Vec<FDInfo> {
        self.process.fd().into_iter().flatten().flatten().collect()
    }

    fn pipe(&self, fd: i32) -> Option<u64> {
        pipe_of(&self.process.fd_from_fd(fd).ok()?)
    }

    fn ignores(&self, signal: Signal) -> bool {
        self.stat.sigignore & (1 << (signal.as_raw() - 1)) != 0
    }

    fn is_shell(&self) -> bool {
        self.process.exe().is_ok_and(|program| SHELLS.iter().any(|shell| program.ends_with(shell)))
    }

    /// Returns the process's arguments and script file, if it is a shell.
    fn script(&self) -> String {
        if !self.is_shell() {
            return String::new();
        }
        let mut text = self.process.cmdline().unwrap_or_default().join(" ").into_bytes();
        for path in SCRIPT_DESCRIPTORS.map(|fd| format!("/proc/{}/fd/{fd}", self.pid())) {
            if std::fs::metadata(&path).is_ok_and(|file| file.is_file()) {
                let _ = File::open(path).and_then(|file| file.take(MAX_SCRIPT_BYTES).read_to_end(&mut text));
            }
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    fn traits(&self, parent: Option<&Self>, siblings: &[Self]) -> Traits {
        let ignores_interrupts = self.ignores(Signal::INT) && self.ignores(Signal::QUIT);
        let reads_null = self.process.fd_from_fd(0).is_ok_and(|input| {
            matches!(&input.target, FDTarget::Path(path) if path.as_os_str() == "/dev/null")
                && !input.mode().contains(FDPermissions::WRITE)
        });
        let shell = parent.filter(|parent| parent.is_shell());
        let is_newest = siblings.last().is_some_and(|newest| newest.pid() == self.pid());
        let feeds_sibling = |pipe| {
            let is_read = |file: &FDInfo| pipe_of(file) == Some(pipe) && file.mode().contains(FDPermissions::READ);
            siblings.iter().any(|other| other.files().iter().any(is_read))
        };
        let may_be_awaited = shell.is_some() && (is_newest || self.pipe(1).is_some_and(feeds_sibling));
        let Stat { pgrp, tpgid, .. } = self.stat;
        Traits {
            ignores_interrupts,
            reads_null,
            shields_itself: ignores_interrupts
                && !self.is_shell()
                && self.children().iter().any(|child| !child.ignores(Signal::INT)),
            may_be_awaited,
            is_left_behind: shell
                .is_some_and(|shell| !may_be_awaited && self.pipe(0).is_none_or(|pipe| shell.pipe(0) == Some(pipe))),
            is_off_terminal: shell.is_some_and(|shell| shell.ignores(Signal::TSTP) && shell.stat.pgrp != pgrp)
                && tpgid > 0
                && tpgid != pgrp,
        }
    }

    /// Returns whether the process has a TCP listener, or a UDP socket with a port and no peer.
    fn listens(&self) -> bool {
        let socket = |file: FDInfo| if let FDTarget::Socket(inode) = file.target { Some(inode) } else { None };
        let sockets: HashSet<u64> = self.files().into_iter().filter_map(socket).collect();
        let process = &self.process;
        let tcp = || process.tcp().into_iter().chain(process.tcp6()).flatten();
        let udp = || process.udp().into_iter().chain(process.udp6()).flatten();
        !sockets.is_empty()
            && (tcp().any(|entry| entry.state == TcpState::Listen && sockets.contains(&entry.inode))
                || udp().any(|entry| entry.state == UdpState::Close && sockets.contains(&entry.inode)))
    }
}
