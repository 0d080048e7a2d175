//! Tracks the files that guests have open. As on a local disk, an open file outlives its last name.
//!
//! The list is in memory, so that opening a file writes nothing. After a restart of the server, each guest sends its
//! list again. The database records who has a file open only for an orphan, which is a file without a name.

use std::collections::{BTreeSet, HashMap};

use aenv_proto::volume::{MAX_OPEN_FILES, OpenFile};
use rusqlite::params;

use crate::clients::Mount;
use crate::inode::Inode;
use crate::tree::Tree;
use crate::{Error, Result};

pub type OpenFiles = HashMap<Mount, BTreeSet<OpenFile>>;

fn has(files: &BTreeSet<OpenFile>, inode: u64) -> bool {
    files.range(OpenFile { inode, handle: 0 }..).next().is_some_and(|file| file.inode == inode)
}

impl Tree<'_> {
    pub fn note_open(&self, mount: &Mount, inode: &Inode, handle: u64) -> Result<()> {
        let mut all = self.volume.open_files.lock();
        let files = all.entry(mount.clone()).or_default();
        if files.len() >= MAX_OPEN_FILES {
            return Err(Error::TooManyOpenFiles);
        }
        files.insert(OpenFile { inode: inode.number, handle });
        if inode.links == 0 { self.keep_for(mount, inode.number) } else { Ok(()) }
    }

    pub fn note_closed(&self, mount: &Mount, file: OpenFile) -> Result<()> {
        let mut all = self.volume.open_files.lock();
        let Some(files) = all.get_mut(mount) else { return Ok(()) };
        if !files.remove(&file) || has(files, file.inode) {
            return Ok(());
        }
        let sql = "DELETE FROM orphans WHERE client = ? AND mount = ? AND number = ? RETURNING number";
        self.delete_unused(self.rows(sql, params![mount.client, mount.number, file.inode], |row| row.get(0))?)
    }

    /// Replaces the mount's list of open files with those of `files` that still exist.
    pub fn note_all_open(&self, mount: &Mount, files: &[OpenFile]) -> Result<()> {
        self.volume.open_files.lock().remove(mount);
        let sql = "DELETE FROM orphans WHERE client = ? AND mount = ? RETURNING number";
        let former = self.rows(sql, params![mount.client, mount.number], |row| row.get(0))?;
        for file in files {
            match self.inode(file.inode) {
                Err(Error::Stale) => {}
                inode => self.note_open(mount, &inode?, file.handle)?,
            }
        }
        self.delete_unused(former)
    }

    pub fn close_all_of(&self, client: &str) -> Result<()> {
        self.volume.open_files.lock().retain(|mount, _| &*mount.client != client);
        let sql = "DELETE FROM orphans WHERE client = ? RETURNING number";
        self.delete_unused(self.rows(sql, [client], |row| row.get(0))?)
    }

    /// Keeps a file that has lost its last name if anyone has it open, and returns whether anyone does.
    pub fn keep_if_open(&self, inode: u64) -> Result<bool> {
        let mut is_open = false;
        for (mount, _) in self.volume.open_files.lock().iter().filter(|(_, files)| has(files, inode)) {
            self.keep_for(mount, inode)?;
            is_open = true;
        }
        Ok(is_open)
    }

    fn keep_for(&self, mount: &Mount, inode: u64) -> Result<()> {
        self.execute("INSERT OR IGNORE INTO orphans VALUES (?, ?, ?)", params![inode, mount.client, mount.number])
    }

    fn delete_unused(&self, orphans: Vec<u64>) -> Result<()> {
        for inode in orphans {
            if self.row("SELECT 1 FROM orphans WHERE number = ?", [inode], |_| Ok(()))?.is_none() {
                self.free(inode)?;
                self.execute("DELETE FROM inodes WHERE number = ?", [inode])?;
            }
        }
        Ok(())
    }
}
