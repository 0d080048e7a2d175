use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_store::{BlobSource, Collected, Collection, Cut, Record, Result, Store};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;

/// An empty store, with direct access to its objects that bypasses the crate.
pub struct Place {
    pub location: String,
    pub variables: Vec<(String, String)>,
    pub raw: Box<dyn ObjectStore>,
    pub _folder: Option<TempDir>,
}

impl Place {
    pub fn folder() -> Self {
        Self::folder_in(&std::env::temp_dir())
    }

    pub fn folder_in(parent: &Path) -> Self {
        let folder = TempDir::new_in(parent).unwrap();
        let path = folder.path().join("a store");
        std::fs::create_dir_all(path.join("v1")).unwrap();
        let raw = Box::new(LocalFileSystem::new_with_prefix(path.join("v1")).unwrap());
        Self { location: path.to_str().unwrap().to_owned(), variables: Vec::new(), raw, _folder: Some(folder) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(&self.location).join("v1").join(name)
    }

    /// A new run of that node, with nothing cached.
    pub fn node(&self, number: u32) -> Store {
        Store::open_with(&self.location, &id(number), self.variables.clone()).unwrap()
    }

    pub async fn names(&self, folder: &str) -> Vec<String> {
        let listing = self.raw.list(Some(&folder.into()));
        let mut names: Vec<String> = listing.map_ok(|meta| meta.location.into()).try_collect().await.unwrap();
        names.sort();
        names
    }

    pub async fn get(&self, name: &str) -> Vec<u8> {
        self.raw.get(&name.into()).await.unwrap().bytes().await.unwrap().into()
    }

    pub async fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.raw.put(&name.into(), bytes.as_ref().to_vec().into()).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.raw.delete(&name.into()).await.unwrap();
    }

    pub async fn assert_holds(&self, id: &str, data: &Bytes) {
        let bytes = read(&self.node(0), id, 0..data.len()).await.unwrap();
        assert!(bytes == data, "blob {id} has other bytes");
    }
}

pub fn s3_variables(endpoint: &str, secret: &str) -> Vec<(String, String)> {
    let variables =
        [("AWS_ENDPOINT_URL", endpoint), ("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", secret)];
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

#[derive(Default)]
pub struct Source {
    pub data: Bytes,
    pub fails_at: Option<usize>,
    pub file: Option<PathBuf>,
}

impl BlobSource for Source {
    fn size(&self) -> u64 {
        self.data.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Bytes>> {
        let range = range.start as usize..range.end as usize;
        assert!(range.len() <= 4 * MIB);
        let fails = self.fails_at.is_some_and(|offset| range.contains(&offset));
        async move { if fails { Err(io::Error::other("the disk went away")) } else { Ok(self.data.slice(range)) } }
            .boxed()
    }

    fn file(&self) -> BoxFuture<'_, Option<File>> {
        async { self.file.as_ref().map(|path| File::open(path).unwrap()) }.boxed()
    }
}

pub fn id(number: u32) -> String {
    format!("{number:032x}")
}

/// Bytes that do not compress.
pub fn noise(seed: u32, size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes.into()
}

pub fn record(blobs: &[u32]) -> Record {
    Record { blobs: blobs.iter().copied().map(id).collect(), body: serde_json::json!({ "of": blobs }) }
}

pub fn ids(blobs: &[u32]) -> HashSet<String> {
    blobs.iter().copied().map(id).collect()
}

pub async fn upload(store: &Store, id: &str, data: &Bytes) -> Result<()> {
    store.upload(id, Arc::new(Source { data: data.clone(), ..Source::default() }), Cut::ByContent).await
}

pub async fn read(store: &Store, id: &str, range: Range<usize>) -> Result<Bytes> {
    Ok(store.read(id, std::slice::from_ref(&(range.start as u64..range.end as u64))).await?.remove(0))
}

pub async fn collect(store: &Store) -> Result<Collected> {
    store.collect(Collection::default()).await
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, transient: bool, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {words:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
    assert_eq!(error.is_transient(), transient, "{error}");
}
