//! Locks between mounts. They are database rows, so they outlive the server and no client has to reclaim them.

use std::collections::BTreeSet;

use aenv_proto::volume::{Lock, LockKind, MAX_LOCKS};
use rusqlite::params;

use crate::clients::Mount;
use crate::tree::Tree;
use crate::{Error, Result};

/// The most locks that one mount holds, over all files.
const MAX_HELD: usize = 65_536;

/// In WAL mode, SQLite's connections share memory by mapping the file `<database>-shm`, and each holds a shared lock on
/// this byte of it. Two guests share no memory and would corrupt the database, so between them that lock is exclusive.
/// SQLite then considers the database busy, and tries again.
const SQLITE_INDEX_IN_USE: Lock = Lock { kind: LockKind::Fcntl, exclusive: false, first: 128, last: 128 };

struct HeldLock {
    client: String,
    lock: Lock,
}

impl Tree<'_> {
    /// The other mounts' locks that conflict with one of `wanted`.
    fn conflicts(&self, mount: &Mount, inode: u64, wanted: &[Lock]) -> Result<Vec<HeldLock>> {
        let sql = "SELECT client, flock, exclusive, first, last FROM locks
                   WHERE number = ? AND (client, mount) != (?, ?)";
        let mut held = self.rows(sql, params![inode, mount.client, mount.number], |row| {
            let kind = if row.get(1)? { LockKind::Flock } else { LockKind::Fcntl };
            let lock = Lock { kind, exclusive: row.get(2)?, first: row.get(3)?, last: row.get(4)? };
            Ok(HeldLock { client: row.get(0)?, lock })
        })?;
        if held.iter().any(|held| held.lock == SQLITE_INDEX_IN_USE) && self.is_sqlite_index(inode)? {
            held.iter_mut().for_each(|held| held.lock.exclusive |= held.lock == SQLITE_INDEX_IN_USE);
        }
        held.retain(|held| wanted.iter().any(|lock| lock.excludes(&held.lock)));
        Ok(held)
    }

    fn is_sqlite_index(&self, inode: u64) -> Result<bool> {
        let sql = "SELECT 1 FROM entries WHERE number = ? AND substr(name, -4) = CAST('-shm' AS BLOB)";
        Ok(self.row(sql, [inode], |_| Ok(()))?.is_some())
    }

    fn first_enforced(&self, conflicts: &[HeldLock]) -> Option<Lock> {
        conflicts.iter().find(|held| self.volume.clients.keeps_locks(&held.client)).map(|held| held.lock)
    }

    /// Returns a lock that conflicts with this one, if there is any.
    pub fn test_lock(&self, mount: &Mount, inode: u64, lock: Lock) -> Result<Option<Lock>> {
        Ok(self.first_enforced(&self.conflicts(mount, inode, &[lock])?))
    }

    /// Replaces the mount's locks on a file, or returns a conflicting lock. A conflicting holder that has been paused
    /// for too long loses all its locks on that file, and learns of that when it joins again.
    pub fn set_locks(&self, mount: &Mount, inode: u64, locks: &[Lock]) -> Result<Option<Lock>> {
        if locks.iter().any(|lock| lock.first > lock.last || i64::try_from(lock.last).is_err()) {
            return Err(Error::Invalid("a lock's range is empty, or lies beyond the longest file"));
        }
        if locks.len() > MAX_LOCKS {
            return Err(Error::TooManyLocks);
        }
        let conflicts = self.conflicts(mount, inode, locks)?;
        if let Some(lock) = self.first_enforced(&conflicts) {
            return Ok(Some(lock));
        }
        for HeldLock { client, .. } in conflicts {
            self.execute("DELETE FROM locks WHERE client = ? AND number = ?", params![client, inode])?;
        }
        self.unlock(mount, inode)?;
        let sql = "SELECT count(*) FROM locks WHERE client = ? AND mount = ?";
        let elsewhere: Option<usize> = self.row(sql, params![mount.client, mount.number], |row| row.get(0))?;
        if elsewhere.unwrap_or(0) + locks.len() > MAX_HELD {
            return Err(Error::TooManyLocks);
        }
        for &Lock { kind, exclusive, first, last } in locks {
            let values = params![inode, mount.client, mount.number, kind == LockKind::Flock, exclusive, first, last];
            self.execute("INSERT INTO locks VALUES (?, ?, ?, ?, ?, ?, ?)", values)?;
        }
        Ok(None)
    }

    fn unlock(&self, mount: &Mount, inode: u64) -> Result<()> {
        let sql = "DELETE FROM locks WHERE client = ? AND mount = ? AND number = ?";
        self.execute(sql, params![mount.client, mount.number, inode])
    }

    /// Keeps the mount's locks on the files that it believes it has locked, and returns the files whose locks it has
    /// lost.
    pub fn confirm_locks(&self, mount: &Mount, believed: &[u64]) -> Result<Vec<u64>> {
        let sql = "SELECT DISTINCT number FROM locks WHERE client = ? AND mount = ?";
        let mut lost: BTreeSet<u64> = believed.iter().copied().collect();
        for inode in self.rows(sql, params![mount.client, mount.number], |row| row.get(0))? {
            if !lost.remove(&inode) {
                self.unlock(mount, inode)?;
            }
        }
        Ok(lost.into_iter().collect())
    }
}
