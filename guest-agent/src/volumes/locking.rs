//! Acquires, waits for and releases file locks, and handles their loss.
//!
//! The agent arbitrates between this guest's processes, and tells the server all locks that the guest has on a file. A
//! lock enters the table after the server has granted it, and leaves the table before the server is told. The table
//! therefore never claims more than the server has.

use std::collections::{BTreeSet, HashMap};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use aenv_proto::volume::{Lock, LockKind, OpenFile, Reply, Request};
use rustix::io::{Errno, Result};

use super::lock_table::{HeldLock, LockTable};
use super::mount::{Mount, Requester};
use super::processes;
use crate::sandbox::lock;

/// A wait for another guest's lock polls, so that it needs nothing from a server that may restart.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(100);
/// The kernel reports the last close of a file after `close` has returned. So a `flock` that is in the way may be gone.
const CLOSE_DELAY: Duration = Duration::from_millis(30);
/// Interruptions are kept for a while, as one can overtake its request.
const MAX_INTERRUPTED: usize = 256;

#[derive(Default)]
pub struct Locks {
    /// The locks by inode. No table is empty.
    tables: HashMap<u64, LockTable>,
    /// An inode has an entry here for as long as its table has a lost lock.
    losses: HashMap<u64, Loss>,
    /// The inode and the lock that each request waits for.
    waiting: HashMap<u64, (u64, HeldLock)>,
    interrupted: BTreeSet<u64>,
}

/// The loss of a lock. It does not affect files that were opened, or processes that were started, later, because they
/// never relied on the lock.
#[derive(Clone, Copy)]
struct Loss {
    newest_handle: u64,
    since_boot: Duration,
}

impl Locks {
    pub fn locked_inodes(&self) -> Vec<u64> {
        self.tables.iter().filter(|(_, table)| !table.valid().is_empty()).map(|(&inode, _)| inode).collect()
    }

    pub fn lose(&mut self, inode: u64, newest_handle: u64) {
        if let Some(table) = self.tables.get_mut(&inode) {
            table.0.iter_mut().for_each(|held| held.is_lost = true);
            self.losses.insert(inode, Loss { newest_handle, since_boot: processes::since_boot() });
        }
    }

    fn table(&self, inode: u64) -> LockTable {
        self.tables.get(&inode).cloned().unwrap_or_default()
    }

    fn change(&mut self, inode: u64, change: impl FnOnce(&mut LockTable)) {
        let mut table = self.tables.remove(&inode).unwrap_or_default();
        change(&mut table);
        if !table.0.iter().any(|held| held.is_lost) {
            self.losses.remove(&inode);
        }
        if !table.0.is_empty() {
            self.tables.insert(inode, table);
        }
    }

    fn blocker(&self, inode: u64, wanted: &HeldLock) -> Option<HeldLock> {
        self.tables.get(&inode)?.blocker(wanted)
    }

    /// Returns whether `blocker`'s owner waits, directly or not, for `wanted`'s. As in the kernel, only `fcntl` locks
    /// are checked.
    fn would_deadlock(&self, wanted: &HeldLock, mut blocker: HeldLock) -> bool {
        let waits = || self.waiting.values().filter(|(_, other)| other.lock.kind == LockKind::Fcntl);
        for _ in waits() {
            let mut own = waits().filter(|(_, other)| other.owner == blocker.owner);
            match own.find_map(|(inode, other)| self.blocker(*inode, other)) {
                Some(next) if next.owner == wanted.owner => return true,
                Some(next) => blocker = next,
                None => break,
            }
        }
        false
    }
}

impl Mount {
    /// Fails a request of a process that has lost a lock, so that it does not continue as if it still had exclusive
    /// access. The locked file can no longer be used. An exclusive lock may guard other files too, so its holders can
    /// change nothing on the volume.
    pub fn check_lost_locks(&self, Requester { file, writer }: Requester) -> Result<()> {
        let state = self.state();
        let Locks { tables, losses, .. } = &state.locks;
        if file.is_some_and(|file| losses.get(&file.inode).is_some_and(|loss| file.handle <= loss.newest_handle)) {
            return Err(Errno::IO);
        }
        let was_exclusive = |table: &LockTable| table.0.iter().any(|held| held.is_lost && held.lock.exclusive);
        let exclusive = losses.iter().filter(|(inode, _)| tables.get(inode).is_some_and(was_exclusive));
        let lost: Vec<_> = exclusive.map(|(&inode, loss)| (inode, loss.since_boot)).collect();
        drop(state);
        let Some(thread) = writer.filter(|_| !lost.is_empty()) else { return Ok(()) };
        match processes::relies_on(thread, self.device.number, &lost) {
            Ok(false) => Ok(()),
            Ok(true) | Err(_) => Err(Errno::IO),
        }
    }

    /// Returns a conflicting lock, with its process if that is in this guest.
    pub fn test_lock(&self, inode: u64, wanted: HeldLock) -> Result<Option<(Lock, u32)>> {
        if let Some(held) = self.state().locks.blocker(inode, &wanted) {
            return Ok(Some((held.lock, held.pid)));
        }
        let reply = self.call(Request::TestLock { inode, lock: wanted.lock })?.reply;
        Ok(if let Reply::Blocked(lock) = reply { Some((lock, 0)) } else { None })
    }

    pub fn lock(&self, request: u64, inode: u64, wanted: HeldLock, may_wait: bool) -> Result<()> {
        let own: Vec<HeldLock> = self.state().locks.table(inode).under(&wanted).copied().collect();
        if own.iter().any(|held| held.lock.exclusive) && !wanted.lock.exclusive {
            self.write_mapped_pages();
        } else if wanted.lock.kind == LockKind::Flock && own.iter().any(|held| held.lock != wanted.lock) {
            // Otherwise two owners that both upgrade would wait for each other.
            self.unlock(inode, wanted)?;
        }
        self.state().locks.waiting.insert(request, (inode, wanted));
        let outcome = self.wait_for_lock(request, inode, wanted, may_wait);
        self.state().locks.waiting.remove(&request);
        outcome?;
        // The error is ignored, because the next use of a page fails in the same way.
        let _ = self.drop_outdated_pages();
        Ok(())
    }

    fn wait_for_lock(&self, request: u64, inode: u64, wanted: HeldLock, may_wait: bool) -> Result<()> {
        let (began, mut retry) = (Instant::now(), FIRST_RETRY);
        while !self.try_lock(inode, wanted)? {
            let state = self.state();
            if !may_wait && (wanted.lock.kind == LockKind::Fcntl || began.elapsed() > CLOSE_DELAY) {
                return Err(Errno::AGAIN);
            }
            if state.locks.interrupted.contains(&request) {
                return Err(Errno::INTR);
            }
            match state.locks.blocker(inode, &wanted).filter(|_| may_wait) {
                Some(blocker)
                    if wanted.lock.kind == LockKind::Fcntl && state.locks.would_deadlock(&wanted, blocker) =>
                {
                    return Err(Errno::DEADLK);
                }
                Some(_) => drop(self.locks_changed.wait(state).unwrap_or_else(PoisonError::into_inner)),
                None => drop(self.locks_changed.wait_timeout(state, retry).unwrap_or_else(PoisonError::into_inner)),
            }
            retry = LONGEST_RETRY.min(retry * 2);
        }
        Ok(())
    }

    fn try_lock(&self, inode: u64, wanted: HeldLock) -> Result<bool> {
        let _one_at_a_time = lock(&self.changing_locks);
        let request = || {
            let mut table = self.state().locks.table(inode);
            if table.has_lost(wanted.owner) {
                return Err(Errno::IO);
            }
            if table.blocker(&wanted).is_some() {
                return Err(Errno::AGAIN);
            }
            table.lock(wanted);
            Ok(Request::SetLocks { inode, locks: table.valid() })
        };
        loop {
            let session = match self.call_with(&[], request) {
                Ok(answer) if answer.reply == Reply::Done => answer.session,
                Ok(_) | Err(Errno::AGAIN) => return Ok(false),
                Err(errno) => return Err(errno),
            };
            let mut state = self.state();
            // If the session differs, a newer one has begun without this lock.
            if state.session == session {
                state.locks.change(inode, |table| table.lock(wanted));
                self.locks_changed.notify_all();
                return Ok(true);
            }
        }
    }

    pub fn unlock(&self, inode: u64, range: HeldLock) -> Result<()> {
        let is_within = |held: &HeldLock| held.owner == range.owner && held.lock.overlaps(&range.lock);
        self.release_locks(inode, is_within, |table| table.unlock(&range))
    }

    /// Any `close` ends that process's `fcntl` locks on the file.
    pub fn unlock_process(&self, inode: u64, owner: u64) -> Result<()> {
        let is_its = |held: &HeldLock| held.owner == owner && held.lock.kind == LockKind::Fcntl;
        self.release_locks(inode, is_its, |table| table.0.retain(|held| !is_its(held)))
    }

    /// The last `close` of an open file ends the locks that belong to it.
    pub fn unlock_file(&self, OpenFile { inode, handle }: OpenFile) -> Result<()> {
        self.release_locks(inode, |held| held.handle == handle, |table| table.0.retain(|held| held.handle != handle))
    }

    /// Releases locks. It fails if one of them had been lost, and releases them all the same.
    fn release_locks(
        &self,
        inode: u64,
        touches: impl Fn(&HeldLock) -> bool,
        remove: impl FnOnce(&mut LockTable),
    ) -> Result<()> {
        let touched = || self.state().locks.table(inode).0.into_iter().filter(&touches).collect::<Vec<_>>();
        match touched() {
            // Most closes end here, and wait for nothing.
            touched if touched.is_empty() => return Ok(()),
            touched if touched.iter().any(|held| held.lock.exclusive) => self.write_mapped_pages(),
            _ => {}
        }
        // Buffered writes go first, while a lock that turns out to be lost can still forbid them.
        self.flush_buffered();
        let _one_at_a_time = lock(&self.changing_locks);
        let was_lost = touched().iter().any(|held| held.is_lost);
        self.state().locks.change(inode, remove);
        self.locks_changed.notify_all();
        let request = || Ok(Request::SetLocks { inode, locks: self.state().locks.table(inode).valid() });
        // After a failure, joining again frees the locks that the server should no longer have.
        self.call_with(&[], request).inspect_err(|_| self.state().session = 0)?;
        if was_lost { Err(Errno::IO) } else { Ok(()) }
    }

    /// A signal has come for the process that made this request. Only a wait for a lock is interrupted by it.
    pub fn interrupt(&self, request: u64) {
        let Locks { interrupted, waiting, .. } = &mut self.state().locks;
        interrupted.insert(request);
        if interrupted.len() > MAX_INTERRUPTED
            && let Some(&oldest) = interrupted.iter().find(|request| !waiting.contains_key(request))
        {
            interrupted.remove(&oldest);
        }
        self.locks_changed.notify_all();
    }

    /// Writes dirty mapped pages back, so that the next holder sees what was written through a mapping.
    fn write_mapped_pages(&self) {
        let inodes = self.state().files.with_pages(true);
        inodes.into_iter().for_each(|inode| self.device.drop_pages(inode));
    }

    /// Drops the pages of changed files, so that a mapping shows what the last holder wrote.
    fn drop_outdated_pages(&self) -> Result<()> {
        let mut inodes = self.state().files.with_pages(false);
        if !inodes.is_empty()
            && let Reply::ChangeTimes(times) = self.call(Request::ChangeTimes { inodes: inodes.clone() })?.reply
        {
            let (mut state, mut times) = (self.state(), times.into_iter());
            inodes.retain(|&inode| !times.next().is_some_and(|ctime| state.files.confirm_version(inode, ctime)));
        }
        inodes.into_iter().for_each(|inode| self.device.drop_pages(inode));
        Ok(())
    }
}
