//! Publishing a disk as an image in overlaybd format.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use aenv_oci::{Config, Digest};
use aenv_proto::daemon::MAX_READ_BYTES;
use aenv_store::BlobSource;
use overlaybd::{Codec, TarWriter, ZFileWriter};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{Built, Library};
use crate::agent::Agent;
use crate::build::INTERPRETER_LABEL;
use crate::error::{Error, Result};
use crate::flights::blocking;
use crate::machine::{Machine, Start, random_id};
use crate::remote::{DaemonBlob, ImageName};
use crate::storage::Kept;

/// The only size that every reader of the format takes, whatever the data.
const ZFILE_BLOCK_BYTES: u32 = 4096;

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Pushed {
    pub digest: Digest,
    pub layers: usize,
    /// Of the layers that the registry lacked.
    pub uploaded_bytes: u64,
}

fn copy(blob: &DaemonBlob, out: &mut impl Write) -> io::Result<()> {
    for start in (0..blob.size()).step_by(MAX_READ_BYTES as usize) {
        out.write_all(
            &Handle::current().block_on(blob.read(start..blob.size().min(start + u64::from(MAX_READ_BYTES))))?,
        )?;
    }
    out.flush()
}

/// Compressed, with block checksums, in a tar. Equal layers give equal files. One from a registry is all that already.
fn export(blob: &DaemonBlob, as_it_is: bool, scratch: &Path) -> io::Result<(NamedTempFile, String, u64)> {
    let mut file = NamedTempFile::new_in(scratch)?;
    if as_it_is {
        copy(blob, &mut file)?;
    } else {
        let mut zfile =
            ZFileWriter::new(BufWriter::new(tempfile::tempfile_in(scratch)?), Codec::Zstd, ZFILE_BLOCK_BYTES)?;
        copy(blob, &mut zfile)?;
        let mut compressed: File = zfile.finish()?.into_inner()?;
        compressed.rewind()?;
        let mut tar = TarWriter::new(BufWriter::new(&mut file), compressed.metadata()?.len())?;
        io::copy(&mut compressed, &mut tar)?;
        tar.finish()?.flush()?;
    }
    let mut hash = Sha256::new();
    let size = io::copy(&mut file.reopen()?, &mut hash)?;
    Ok((file, format!("sha256:{}", hex::encode(hash.finalize())), size))
}

impl Library {
    pub(crate) async fn push_template(&self, built: &Built, target: &ImageName) -> Result<Pushed> {
        self.push(&self.base_disk(built)?.kept, target).await
    }

    pub(crate) async fn push_snapshot(&self, kept: Arc<Kept>, target: &ImageName) -> Result<Pushed> {
        let manifest = kept.sound_manifest()?;
        if manifest.memory.is_none() {
            return self.push(&kept, target).await;
        }
        // Some of its files may be in its memory alone.
        let machine = Machine::new(&self.builder.site, random_id(), CancellationToken::new());
        machine.start(&kept, Start::ALONE, async |mut agent: Agent, _| agent.freeze().await).await?;
        let flushed = machine.capture_disk(&manifest).await;
        machine.destroy().await;
        self.push(&flushed?.kept, target).await
    }

    async fn push(&self, disk: &Kept, target: &ImageName) -> Result<Pushed> {
        let site = &self.builder.site;
        let repository = site.remote.registries.repository(target).await?.for_push();
        site.storage.store(disk).await?;
        let (manifest, mut layers, mut uploaded_bytes) = (disk.sound_manifest()?, Vec::new(), 0);
        for id in &manifest.disk_layers {
            let pulled = site.remote.blob(id).and_then(|blob| Some((blob.registry?.1, blob.bytes)));
            if let Some(layer) = &pulled
                && repository.has_blob(&layer.0).await?
            {
                layers.push(layer.clone());
                continue;
            }
            let (blob, scratch) = (DaemonBlob::open(&site.daemon, id).await?, self.builder.scratch.clone());
            let exported = blocking(move || export(&blob, pulled.is_some(), &scratch)).await;
            let (file, digest, size) = exported.map_err(Error::io("export a layer"))?;
            let digest: Digest = digest.parse()?;
            if !repository.has_blob(&digest).await? {
                repository.put_blob(&digest, file.path()).await?;
                uploaded_bytes += size;
            }
            layers.push((digest, size));
        }
        let settings = manifest.image.clone();
        // An image that names no user would run as root.
        let workdir = settings.workdir.or_else(|| settings.user.is_none().then(|| "/home/user".to_owned()));
        let labels =
            settings.interpreter.then(|| (INTERPRETER_LABEL.to_owned(), "true".to_owned())).into_iter().collect();
        let config = Config { env: settings.env, user: settings.user.or(Some("user".to_owned())), workdir, labels };
        let digest = repository.put_overlaybd_image(&config, &layers).await?;
        site.remote.registries.forget(&target.reference);
        Ok(Pushed { digest, layers: layers.len(), uploaded_bytes })
    }
}
