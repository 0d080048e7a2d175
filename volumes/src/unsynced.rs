//! Syncs guests' changes in the background, because a guest's kernel does not pass every kind of sync on.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::{Result, Volume};

/// The time from a change until its sync begins, unless the previous sync is still under way.
const DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Unsynced {
    changes: Mutex<Changes>,
    hurried: Condvar,
    file_done: Condvar,
    /// This lock is held from taking the changes until they are on the disk.
    syncing: Mutex<()>,
}

#[derive(Default)]
struct Changes {
    /// The inodes whose data files have been written.
    files: BTreeSet<u64>,
    tree: bool,
    is_urgent: bool,
    has_thread: bool,
    /// The inode that is being synced.
    in_progress: Option<u64>,
    /// The inodes whose sync has failed. Linux reports that only once, and a guest's `fsync` has yet to learn of it.
    failed: BTreeSet<u64>,
}

impl Volume {
    /// Records that the inode's data file has been written.
    pub(crate) fn note_written(&self, inode: u64) {
        self.unsynced.changes.lock().files.insert(inode);
    }

    /// Schedules a sync after a guest's transaction.
    pub(crate) fn sync_later(self: &Arc<Self>) {
        let mut changes = self.unsynced.changes.lock();
        changes.tree = true;
        if !changes.has_thread {
            let volume = self.clone();
            // If the thread cannot be started, the next change tries again.
            let thread = std::thread::Builder::new().name("volume-sync".into());
            let spawned = aenv_service::threads::spawn_essential(thread, move || volume.keep_syncing());
            changes.has_thread = spawned.is_ok();
        }
    }

    /// Begins a scheduled sync now, without waiting for it.
    pub(crate) fn sync_soon(&self) {
        let mut changes = self.unsynced.changes.lock();
        changes.is_urgent = changes.has_thread;
        self.unsynced.hurried.notify_one();
    }

    fn keep_syncing(&self) {
        let mut changes = self.unsynced.changes.lock();
        let mut due = Instant::now() + DELAY;
        while changes.tree {
            self.unsynced.hurried.wait_while_until(&mut changes, |changes| !changes.is_urgent, due);
            changes.is_urgent = false;
            drop(changes);
            due = Instant::now() + DELAY;
            if let Err(error) = self.sync_changes()
                && !self.is_deleted()
            {
                tracing::error!("volume {}: what guests have written may not be on the disk: {error}", self.info().id);
            }
            changes = self.unsynced.changes.lock();
        }
        (changes.has_thread, changes.is_urgent) = (false, false);
    }

    /// Returns once all that guests have changed so far is on the disk.
    pub(crate) fn sync_changes(&self) -> Result<()> {
        let _one_at_a_time = self.unsynced.syncing.lock();
        let files = {
            let mut changes = self.unsynced.changes.lock();
            if !std::mem::take(&mut changes.tree) {
                return Ok(());
            }
            std::mem::take(&mut changes.files)
        };
        // One file's failure must not keep other files from being synced.
        let mut outcome = Ok(());
        for &inode in &files {
            self.unsynced.changes.lock().in_progress = Some(inode);
            let synced = self.sync_bytes(inode);
            let mut changes = self.unsynced.changes.lock();
            changes.in_progress = None;
            changes.failed.extend(synced.is_err().then_some(inode));
            self.unsynced.file_done.notify_all();
            outcome = outcome.and(synced);
        }
        let rest = self.sync_data_names().and(self.sync_tree());
        if rest.is_err() {
            self.unsynced.changes.lock().failed.extend(files);
        }
        outcome.and(rest)
    }

    /// Reports and clears the inode's failed sync, when a guest asks for a sync.
    pub(crate) fn take_failure(&self, inode: u64) -> Result<()> {
        let mut changes = self.unsynced.changes.lock();
        self.unsynced.file_done.wait_while(&mut changes, |changes| changes.in_progress == Some(inode));
        if changes.failed.remove(&inode) {
            return Err(io::Error::other("the disk has refused an earlier write to this file").into());
        }
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn unsynced(&self) -> (Vec<u64>, bool) {
        let (_at_rest, changes) = (self.unsynced.syncing.lock(), self.unsynced.changes.lock());
        (changes.files.iter().copied().collect(), changes.tree)
    }
}
