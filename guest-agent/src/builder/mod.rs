//! A builder guest's control port. Images are unpacked here so that the host never parses what a user supplied.

mod layer;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_proto::guest::CONTROL_PORT;
use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::TryStreamExt;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::{Context, OsError, blocking};
use crate::machine::{ROOT_DISK, run_tool};
use crate::sandbox::lock;
use crate::server::{Peers, Port};

const MOUNT_POINT: &str = "/newroot";
const READ_BUFFER_BYTES: usize = 1 << 20;

/// Held by the blocking work itself, which outlives a request that the host abandons.
static DISK: Mutex<()> = Mutex::new(());

type Answer = Result<StatusCode, (StatusCode, String)>;

pub async fn serve() -> Result<(), OsError> {
    let router = Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/format", post(async || on_disk(format).await))
        .route("/layer", post(receive_layer));
    Port::bind(CONTROL_PORT, Peers::Host, Arc::default()).await?.serve_http(router).await;
    Ok(())
}

async fn on_disk(work: impl FnOnce() -> Result<(), OsError> + Send + 'static) -> Answer {
    let done = blocking(|| {
        let _disk = lock(&DISK);
        work()?;
        File::open(ROOT_DISK).and_then(|disk| disk.sync_all()).context("flush the root disk")
    });
    done.await.map(|()| StatusCode::NO_CONTENT).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// A new disk reads as zeros. Saying so keeps the inode tables and the journal out of the image's first layer.
fn format() -> Result<(), OsError> {
    let extended = "assume_storage_prezeroed=1,nodiscard";
    run_tool("/sbin/mke2fs", &["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-E", extended, ROOT_DISK])
}

async fn receive_layer(body: Body) -> Answer {
    let stream = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
    on_disk(|| {
        let mut archive = BufReader::with_capacity(READ_BUFFER_BYTES, stream);
        let applied = apply_to_disk(&mut archive);
        // Archives end in padding. After a failure too, the host hears the reason only if it can finish sending.
        let drained = io::copy(&mut archive, &mut io::sink()).context("receive the layer");
        applied.and(drained.map(drop))
    })
    .await
}

fn apply_to_disk(archive: impl Read + Send) -> Result<(), OsError> {
    rustix::mount::mount(ROOT_DISK, MOUNT_POINT, "ext4", MountFlags::NOATIME | MountFlags::NODEV, c"nodiscard")
        .context("mount the root disk")?;
    // Unmounting does not report a failed write, but `syncfs` does.
    let applied = apply_confined(Path::new(MOUNT_POINT), archive).and_then(|()| {
        File::open(MOUNT_POINT).and_then(|root| Ok(rustix::fs::syncfs(root)?)).context("write the layer out")
    });
    applied.and(rustix::mount::unmount(MOUNT_POINT, UnmountFlags::empty()).context("unmount the root disk"))
}

/// Works on a thread whose root is `root`, so an image's links mean what they will mean in a sandbox.
fn apply_confined(root: &Path, archive: impl Read + Send) -> Result<(), OsError> {
    let confined = || {
        // SAFETY: only the root, working directory and umask become private. Descriptors stay shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.context("give the thread a root of its own")?;
        std::os::unix::fs::chroot(root)
            .and_then(|()| std::env::set_current_dir("/"))
            .context(format_args!("change root to {}", root.display()))?;
        layer::apply(Path::new("/"), archive)
    };
    // Joining waits for the thread to exit, but the kernel may drop its root a moment later and keep the mount busy.
    // So the thread steps back out first.
    let outside = File::open("/").context("open the root folder")?;
    let confined_then_released = || {
        let applied = confined();
        let released = rustix::process::fchdir(&outside).and_then(|()| rustix::process::chroot("."));
        applied.and(released.context("leave the image's root"))
    };
    std::thread::scope(|scope| scope.spawn(confined_then_released).join())
        .unwrap_or_else(|_| Err(io::Error::other("the unpacker panicked")).context("apply the layer"))
}
