//! Blobs and records in a bucket or a folder that many nodes share. `docs/reference/store-format.md` describes the objects
//! and why collection is safe beside uploads.

mod announcements;
mod check;
mod clouds;
mod collect;
mod cut;
mod envelope;
mod error;
mod failure;
mod folder;
mod frames;
#[doc(hidden)]
pub mod fuzzing;
#[cfg(test)]
mod interleavings;
mod keys;
mod listing;
mod location;
mod mark;
mod objects;
mod peers;
mod pins;
mod read;
mod recipe;
mod recipes;
mod records;
mod send;
mod upload;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, Semaphore};

pub use collect::{Collected, Collection};
pub use cut::Cut;
pub use error::{Error, Result};
pub use objects::Counters;
pub use peers::{FrameRequest, Peers};
pub use records::{Listed, Record};
pub use upload::Upload;

const IDENTITY: &str = "identity";

/// The bytes of a blob to upload.
pub trait BlobSource: Send + Sync {
    fn size(&self) -> u64;
    /// Returns exactly these bytes, verified by the source. The store asks for at most 4 MiB at a time.
    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Bytes>>;
    /// A file that holds the same bytes and no others, for a reflink.
    fn file(&self) -> BoxFuture<'_, Option<File>>;
}

/// One node's handle on a store. Clones share pins, caches and connections.
#[derive(Clone)]
pub struct Store {
    node: Arc<str>,
    objects: Arc<objects::Objects>,
    pins: Arc<pins::Pins>,
    recipes: Arc<recipes::Cache>,
    announcements: Arc<announcements::Cache>,
    upload_slots: Arc<Semaphore>,
    sharing: Arc<OnceLock<peers::Sharing>>,
    /// Set once the store has been seen to honour conditional writes.
    conditional: Arc<OnceCell<()>>,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    identity: String,
}

impl Store {
    /// Opens `s3://bucket/prefix` with the `AWS_*` variables, `gs://bucket/prefix` with `GOOGLE_*`,
    /// `az://container/prefix` with `AZURE_*`, or a folder given as `file:///path` or a plain path. This sends no
    /// request, but it creates a missing folder. `node` is this node's permanent id of 32 hex digits.
    pub fn open(location: &str, node: &str) -> Result<Self> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Self::open_with(location, node, variables)
    }

    /// Like [`Store::open`], with these variables in place of the environment's.
    pub fn open_with(
        location: &str,
        node: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self> {
        if node.len() != 32 || !node.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid(format!("{node:?} cannot name a node; use 32 hex digits")));
        }
        Ok(Self {
            node: node.into(),
            objects: Arc::new(objects::Objects::new(location::open(location, variables)?)),
            pins: Arc::default(),
            recipes: Arc::default(),
            announcements: Arc::default(),
            upload_slots: Arc::new(Semaphore::new(send::SLOTS)),
            sharing: Arc::default(),
            conditional: Arc::default(),
        })
    }

    /// The store's location, which never includes credentials.
    pub fn location(&self) -> &str {
        self.objects.location()
    }

    /// Returns the store's random id, which the first caller creates.
    pub async fn identity(&self) -> Result<String> {
        let bytes = match self.objects.get(IDENTITY).await? {
            Some(bytes) => bytes,
            None => self.objects.create(IDENTITY, envelope::to_json(&Identity { identity: random_name() })).await?,
        };
        let Identity { identity } = envelope::from_json(IDENTITY, &bytes)?;
        if let Some(folder) = self.objects.folder() {
            folder.expect_identity(bytes);
        }
        Ok(identity)
    }

    pub fn counters(&self) -> Counters {
        self.objects.counters()
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store").field(&self.location()).finish()
    }
}

fn random_name() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}

/// Runs 16 requests at a time, and returns their results in order.
fn concurrently<'a, T: Send + 'a>(
    requests: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'a>,
) -> BoxFuture<'a, Result<Vec<T>>> {
    Box::pin(stream::iter(Vec::from_iter(requests)).buffered(16).try_collect())
}
