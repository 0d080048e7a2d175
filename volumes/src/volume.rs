//! One volume: its database, its lock, and the order in which its changes reach the disk.
//!
//! Every change that the server has acknowledged survives a crash of the server. To survive a crash of the host, a data
//! file grows before the database records the new size. It shrinks or is deleted only after the database change has
//! been synced.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};

use crate::clients::Clients;
use crate::inode::{DEFAULT_OWNER, Inode, Kind};
use crate::open_files::OpenFiles;
use crate::tree::{self, Tree};
use crate::unsynced::Unsynced;
use crate::{Error, Result, VolumeInfo, sync};

/// The current format. A volume is created in the first format, and migrated to this one when it is opened.
const FORMAT: u32 = 2;
const DATABASE: &str = "tree.db";
const JOURNAL: &str = "tree.db-wal";
const DATA: &str = "data";
const UPLOADS: &str = "uploads";

enum State {
    /// A volume is closed until its first use, so an idle one holds no file descriptors and a damaged one affects no
    /// other.
    Closed,
    Open(Connection),
    Deleted,
}

pub struct Volume {
    info: VolumeInfo,
    folder: PathBuf,
    state: Mutex<State>,
    pub(crate) max_bytes: u64,
    /// The bytes that unfinished uploads have reserved.
    pub(crate) arriving: AtomicU64,
    pub(crate) clients: Arc<Clients>,
    /// This lock is taken only within a transaction.
    pub(crate) open_files: Mutex<OpenFiles>,
    pub(crate) unsynced: Unsynced,
}

impl Volume {
    pub(crate) fn new(info: VolumeInfo, folder: PathBuf, max_bytes: u64, clients: Arc<Clients>) -> Self {
        let (arriving, open_files, unsynced) = Default::default();
        Self { info, folder, state: Mutex::new(State::Closed), max_bytes, arriving, clients, open_files, unsynced }
    }

    pub(crate) fn format(folder: &Path) -> Result<()> {
        fs::create_dir(folder.join(DATA))?;
        fs::create_dir(folder.join(UPLOADS))?;
        let mut database = Connection::open(folder.join(DATABASE))?;
        let transaction = database.transaction()?;
        transaction.execute_batch(tree::SCHEMA)?;
        tree::insert(&transaction, &Inode::new(Kind::Directory, 0o777, DEFAULT_OWNER, DEFAULT_OWNER))?;
        transaction.pragma_update(None, "user_version", 1)?;
        Ok(transaction.commit()?)
    }

    pub fn info(&self) -> &VolumeInfo {
        &self.info
    }

    pub(crate) fn data_path(&self, inode: u64) -> PathBuf {
        self.folder.join(DATA).join(inode.to_string())
    }

    pub(crate) fn uploads(&self) -> PathBuf {
        self.folder.join(UPLOADS)
    }

    fn connect(&self) -> Result<Connection> {
        let path = self.folder.join(DATABASE);
        let mut database = Connection::open_with_flags(&path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_CREATE)?;
        let found = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if found > FORMAT {
            return Err(Error::LaterFormat { path, found });
        }
        database.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL")?;
        // This write creates the journal file. Syncing the journal is useless until its directory entry is on the disk.
        database.execute_batch("PRAGMA synchronous = NORMAL; UPDATE usage SET bytes = bytes")?;
        sync(&self.folder)?;
        database.set_prepared_statement_cache_capacity(64);
        let transaction = database.transaction()?;
        if found < FORMAT {
            transaction.execute_batch(tree::CLIENTS_SCHEMA)?;
            transaction.pragma_update(None, "user_version", FORMAT)?;
        }
        Tree::new(&transaction, self).forget_ended()?;
        transaction.commit()?;
        for upload in fs::read_dir(self.uploads())? {
            fs::remove_file(upload?.path())?;
        }
        self.trim(&database)?;
        Ok(database)
    }

    /// Runs `work` exclusively, as one transaction.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&Tree) -> Result<T>) -> Result<T> {
        let mut state = self.state.lock();
        if matches!(*state, State::Closed) {
            *state = State::Open(self.connect()?);
        }
        let State::Open(database) = &mut *state else { return Err(Error::UnknownVolume(self.info.id.clone())) };
        let transaction = database.transaction()?;
        let tree = Tree::new(&transaction, self);
        let value = work(&tree)?;
        let freed = tree.has_freed();
        transaction.commit()?;
        // The change is committed. If this fails, a later change frees the space.
        if freed && let Err(error) = self.trim(database) {
            tracing::debug!("volume {}: {error}", self.info.id);
        }
        Ok(value)
    }

    /// Frees the space of files that were deleted or shortened.
    fn trim(&self, database: &Connection) -> Result<()> {
        self.sync_tree()?;
        let mut freed = database.prepare_cached("SELECT number, size FROM freed LEFT JOIN inodes USING (number)")?;
        for row in freed.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (number, size) = row?;
            ignore_missing(match size {
                Some(size) => File::options()
                    .write(true)
                    .open(self.data_path(number))
                    .and_then(|file| if file.metadata()?.len() > size { file.set_len(size) } else { Ok(()) }),
                None => fs::remove_file(self.data_path(number)),
            })?;
        }
        database.prepare_cached("DELETE FROM freed")?.execute([])?;
        Ok(())
    }

    /// Syncs the database without a lock, so other calls continue meanwhile. SQLite locks the database and not the
    /// journal, so closing this descriptor releases nothing.
    pub(crate) fn sync_tree(&self) -> Result<()> {
        Ok(File::open(self.folder.join(JOURNAL))?.sync_data()?)
    }

    pub(crate) fn sync_data_names(&self) -> Result<()> {
        Ok(sync(&self.folder.join(DATA))?)
    }

    pub(crate) fn sync_bytes(&self, inode: u64) -> Result<()> {
        Ok(ignore_missing(sync(&self.data_path(inode)))?)
    }

    /// Syncs a file's bytes, and all changes to the tree so far.
    pub(crate) fn sync_file(&self, inode: u64) -> Result<()> {
        self.sync_bytes(inode)?;
        self.take_failure(inode)?;
        self.sync_data_names()?;
        self.sync_tree()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        matches!(*self.state.lock(), State::Deleted)
    }

    /// Ends all use of the volume, and moves its folder.
    pub(crate) fn retire(&self, to: &Path) -> Result<()> {
        let mut state = self.state.lock();
        if matches!(*state, State::Deleted) {
            return Err(Error::UnknownVolume(self.info.id.clone()));
        }
        *state = State::Closed;
        fs::rename(&self.folder, to)?;
        *state = State::Deleted;
        Ok(())
    }
}

/// A file that has never had a byte has no data file.
fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
