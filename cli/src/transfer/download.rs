//! Copies from a sandbox to the local host. The data is written under a hidden name, and renamed only once it is
//! complete.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aenv_cli::error::{Error, Result};
use aenv_cli::files::{Entry, Files};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_util::io::SyncIoBridge;

use super::unpack::unpack;
use super::{CHUNK, STANDARD, drain, helper, local, name_of};

const PARTIAL: &str = ".aenv-partial-";

pub async fn download(files: &Files, source: &str, destination: &Path) -> Result<()> {
    let entry = files.stat(source).await?;
    match (entry.is_folder(), destination == Path::new(STANDARD)) {
        (true, true) => archive(files, &entry, tokio::io::stdout()).await,
        (false, true) => content(files, &entry, tokio::io::stdout()).await,
        (true, false) => folder(files, &entry, &target(source, destination)?).await,
        (false, false) => file(files, &entry, &target(source, destination)?).await,
    }
}

/// Chooses the local path from the user's arguments alone, so that the guest cannot influence it.
fn target(source: &str, destination: &Path) -> Result<PathBuf> {
    // These links are safe to follow, because only the system makes them, for example for a shell's `>(command)`.
    if destination == Path::new("/dev/stdout") || destination.parent() == Some(Path::new("/dev/fd")) {
        return Ok(destination.to_owned());
    }
    // A link's name with a trailing slash refers to the link's target.
    let is_there = destination.symlink_metadata().is_ok_and(|found| found.is_dir());
    let is_folder = is_there || destination.as_os_str().as_encoded_bytes().ends_with(b"/");
    let target = match name_of(source) {
        Some(name) if is_folder => destination.canonicalize().map_err(local("find", destination))?.join(name),
        None if is_there => destination.canonicalize()?,
        _ => std::path::absolute(destination)?,
    };
    // A link is not followed, because an earlier download may have made it. It is not replaced either, because it may
    // be the user's.
    if target.is_symlink() { Err(Error::Link(target)) } else { Ok(target) }
}

fn parent(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

async fn content(files: &Files, entry: &Entry, mut out: impl AsyncWrite + Unpin) -> Result<()> {
    let mut response = files.read(&entry.path).await?;
    while let Some(chunk) = response.chunk().await.map_err(|_| Error::CutShort)? {
        out.write_all(&chunk).await?;
    }
    Ok(out.flush().await?)
}

async fn file(files: &Files, entry: &Entry, target: &Path) -> Result<()> {
    let failed = local("write", target);
    let with_path = |error| if let Error::Io(source) = error { failed(source) } else { error };
    // A device or a pipe is written to, not replaced. Opening a folder fails, before anything is fetched.
    if target.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        let out = tokio::fs::OpenOptions::new().write(true).open(target).await.map_err(&failed)?;
        return content(files, entry, out).await.map_err(with_path);
    }
    let mode = Permissions::from_mode(entry.mode & 0o777);
    let partial = tempfile::Builder::new().prefix(PARTIAL).permissions(mode).tempfile_in(parent(target));
    let (out, partial) = partial.map_err(&failed)?.into_parts();
    let mut out = tokio::fs::File::from_std(out);
    content(files, entry, &mut out).await.map_err(with_path)?;
    out.sync_data().await.map_err(&failed)?;
    partial.persist(target).map_err(|error| failed(error.error))
}

/// Runs `tar` in the guest as root, because the file service also reads as root.
async fn archive(files: &Files, entry: &Entry, out: impl AsyncWrite + Unpin) -> Result<()> {
    let process = files.envd.start(helper(Some("0"), &["tar", "-c", "-f", "-", "-C", &entry.path, "."])).await?;
    let pid = process.pid;
    let drained = drain("tar", process, out).await;
    if drained.is_err() {
        let _ = files.envd.kill(pid).await;
    }
    drained
}

async fn folder(files: &Files, entry: &Entry, target: &Path) -> Result<()> {
    let is_empty = || fs::read_dir(target).is_ok_and(|mut names| names.next().is_none());
    if target.symlink_metadata().is_ok_and(|found| !found.is_dir() || !is_empty()) {
        return Err(Error::Exists(target.to_owned()));
    }
    let failed = local("write", target);
    let mode = Permissions::from_mode(entry.mode & 0o777 | 0o700);
    let partial = tempfile::Builder::new().prefix(PARTIAL).permissions(mode).tempdir_in(parent(target));
    let partial = partial.map_err(&failed)?;

    let (reader, writer) = tokio::io::duplex(CHUNK);
    let reader = io::BufReader::with_capacity(CHUNK, SyncIoBridge::new(reader));
    // The thread owns the folder, so that after an interrupt it is removed only when nothing writes to it any more.
    let unpacking = tokio::task::spawn_blocking(move || unpack(reader, partial.path()).map(|()| partial));
    let fetched = archive(files, entry, writer).await;
    let mut partial = match (fetched, unpacking.await.expect("unpacking does not panic")) {
        // The pipe breaks when unpacking has failed, so the unpacking error is the real cause.
        (Ok(()) | Err(Error::Io(_)), Err(source)) => return Err(failed(source)),
        (fetched, unpacked) => fetched.and(unpacked.map_err(&failed))?,
    };
    fs::rename(partial.path(), target).map_err(&failed)?;
    partial.disable_cleanup(true);
    Ok(())
}
