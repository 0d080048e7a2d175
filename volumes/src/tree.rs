//! The tables of a volume, inside one transaction.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::Ordering;

use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use crate::inode::{Inode, Kind, ROOT};
use crate::{Error, Result, Volume};

/// Even with the longest names, this many entries take under 1 GiB of database.
pub const MAX_ENTRIES: u64 = 1_000_000;

/// A listing continues from an entry's `position`, so a position is never reused, and a rename keeps it. `freed` lists
/// the inodes whose data file has yet to be shortened or deleted.
pub const SCHEMA: &str = "
    CREATE TABLE inodes (
        number INTEGER PRIMARY KEY AUTOINCREMENT, kind INTEGER NOT NULL, mode INTEGER NOT NULL, uid INTEGER NOT NULL,
        gid INTEGER NOT NULL, links INTEGER NOT NULL, size INTEGER NOT NULL, atime INTEGER NOT NULL,
        mtime INTEGER NOT NULL, ctime INTEGER NOT NULL, target BLOB, verifier INTEGER, creator INTEGER
    ) STRICT;
    CREATE TABLE entries (
        position INTEGER PRIMARY KEY AUTOINCREMENT, parent INTEGER NOT NULL, name BLOB NOT NULL,
        number INTEGER NOT NULL, UNIQUE (parent, name)
    ) STRICT;
    CREATE INDEX by_parent ON entries (parent);
    CREATE INDEX by_inode ON entries (number);
    CREATE TABLE freed (number INTEGER PRIMARY KEY) STRICT;
    CREATE TABLE usage (bytes INTEGER NOT NULL, entries INTEGER NOT NULL) STRICT;
    INSERT INTO usage VALUES (0, 0);
    CREATE TRIGGER made AFTER INSERT ON inodes BEGIN UPDATE usage SET bytes = bytes + new.size; END;
    CREATE TRIGGER gone AFTER DELETE ON inodes BEGIN UPDATE usage SET bytes = bytes - old.size; END;
    CREATE TRIGGER resized AFTER UPDATE ON inodes WHEN new.size != old.size
        BEGIN UPDATE usage SET bytes = bytes + new.size - old.size; END;
    CREATE TRIGGER named AFTER INSERT ON entries BEGIN UPDATE usage SET entries = entries + 1; END;
    CREATE TRIGGER unnamed AFTER DELETE ON entries BEGIN UPDATE usage SET entries = entries - 1; END;
";

/// Format 2 adds the state of clients. An inode in `orphans` has no name left, but is open in that mount.
pub const CLIENTS_SCHEMA: &str = "
    CREATE TABLE replies (
        client TEXT NOT NULL, slot INTEGER NOT NULL, call BLOB NOT NULL, reply BLOB NOT NULL, PRIMARY KEY (client, slot)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE locks (
        number INTEGER NOT NULL, client TEXT NOT NULL, mount INTEGER NOT NULL, flock INTEGER NOT NULL,
        exclusive INTEGER NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL
    ) STRICT;
    CREATE INDEX locks_by_inode ON locks (number);
    CREATE INDEX locks_by_mount ON locks (client, mount, number);
    CREATE TABLE orphans (
        number INTEGER NOT NULL, client TEXT NOT NULL, mount INTEGER NOT NULL, PRIMARY KEY (number, client, mount)
    ) STRICT, WITHOUT ROWID;
";

/// Distinguishes the repeat of an exclusive create from another client's create.
#[derive(Clone, Copy)]
pub struct ExclusiveCreate {
    pub verifier: i64,
    pub connection: i64,
}

pub struct Tree<'a> {
    database: &'a Connection,
    pub volume: &'a Volume,
    freed: Cell<bool>,
}

impl<'a> Tree<'a> {
    pub fn new(database: &'a Connection, volume: &'a Volume) -> Self {
        Self { database, volume, freed: Cell::new(false) }
    }

    pub fn execute(&self, sql: &str, values: impl Params) -> Result<()> {
        self.database.prepare_cached(sql)?.execute(values)?;
        Ok(())
    }

    pub fn row<T>(&self, sql: &str, values: impl Params, read: fn(&Row) -> rusqlite::Result<T>) -> Result<Option<T>> {
        Ok(self.database.prepare_cached(sql)?.query_row(values, read).optional()?)
    }

    pub fn rows<T>(&self, sql: &str, values: impl Params, read: fn(&Row) -> rusqlite::Result<T>) -> Result<Vec<T>> {
        Ok(self.database.prepare_cached(sql)?.query_map(values, read)?.collect::<rusqlite::Result<_>>()?)
    }

    pub fn inode(&self, number: u64) -> Result<Inode> {
        let number = i64::try_from(number).map_err(|_| Error::Stale)?;
        self.row("SELECT * FROM inodes WHERE number = ?", [number], read_inode)?.ok_or(Error::Stale)
    }

    pub fn child(&self, parent: u64, name: &[u8]) -> Result<Option<Inode>> {
        let sql = "SELECT inodes.* FROM entries JOIN inodes USING (number) WHERE parent = ? AND name = ?";
        self.row(sql, params![parent, name], read_inode)
    }

    /// The root is its own parent.
    pub fn parent(&self, directory: u64) -> Result<u64> {
        Ok(self.row("SELECT parent FROM entries WHERE number = ?", [directory], |row| row.get(0))?.unwrap_or(ROOT))
    }

    /// Calls `visit` with each position, name and inode past the position `after`. Returns whether it saw them all.
    pub fn children(
        &self,
        parent: u64,
        after: u64,
        mut visit: impl FnMut(u64, Vec<u8>, Inode) -> ControlFlow<()>,
    ) -> Result<bool> {
        let mut statement = self.database.prepare_cached(
            "SELECT inodes.*, position, name FROM entries INDEXED BY by_parent JOIN inodes USING (number)
             WHERE parent = ? AND position > ? ORDER BY position",
        )?;
        let mut rows = statement.query(params![parent, i64::try_from(after).unwrap_or(i64::MAX)])?;
        while let Some(row) = rows.next()? {
            if visit(row.get("position")?, row.get("name")?, read_inode(row)?).is_break() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn insert(&self, inode: &Inode) -> Result<u64> {
        self.require_space(inode.size)?;
        insert(self.database, inode)
    }

    /// Saves an inode. A further change shows that its creator has received the reply, so this also ends an
    /// [`ExclusiveCreate`].
    pub fn save(&self, inode: &Inode) -> Result<()> {
        let Inode { number, mode, uid, gid, links, size, atime, mtime, ctime, .. } = inode;
        self.execute(
            "UPDATE inodes SET (mode, uid, gid, links, size, atime, mtime, ctime, verifier, creator)
             = (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL) WHERE number = ?",
            params![mode, uid, gid, links, size, atime, mtime, ctime, number],
        )
    }

    pub fn claim(&self, number: u64) -> Result<Option<ExclusiveCreate>> {
        let sql = "SELECT verifier, creator FROM inodes WHERE number = ? AND verifier IS NOT NULL";
        self.row(sql, [number], |row| Ok(ExclusiveCreate { verifier: row.get(0)?, connection: row.get(1)? }))
    }

    pub fn set_claim(&self, number: u64, claim: ExclusiveCreate) -> Result<()> {
        let sql = "UPDATE inodes SET verifier = ?, creator = ? WHERE number = ?";
        self.execute(sql, params![claim.verifier, claim.connection, number])
    }

    pub fn free(&self, number: u64) -> Result<()> {
        self.freed.set(true);
        self.execute("INSERT OR IGNORE INTO freed VALUES (?)", [number])
    }

    pub fn has_freed(&self) -> bool {
        self.freed.get()
    }

    /// Returns the used bytes and entries. Holes count, so a sparse file that fits can be filled.
    pub fn usage(&self) -> Result<(u64, u64)> {
        let usage = self.row("SELECT bytes, entries FROM usage", [], |row| Ok((row.get(0)?, row.get(1)?)))?;
        usage.ok_or(Error::Database(rusqlite::Error::QueryReturnedNoRows))
    }

    pub fn require_space(&self, more: u64) -> Result<()> {
        let limit = self.volume.max_bytes;
        if more > 0 && more > limit.saturating_sub(self.usage()?.0 + self.volume.arriving.load(Ordering::Relaxed)) {
            return Err(Error::Full { limit, unit: "bytes" });
        }
        Ok(())
    }
}

pub fn insert(database: &Connection, inode: &Inode) -> Result<u64> {
    let Inode { kind, mode, uid, gid, links, size, atime, mtime, ctime, target, .. } = inode;
    let sql = "INSERT INTO inodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL) RETURNING number";
    let values = params![*kind as u32, mode, uid, gid, links, size, atime, mtime, ctime, target];
    Ok(database.prepare_cached(sql)?.query_row(values, |row| row.get(0))?)
}

fn read_inode(row: &Row) -> rusqlite::Result<Inode> {
    let kind = row.get(1)?;
    Ok(Inode {
        number: row.get(0)?,
        kind: Kind::from_number(kind).ok_or(rusqlite::Error::IntegralValueOutOfRange(1, kind.into()))?,
        mode: row.get(2)?,
        uid: row.get(3)?,
        gid: row.get(4)?,
        links: row.get(5)?,
        size: row.get(6)?,
        atime: row.get(7)?,
        mtime: row.get(8)?,
        ctime: row.get(9)?,
        target: row.get(10)?,
    })
}
