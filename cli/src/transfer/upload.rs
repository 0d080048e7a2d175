//! Copies from the local host into a sandbox.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aenv_cli::error::{Error, Result};
use aenv_cli::files::Files;
use aenv_cli::process::Launch;
use aenv_dockerfile::context::Context;
use futures_util::stream;
use reqwest::Body;
use tokio::io::{AsyncReadExt, sink};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::{CHUNK, STANDARD, drain, helper, local, name_of};
use crate::terminal::read_input;

pub async fn upload(files: &Files, source: &str, destination: &str) -> Result<()> {
    if source == STANDARD {
        let mut chunks = read_input();
        return files.write(destination, Body::wrap_stream(stream::poll_fn(move |cx| chunks.poll_recv(cx)))).await;
    }
    let path = Path::new(source);
    let file = tokio::fs::File::open(path).await.map_err(local("read", path))?;
    let found = file.metadata().await.map_err(local("read", path))?;
    let is_folder = async || match files.stat(destination).await {
        Err(Error::Refused { status: 404, .. }) => Ok(false),
        entry => entry.map(|entry| entry.is_folder()),
    };
    let target = match name_of(source) {
        Some(name) if destination.ends_with('/') || is_folder().await? => format!("{destination}/{name}"),
        _ => destination.to_owned(),
    };
    if found.is_dir() {
        return folder(files, path, &target).await;
    }
    files.write(&target, Body::wrap_stream(ReaderStream::with_capacity(file, CHUNK))).await?;
    // The file service cannot set a mode, so `chmod` does that.
    let (written, mode) = (files.stat(&target).await?, found.mode() & 0o777);
    if found.is_file() && written.mode != mode {
        let chmod = helper(files.user.as_deref(), &["chmod", &format!("{mode:o}"), &written.path]);
        drain("chmod", files.envd.start(chmod).await?, sink()).await?;
    }
    Ok(())
}

async fn folder(files: &Files, source: &Path, target: &str) -> Result<()> {
    let contents = Context::whole(source)?.contents()?;
    let target = files.make_folder(target).await?.path;
    let tar = helper(files.user.as_deref(), &["tar", "-x", "-o", "-f", "-", "-C", &target]);
    let process = files.envd.start(Launch { stdin: true, ..tar }).await?;
    let pid = process.pid;

    let (mut archive, writer) = tokio::io::duplex(CHUNK);
    let writer = SyncIoBridge::new(writer);
    let packing = tokio::task::spawn_blocking(move || contents.write(std::io::BufWriter::with_capacity(CHUNK, writer)));
    let feeding = async move {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK);
            if archive.read_buf(&mut chunk).await? == 0 {
                packing.await.expect("packing does not panic")?;
                return Ok(());
            }
            files.envd.send_input(pid, false, &chunk).await?;
        }
    };
    let feeding = async {
        let fed: Result<()> = feeding.await;
        // The input is closed after a failure too, or tar would wait forever. The call fails if tar has already ended.
        let _ = files.envd.close_stdin(pid).await;
        fed
    };
    match tokio::join!(feeding, drain("tar", process, sink())) {
        // The guest refuses input once tar has exited, and in that case tar's status is the better error.
        (Ok(()), unpacked) | (Err(Error::Refused { .. }), unpacked @ Err(_)) => unpacked,
        (failed, _) => failed,
    }
}
