//! Publishing a disk as an image in overlaybd format.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use aenv_oci::{Config, Digest};
use aenv_proto::daemon::MAX_READ_BYTES;
use aenv_service::tasks::run_blocking;
use aenv_store::BlobSource;
use overlaybd::{Codec, TarWriter, ZFileWriter};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::bases::config_of;
use super::build::{INTERPRETER_LABEL, Startup};
use super::{Built, TemplateService};
use crate::model::{Error, Result, VmId};
use crate::storage::{DaemonBlob, ImageName, ManifestRef};
use crate::vm::{Agent, Start, Vm};

/// The only size that every reader of the format takes, whatever the data.
const ZFILE_BLOCK_BYTES: u32 = 4096;

#[derive(Debug, Clone)]
pub struct Pushed {
    pub digest: Digest,
    pub layers: usize,
    /// The size of the layers that the registry lacked.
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

impl TemplateService {
    pub(crate) async fn push_template(&self, built: &Built, target: &ImageName) -> Result<Pushed> {
        self.push(&self.base_disk(built)?.manifest_ref, built.build.startup.clone(), target).await
    }

    pub(crate) async fn push_snapshot(&self, manifest_ref: ManifestRef, target: &ImageName) -> Result<Pushed> {
        let manifest = manifest_ref.intact_manifest()?;
        if manifest.memory.is_none() {
            return self.push(&manifest_ref, Startup::default(), target).await;
        }
        // Some of its files may be in its memory alone.
        let vm = Vm::new(&self.builder.context, VmId::random(), CancellationToken::new());
        vm.start(&manifest_ref, Start::ALONE, async |mut agent: Agent, _| agent.freeze().await).await?;
        let flushed = vm.capture_disk(&manifest).await;
        vm.destroy().await;
        self.push(&flushed?.manifest_ref, Startup::default(), target).await
    }

    async fn push(&self, disk: &ManifestRef, startup: Startup, target: &ImageName) -> Result<Pushed> {
        let context = &self.builder.context;
        let repository = context.remote.registries.repository(target).await?.for_push();
        context.storage.persist(disk).await?;
        let (manifest, mut layers, mut uploaded_bytes) = (disk.intact_manifest()?, Vec::new(), 0);
        for id in &manifest.disk_layers {
            let pulled = context.remote.blob(id).and_then(|blob| Some((blob.registry?.1, blob.bytes)));
            if let Some(layer) = &pulled
                && repository.has_blob(&layer.0).await?
            {
                layers.push(layer.clone());
                continue;
            }
            let (blob, scratch) = (DaemonBlob::open(&context.daemon, id).await?, self.builder.scratch.clone());
            let exported = run_blocking(move || export(&blob, pulled.is_some(), &scratch)).await;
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
        let workdir = settings.workdir.clone().or_else(|| settings.user.is_none().then(|| "/home/user".to_owned()));
        let labels =
            settings.interpreter.then(|| (INTERPRETER_LABEL.to_owned(), "true".to_owned())).into_iter().collect();
        let user = settings.user.clone().or(Some("user".to_owned()));
        let config = Config { user, workdir, labels, ..config_of(settings, startup) };
        let digest = repository.put_overlaybd_image(&config, &layers).await?;
        context.remote.registries.forget(&target.reference);
        Ok(Pushed { digest, layers: layers.len(), uploaded_bytes })
    }
}
