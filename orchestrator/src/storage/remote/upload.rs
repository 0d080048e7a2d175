//! Moving blobs from the daemon's disk to the store.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_proto::daemon::{BlobData, BlobRange, DIAL_BLOB};
use aenv_store::{BlobSource, Cut, Upload};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::bundles::BundleSource;
use super::{RemoteBlob, RemoteBlobs, RemoteStorage};
use crate::daemon::Daemon;
use crate::model::{Manifest, Result};

/// A blob as the daemon reads it, wherever it is.
pub struct DaemonBlob {
    daemon: Daemon,
    id: String,
    size: u64,
}

impl DaemonBlob {
    pub async fn open(daemon: &Daemon, id: &str) -> Result<Self> {
        Ok(Self { daemon: daemon.clone(), id: id.to_owned(), size: read_blob(daemon, id, 0..0).await?.size })
    }
}

pub(super) async fn read_blob(daemon: &Daemon, id: &str, range: Range<u64>) -> Result<BlobData> {
    let request = BlobRange { id: id.to_owned(), offset: range.start, length: (range.end - range.start) as u32 };
    Ok(daemon.rpc().read_blob(request).await?.into_inner())
}

impl BlobSource for DaemonBlob {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, io::Result<Bytes>> {
        read_blob(&self.daemon, &self.id, range).map(|read| Ok(read.map_err(io::Error::other)?.data.into())).boxed()
    }

    fn file(&self) -> BoxFuture<'_, Option<File>> {
        self.daemon.dial(DIAL_BLOB, &self.id).map(|file| file.ok().map(File::from)).boxed()
    }
}

impl RemoteStorage {
    /// Its blobs must be on disk. When this returns they are in the store, and only cached here.
    pub async fn upload(&self, manifest: &Manifest, fixed: bool) -> Result<()> {
        let bundles = manifest.bundles.iter().map(|bundle| (&bundle.id, Some(bundle)));
        // Bundles first, while all that they copy is at hand.
        let wanted = Vec::from_iter(bundles.chain(manifest.blobs().map(|id| (id, None))));
        let mut one_at_a_time = Vec::new();
        // All uploads take the blobs in the same order, because they may share several.
        for id in BTreeSet::from_iter(wanted.iter().map(|(id, _)| *id).filter(|id| self.blob(id).is_none())) {
            one_at_a_time.push(self.uploads.lock(id).await);
        }
        let (mut blobs, mut uploads) = (RemoteBlobs::new(), Vec::new());
        for (id, bundle) in wanted {
            if blobs.contains_key(id) {
                continue;
            }
            let fixed = fixed || bundle.is_some();
            let blob = match self.blob(id) {
                Some(known) => RemoteBlob { fixed, ..known },
                None => {
                    let (source, cut): (Arc<dyn BlobSource>, _) = match bundle {
                        Some(bundle) => (Arc::new(BundleSource::new(self.daemon.clone(), bundle)), Cut::Large),
                        None => (Arc::new(DaemonBlob::open(&self.daemon, id).await?), Cut::ByContent),
                    };
                    let bytes = source.size();
                    self.begun.lock().insert(id.clone());
                    uploads.push(Upload { id: id.clone(), source, cut });
                    RemoteBlob { bytes, fixed, registry: None, confined: false }
                }
            };
            blobs.insert(id.clone(), blob);
        }
        self.store.upload_all(&uploads).await?;
        self.enter(blobs).await?;
        drop(one_at_a_time);
        // Without this sync, a power cut could leave a blob that has no local file and no known place in the store.
        self.catalog.sync().await?;
        self.mark(manifest.blobs()).await
    }
}
