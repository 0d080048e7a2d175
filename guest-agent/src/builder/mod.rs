//! A builder guest's control port. Images are unpacked here so that the host never parses what a user supplied.

mod layer;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod umoci_tests;

use std::fs::File;
use std::io::BufRead;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_proto::guest::CONTROL_PORT;
use axum::Router;
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::{get, post};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::archive::Received;
use crate::control::ControlError;
use crate::disk::{self, ROOT_DISK};
use crate::error::{Context, OsError, blocking};
use crate::machine::run_tool;
use crate::sandbox::lock;
use crate::server::{Peers, Port};

const MOUNT_POINT: &str = "/newroot";
/// A disk whose conversion fails is thrown away, so a journal would only slow the work and swell each layer.
const MOUNT_OPTIONS: &str = "noload,dioread_lock";

/// Held by the blocking work itself, which outlives a request that the host abandons.
static DISK: Mutex<()> = Mutex::new(());

type Answer = Result<StatusCode, ControlError>;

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
    done.await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A new disk reads as zeros. Saying so keeps the inode tables and the journal out of the image's first layer.
fn format() -> Result<(), OsError> {
    let extended = "assume_storage_prezeroed=1,nodiscard";
    run_tool("/sbin/mke2fs", &["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-E", extended, ROOT_DISK])
}

async fn receive_layer(body: Body) -> Answer {
    let mut archive = Received::new(body);
    on_disk(|| {
        let applied = apply_to_disk(&mut archive);
        applied.and(archive.drain().context("receive the layer"))
    })
    .await
}

fn apply_to_disk(archive: impl BufRead) -> Result<(), OsError> {
    let root = Path::new(MOUNT_POINT);
    disk::mount(ROOT_DISK, root, MountFlags::NODEV, MOUNT_OPTIONS).context("mount the root disk")?;
    // Unmounting does not report a failed write, but `syncfs` does.
    let applied = layer::apply(root, archive)
        .and_then(|()| File::open(root).and_then(|root| Ok(rustix::fs::syncfs(root)?)).context("write the layer out"));
    applied.and(rustix::mount::unmount(root, UnmountFlags::empty()).context("unmount the root disk"))
}
