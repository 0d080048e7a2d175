//! What a node remembers, in SQLite on a thread of its own. Each table maps a key to a JSON record.
//!
//! A commit survives a killed server. A power cut may take those since the last [`Catalog::sync`], the newest first.

use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::Builder;

use aenv_service::threads::spawn_essential;
use rusqlite::Connection;
use rustix::fs::FallocateFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::model::{Error, Result, StorageError};

/// Covers the tables and the records in them.
const FORMAT: u32 = 1;
const LOG_RESERVE: u64 = 16 << 20;

#[derive(Debug, Clone, Copy)]
pub enum Table {
    Manifests,
    Sandboxes,
    /// Snapshots and forks.
    Checkpoints,
    /// A snapshot's id by its name.
    Names,
    /// This node's copies of records in the store, and those that are on their way there.
    SharedRecords,
    /// The blobs that the daemon can be supplied with.
    RemoteBlobs,
    /// Credentials by team and repository, for the layers that stay in a registry.
    Logins,
    /// Template builds that have not succeeded.
    Jobs,
    /// Who this node is, and which store it belongs to.
    Facts,
    Secrets,
    Failures,
}

impl Table {
    /// The table's name in the database, which is part of the catalog's format.
    fn name(self) -> &'static str {
        match self {
            Self::Manifests => "Manifests",
            Self::Sandboxes => "Sandboxes",
            Self::Checkpoints => "Steps",
            Self::Names => "Names",
            Self::SharedRecords => "Shelf",
            Self::RemoteBlobs => "RemoteBlobs",
            Self::Logins => "Logins",
            Self::Jobs => "Jobs",
            Self::Facts => "Facts",
            Self::Secrets => "Secrets",
            Self::Failures => "Failures",
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

const TABLES: [Table; 11] = {
    use Table::*;
    [Manifests, Sandboxes, Checkpoints, Names, SharedRecords, RemoteBlobs, Logins, Jobs, Facts, Secrets, Failures]
};

type Job = Box<dyn FnOnce(&Connection) + Send>;

#[derive(Clone)]
pub struct Catalog {
    jobs: mpsc::Sender<Job>,
    log: Arc<PathBuf>,
}

impl Catalog {
    pub fn open(path: &Path) -> Result<Self> {
        let database = Connection::open(path)?;
        let format = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format > FORMAT {
            return Err(StorageError::CatalogVersion(format).into());
        }
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
        for table in TABLES {
            let columns = "key TEXT PRIMARY KEY, record TEXT NOT NULL";
            database.execute_batch(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns}) WITHOUT ROWID"))?;
        }
        database.pragma_update(None, "user_version", FORMAT)?;

        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = move || jobs.into_iter().for_each(|job| job(&database));
        spawn_essential(Builder::new().name("catalog".to_owned()), serve).map_err(Error::io("start a thread"))?;
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        // SQLite reuses this file. With room set aside in it, a snapshot can still be deleted to free a full disk.
        if let Ok(file) = File::options().write(true).open(&log) {
            let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, LOG_RESERVE);
        }
        Ok(Self { jobs: sender, log: Arc::new(log.into()) })
    }

    pub async fn put(&self, table: Table, key: &str, record: &impl Serialize) -> Result<()> {
        self.put_all(vec![(table, key.to_owned(), serde_json::to_string(record)?)]).await
    }

    /// All of these keys with their JSON, or none.
    pub async fn put_all(&self, rows: Vec<(Table, String, String)>) -> Result<()> {
        self.run(move |database| {
            let transaction = database.unchecked_transaction()?;
            for (table, key, record) in rows {
                database
                    .prepare_cached(&format!("INSERT OR REPLACE INTO {table} VALUES (?, ?)"))?
                    .execute([key, record])?;
            }
            transaction.commit()
        })
        .await
    }

    /// Makes the commits so far survive a power cut, without holding up later ones. SQLite has them in its write-ahead
    /// log, or has synced them itself. It keeps no lock on that file, which closing our descriptor would release.
    pub async fn sync(&self) -> Result<()> {
        let log = self.log.clone();
        let synced = tokio::task::spawn_blocking(move || File::open(&*log)?.sync_data()).await;
        synced.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| StorageError::CatalogSync(error).into())
    }

    pub async fn delete(&self, table: Table, key: &str) -> Result<()> {
        let (key, statement) = (key.to_owned(), format!("DELETE FROM {table} WHERE key = ?"));
        self.run(move |database| database.prepare_cached(&statement)?.execute([key]).map(drop)).await
    }

    pub async fn all<T: DeserializeOwned, Map: FromIterator<(String, T)>>(&self, table: Table) -> Result<Map> {
        let rows: Vec<(String, String)> = self
            .run(move |database| {
                let mut statement = database.prepare(&format!("SELECT key, record FROM {table}"))?;
                statement.query_map([], |row| row.try_into())?.collect()
            })
            .await?;
        rows.into_iter().map(|(key, record)| Ok((key, serde_json::from_str(&record)?))).collect()
    }

    /// Damage to the database, and records that name a manifest that it lacks.
    pub async fn defects(&self) -> Result<Vec<String>> {
        let mut queries = vec!["SELECT * FROM pragma_integrity_check WHERE integrity_check != 'ok'".to_owned()];
        queries.extend(TABLES.map(|table| {
            format!("SELECT '{table} ' || key || ' is not JSON' FROM {table} WHERE NOT json_valid(record)")
        }));
        let manifests = [("Sandboxes", "$.state.Paused.manifest"), ("Steps", "$.manifest"), ("Shelf", "$.manifest")];
        queries.extend(manifests.map(|(table, path)| {
            format!(
                "SELECT '{table} ' || key || ' has no manifest' FROM {table}
                 WHERE coalesce(iif(json_valid(record), record ->> '{path}', NULL), '') NOT IN
                     (SELECT key FROM Manifests UNION SELECT '')"
            )
        }));
        self.run(move |database| {
            let mut defects = Vec::new();
            for query in queries {
                for defect in database.prepare(&query)?.query_map([], |row| row.get(0))? {
                    defects.push(defect?);
                }
            }
            Ok(defects)
        })
        .await
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |database| drop(reply.send(work(database)))));
        Ok(outcome.await.expect("the catalog's thread lives as long as its handles")?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn records_outlive_the_handle() {
        let dir = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&dir.path().join("db")).unwrap();
        for (key, value) in [("a'; --", 1), ("b", 2), ("a'; --", 3)] {
            catalog.put(Table::Sandboxes, key, &value).await.unwrap();
        }
        catalog.delete(Table::Sandboxes, "b").await.unwrap();
        catalog.sync().await.unwrap();
        drop(catalog);

        let catalog = Catalog::open(&dir.path().join("db")).unwrap();
        let rows: Vec<(String, u32)> = catalog.all(Table::Sandboxes).await.unwrap();
        assert_eq!(rows, [("a'; --".to_owned(), 3)]);
    }

    #[tokio::test]
    async fn defects_are_named() {
        let dir = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&dir.path().join("db")).unwrap();
        let rows = [
            (Table::Manifests, "there", "{}"),
            (Table::Checkpoints, "sound", r#"{"manifest": "there"}"#),
            (Table::Checkpoints, "fork", r#"{"manifest": null}"#),
            (Table::SharedRecords, "torn", r#"{"mani"#),
            (Table::Sandboxes, "orphan", r#"{"state": {"Paused": {"manifest": "gone"}}}"#),
        ];
        catalog.put_all(rows.map(|(table, key, json)| (table, key.into(), json.into())).into()).await.unwrap();
        assert_eq!(catalog.defects().await.unwrap(), ["Shelf torn is not JSON", "Sandboxes orphan has no manifest"]);
    }

    #[test]
    fn tables_keep_their_names() {
        let names = "Manifests Sandboxes Steps Names Shelf RemoteBlobs Logins Jobs Facts Secrets Failures";
        assert_eq!(TABLES.map(Table::name).join(" "), names);
    }

    #[test]
    fn a_later_format_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", FORMAT + 1).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(matches!(Catalog::open(&path), Err(Error::Storage(StorageError::CatalogVersion(_)))));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
