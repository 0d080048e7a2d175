//! Moving blobs from the daemon's disk to the store.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use aenv_proto::daemon::{BlobData, BlobRange, DIAL_BLOB};
use aenv_store::{BlobSource, Cut};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::bundles::BundleSource;
use super::{Remote, RemoteBlob};
use crate::daemon::Daemon;
use crate::error::Result;
use crate::manifest::Manifest;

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

impl Remote {
    /// Its blobs must be on disk. When this returns they are in the store, and only cached here.
    pub async fn upload(&self, manifest: &Manifest, fixed: bool) -> Result<()> {
        // First, while all that they copy is at hand.
        for bundle in &manifest.bundles {
            let source = async { Ok(BundleSource::new(self.daemon.clone(), bundle)) };
            self.upload_one(&bundle.id, source, Cut::Large, true).await?;
        }
        for id in manifest.blobs() {
            self.upload_one(id, DaemonBlob::open(&self.daemon, id), Cut::ByContent, fixed).await?;
        }
        // Or a power cut could leave a blob that has no file, and of which nobody knows where it is.
        self.catalog.sync().await?;
        self.mark(manifest.blobs()).await
    }

    async fn upload_one<Source: BlobSource + 'static>(
        &self,
        id: &str,
        source: impl Future<Output = Result<Source>>,
        cut: Cut,
        fixed: bool,
    ) -> Result<()> {
        let _one_at_a_time = self.uploads.lock(id).await;
        let blob = match self.blob(id) {
            Some(known) => RemoteBlob { fixed, ..known },
            None => {
                let source = Arc::new(source.await?);
                self.begun.lock().insert(id.to_owned());
                self.store.upload(id, source.clone(), cut).await?;
                RemoteBlob { bytes: source.size(), fixed, registry: None, confined: false }
            }
        };
        self.enter([(id.to_owned(), blob)].into()).await
    }
}
