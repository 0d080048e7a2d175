//! Making a disk durable.
//!
//! A flush syncs the data files, the directory and the log, and only then raises the committed count in the log's
//! header and syncs that. Whichever step a power cut interrupts, the count on storage covers only records whose
//! files, names and data are there too.

use std::io;
use std::sync::Arc;

use super::Disk;
use super::log::{self, Log};
use crate::Result;
use crate::error::Named;

/// What this process has synced. It starts empty, because a previous process that was killed may have left anything
/// unsynced.
#[derive(Default)]
pub(super) struct Synced {
    /// How many top layers existed at the last flush. Their names are durable, and all but the last are final.
    tops: usize,
    /// How many records the header on storage is known to count.
    records: Option<u64>,
}

impl Disk {
    /// Makes every write, discard and seal that has returned survive a power cut.
    ///
    /// If the host fails a sync it may already have dropped the data. The disk and the layers it sealed then refuse
    /// all I/O, and opening it again gives what a power cut would have left.
    pub fn flush(&self) -> Result<()> {
        self.flush_with(&mut self.synced.lock())
    }

    fn flush_with(&self, synced: &mut Synced) -> Result<()> {
        self.health.check()?;
        let first_unsynced = synced.tops.saturating_sub(1);
        let (log_file, records, tops) = {
            let log = self.log.lock();
            (Arc::clone(&log.file), log.records, self.view.read().tops[first_unsynced..].to_vec())
        };
        for top in &tops {
            self.must_sync(top.file.sync(), &top.name)?;
        }
        let top_count = first_unsynced + tops.len();
        if synced.tops == 0 {
            // This may fail for want of a descriptor, and no data is at stake, so the flush can be tried again.
            self.dir.sync_parent().named(self.dir.name())?;
        }
        if synced.tops != top_count {
            self.must_sync(self.dir.sync(), self.dir.name())?;
            synced.tops = top_count;
        }
        if synced.records != Some(records) {
            let name = self.dir.name_of(log::FILE);
            self.must_sync(log_file.sync(), &name)?;
            {
                let mut log = self.log.lock();
                self.health.check()?;
                log.commit(records)?;
            }
            self.must_sync(log_file.sync(), &name)?;
            synced.records = Some(records);
        }
        Ok(())
    }

    fn must_sync(&self, outcome: io::Result<()>, name: &str) -> Result<()> {
        outcome.inspect_err(|_| self.mark_failed(&mut self.log.lock())).named(name)
    }

    /// Compacts the log into the fewest equivalent records, so that endless writes and discards of a range cannot fill
    /// the host's disk. Both logs are fully committed, so it does not matter which one a crash leaves.
    pub(super) fn shorten_log(&self) -> Result<()> {
        let mut synced = self.synced.lock();
        let live = self.view.read().record_count();
        if !self.log.lock().is_overgrown(live) {
            return Ok(());
        }
        // The first flush syncs most of the data while other writers can still run.
        self.flush_with(&mut synced)?;
        let _no_writers = self.writers.write();
        self.flush_with(&mut synced)?;

        let next = self.install_short_log().inspect_err(|_| {
            // This only frees the space, because the next attempt and recovery both replace the file.
            let _ = self.dir.remove(log::NEXT_FILE);
        })?;
        synced.records = Some(next.records);
        *self.log.lock() = next;
        self.must_sync(self.dir.sync(), self.dir.name())
    }

    fn install_short_log(&self) -> Result<Log> {
        let next = Log::create(&*self.dir, log::NEXT_FILE, self.size, self.view.read().records())?;
        next.file.sync().named(&next.name)?;
        self.dir.rename(log::NEXT_FILE, log::FILE).named(&next.name)?;
        Ok(next)
    }
}
