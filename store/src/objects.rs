//! Makes single requests, counts them, limits their time and classifies their errors. Names are relative to `v1/`.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use tokio::time::timeout;

use crate::folder::{Folder, other_owner};
use crate::location::Backend;
use crate::{Error, Result, failure, random_name};

pub const TEMPORARY: &str = "tmp";
const REQUEST_LIMIT: Duration = Duration::from_secs(25);

/// Traffic since the store was opened. A reflink uploads no bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub requests: u64,
    pub fetched_bytes: u64,
    pub uploaded_bytes: u64,
}

/// An object as listed. Two listings give equal entries only if it was not rewritten in between.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Entry {
    pub name: String,
    pub size: u64,
    pub modified: Timestamp,
    pub tag: Option<String>,
}

impl Entry {
    pub fn age(&self, now: Timestamp) -> Duration {
        now.duration_since(self.modified).try_into().unwrap_or_default()
    }
}

impl From<ObjectMeta> for Entry {
    fn from(meta: ObjectMeta) -> Self {
        let modified = Timestamp::from_microsecond(meta.last_modified.timestamp_micros()).unwrap_or(Timestamp::MAX);
        Self { name: meta.location.into(), size: meta.size, modified, tag: meta.e_tag }
    }
}

pub struct Objects {
    backend: Backend,
    requests: AtomicU64,
    fetched: AtomicU64,
    uploaded: AtomicU64,
    #[cfg(test)]
    pub gate: crate::interleavings::Gate,
}

impl Objects {
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            requests: 0.into(),
            fetched: 0.into(),
            uploaded: 0.into(),
            #[cfg(test)]
            gate: Default::default(),
        }
    }

    pub fn location(&self) -> &str {
        &self.backend.location
    }

    pub fn client(&self) -> &dyn ObjectStore {
        &self.backend.client
    }

    pub fn folder(&self) -> Option<&Arc<Folder>> {
        self.backend.folder.as_ref()
    }

    pub fn counters(&self) -> Counters {
        Counters {
            requests: self.requests.load(Relaxed),
            fetched_bytes: self.fetched.load(Relaxed),
            uploaded_bytes: self.uploaded.load(Relaxed),
        }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let path = path(name)?;
        let bytes = self.look_up(async { self.client().get(&path).await?.bytes().await }).await?;
        Ok(bytes.inspect(|bytes| _ = self.fetched.fetch_add(bytes.len() as u64, Relaxed)))
    }

    /// Reads exactly this range of an object, which should be long enough.
    pub async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let truncated = || Error::Truncated { object: name.to_owned(), needed: range.end };
        match self.look_up(self.client().get_range(&path(name)?, range.clone())).await {
            Ok(Some(bytes)) => {
                self.fetched.fetch_add(bytes.len() as u64, Relaxed);
                if bytes.len() as u64 == range.end - range.start { Ok(bytes) } else { Err(truncated()) }
            }
            Ok(None) => Err(Error::Missing { object: name.to_owned() }),
            // A range that starts past the end has no error type of its own.
            Err(error) => match timeout(Duration::from_secs(1), self.head(name)).await {
                Ok(Ok(Some(entry))) if entry.size < range.end => Err(truncated()),
                _ => Err(error),
            },
        }
    }

    pub async fn head(&self, name: &str) -> Result<Option<Entry>> {
        Ok(self.look_up(self.client().head(&path(name)?)).await?.map(Entry::from))
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.write(name, bytes, PutMode::Overwrite).await?.map_err(|error| self.failed(&error))
    }

    /// Writes the object unless it exists, and returns what the store then holds. A caller can compare that with its
    /// own unique `bytes` to recognise its own write, even if the response to the write was lost.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<Bytes> {
        for attempt in 0..5 {
            match self.write(name, bytes.clone(), PutMode::Create).await? {
                Ok(()) => return Ok(bytes),
                Err(object_store::Error::AlreadyExists { .. }) => {}
                Err(error) => return Err(self.failed(&error)),
            }
            // S3 also reports a conflict with a write that has not finished, and that may never finish.
            match self.get(name).await? {
                Some(winner) => return Ok(winner),
                None => tokio::time::sleep(Duration::from_millis(20 << attempt)).await,
            }
        }
        Err(Error::Busy { action: format!("create v1/{name}") })
    }

    /// Deletes the objects. A missing object is not an error.
    pub async fn delete(&self, names: &[String]) -> Result<()> {
        for batch in names.chunks(250) {
            self.count().await;
            if self.folder().is_some() {
                let batch = batch.to_vec();
                self.in_folder(move |folder| folder.delete(&batch)).await?;
                continue;
            }
            let paths = batch.iter().map(|name| path(name)).collect::<Result<Vec<_>>>()?;
            let mut results = self.client().delete_stream(stream::iter(paths).map(Ok).boxed());
            loop {
                match self.in_time(results.try_next()).await? {
                    Ok(None) => break,
                    Err(error) if !failure::is_absent(&error) => return Err(self.failed(&error)),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Reads the store's clock, which stamps the objects.
    pub async fn now(&self) -> Result<Timestamp> {
        let name = format!("{TEMPORARY}/clock-{}", random_name());
        self.put(&name, Bytes::new()).await?;
        let entry = self.head(&name).await?.ok_or_else(|| self.unavailable("it lost an object just written"))?;
        self.delete(&[name]).await?;
        Ok(entry.modified)
    }

    /// Runs `work` off the async threads if the store is a folder.
    pub async fn in_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let Some(folder) = self.folder().cloned() else { return Ok(None) };
        let result = self.in_time(tokio::task::spawn_blocking(move || work(&folder))).await?.map_err(Error::host)?;
        result.map(Some).map_err(|error| self.failed(&error))
    }

    pub async fn count(&self) {
        #[cfg(test)]
        self.gate.pass().await;
        self.requests.fetch_add(1, Relaxed);
    }

    pub async fn in_time<T>(&self, request: impl Future<Output = T>) -> Result<T> {
        let late = |_| self.unavailable(&format!("a request timed out after {} s", REQUEST_LIMIT.as_secs()));
        timeout(REQUEST_LIMIT, request).await.map_err(late)
    }

    pub fn failed(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        match failure::classify(self.location(), error) {
            denied @ Error::Denied { .. } if self.folder().is_some() => other_owner(self.location()).unwrap_or(denied),
            error => error,
        }
    }

    fn unavailable(&self, cause: &str) -> Error {
        Error::Unavailable { location: self.location().to_owned(), cause: cause.to_owned() }
    }

    async fn look_up<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<Option<T>> {
        self.count().await;
        match self.in_time(request).await? {
            Ok(value) => Ok(Some(value)),
            Err(error) if failure::is_absent(&error) => self.in_folder(Folder::check_present).await.map(|_| None),
            Err(error) => Err(self.failed(&error)),
        }
    }

    async fn write(&self, name: &str, bytes: Bytes, mode: PutMode) -> Result<object_store::Result<()>> {
        self.count().await;
        self.in_folder(Folder::check_present).await?;
        let size = bytes.len() as u64;
        let result = self.in_time(self.client().put_opts(&path(name)?, bytes.into(), mode.into())).await?;
        Ok(result.map(|_| _ = self.uploaded.fetch_add(size, Relaxed)))
    }
}

pub fn path(name: &str) -> Result<Path> {
    Path::parse(name).map_err(|error| Error::Invalid(format!("{name:?} cannot name an object: {error}")))
}
