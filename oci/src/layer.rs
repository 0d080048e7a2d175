use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use crate::error::{Error, Result, check_size};
use crate::local::Files;
use crate::registry::Download;
use crate::span::Span;
use crate::{Digest, Fetched, Repository};

/// The number of bytes that are hashed between two progress reports, and between two checks for cancellation.
const STEP_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Layer {
    pub digest: Digest,
    pub diff_id: Digest,
    pub size: u64,
    pub overlaybd: bool,
    pub(crate) place: Location,
}

#[derive(Clone)]
pub(crate) enum Location {
    Registry(Arc<Repository>),
    Local {
        files: Arc<Files>,
        name: String,
        /// False for a compressed layer in Docker's old archive format, which records only the diff id.
        /// `Fetched::measure` checks that.
        has_digest: bool,
    },
}

impl fmt::Debug for Layer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Layer").field("digest", &self.digest).field("size", &self.size).finish_non_exhaustive()
    }
}

async fn blocking<T: Send + 'static>(action: &str, work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await.map_err(|panic| Error::io(action, panic))?;
    outcome.map_err(|error| Error::io(action, error))
}

impl Layer {
    /// Downloads the layer into an unnamed file in `scratch` unless it is local, and checks its size and digest.
    /// `progress` gets the bytes so far. Dropping the future stops the work.
    pub async fn fetch(&self, scratch: &Path, progress: impl Fn(u64) + Send + Sync) -> Result<Fetched> {
        let what = format!("layer {}", self.digest);
        let (span, actual) = match &self.place {
            Location::Registry(repository) => self.download_from_any(&what, repository, scratch, &progress).await?,
            Location::Local { files, name, has_digest } => {
                let (files, name) = (files.clone(), name.clone());
                let span = blocking(&format!("open {what}"), move || Ok(files.open(&name))).await??;
                check_size(&what, self.size, span.size)?;
                if !has_digest {
                    progress(self.size);
                    return Ok(Fetched { span, name: what, digest: None, diff_id: Some(self.diff_id.clone()) });
                }
                (span.clone(), hash(&what, span, &progress).await?)
            }
        };
        self.digest.check(&what, actual.clone())?;
        Ok(Fetched { span, name: what, digest: Some(actual), diff_id: Some(self.diff_id.clone()) })
    }

    /// Whether a [confined](crate::Client::confined) client found the layer, so that later reads must be confined too.
    pub fn is_confined(&self) -> bool {
        matches!(&self.place, Location::Registry(repository) if repository.is_confined())
    }

    async fn download_from_any(
        &self,
        what: &str,
        repository: &Repository,
        scratch: &Path,
        progress: &(impl Fn(u64) + Sync),
    ) -> Result<(Span, Digest)> {
        for mirror in repository.mirrors() {
            let downloaded = self.download(what, mirror, scratch, progress).await;
            match downloaded.and_then(|(span, actual)| self.digest.check(what, actual).map(|()| span)) {
                Ok(span) => return Ok((span, self.digest.clone())),
                Err(error) => tracing::info!("a mirror did not give {what}: {error}"),
            }
        }
        self.download(what, repository, scratch, progress).await
    }

    async fn download(
        &self,
        what: &str,
        repository: &Repository,
        scratch: &Path,
        progress: &(impl Fn(u64) + Sync),
    ) -> Result<(Span, Digest)> {
        let action = format!("write {what} to {}", scratch.display());
        let scratch = scratch.to_owned();
        let mut file: File = blocking(&action, move || tempfile::tempfile_in(scratch)).await?;
        let mut download = Download::whole(repository, &self.digest, self.size);
        let (mut hash, mut done, mut batch) = (Sha256::new(), 0, Vec::new());
        loop {
            let chunk = download.next().await?;
            let ended = chunk.is_none();
            if let Some(chunk) = chunk {
                done += chunk.len() as u64;
                progress(done);
                batch.extend_from_slice(&chunk);
            }
            if ended || batch.len() >= STEP_BYTES {
                (file, hash, batch) = blocking(&action, move || {
                    file.write_all(&batch)?;
                    hash.update(&batch);
                    batch.clear();
                    Ok((file, hash, batch))
                })
                .await?;
            }
            if ended {
                return Ok((Span { file: Arc::new(file), offset: 0, size: done }, Digest::finish(hash)));
            }
        }
    }
}

async fn hash(what: &str, mut rest: Span, progress: &(impl Fn(u64) + Sync)) -> Result<Digest> {
    let (action, size) = (format!("read {what}"), rest.size);
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; STEP_BYTES]);
    while rest.size > 0 {
        (rest, hash, buffer) = blocking(&action, move || {
            let count = rest.read(&mut buffer)?;
            hash.update(&buffer[..count]);
            Ok((rest, hash, buffer))
        })
        .await?;
        progress(size - rest.size);
    }
    Ok(Digest::finish(hash))
}
