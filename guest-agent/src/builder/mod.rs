//! A builder guest's control port. Images are unpacked and files are copied here, so that the host never parses what a user supplied.

mod copy;
mod edit;
mod layer;
mod pattern;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod umoci_tests;
mod walk;

use std::fs::File;
use std::io::{BufRead, ErrorKind, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_proto::guest::{CONTROL_PORT, LayerOutcome};
use axum::body::Body;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use rustix::mount::{MountFlags, UnmountFlags};

use crate::archive::Received;
use crate::control::ControlError;
use crate::disk::{self, ROOT_DISK};
use crate::error::{Context, OsError, blocking};
use crate::sandbox::lock;
use crate::server::{Peers, Port};
use crate::system::run_tool;

const MOUNT_POINT: &str = "/newroot";
/// The disk is mounted without a journal. A disk whose conversion fails is discarded, so a journal would only slow the
/// work and enlarge each layer.
const MOUNT_OPTIONS: &str = "noload,dioread_lock";

/// The blocking work itself holds this lock, because it outlives a request that the host abandons.
static DISK: Mutex<()> = Mutex::new(());

const MAX_EDIT_BYTES: u64 = 4 << 20;
/// Writes fail a little before the last block is taken.
const FULL_BELOW_PERCENT: u64 = 10;

pub async fn serve() -> Result<(), OsError> {
    let router = Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/format", post(async || on_disk(format).await.map(|()| StatusCode::NO_CONTENT)))
        .route("/layer", post(receive_layer))
        .route("/edit", post(receive_edit));
    Port::bind(CONTROL_PORT, Peers::Host, Arc::default())?.serve_http(router).await;
    Ok(())
}

async fn on_disk<T: Send + 'static, E: Into<ControlError>>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, ControlError> {
    blocking(|| {
        let _disk = lock(&DISK);
        let made = work().map_err(Into::into)?;
        File::open(ROOT_DISK).and_then(|disk| disk.sync_all()).context("flush the root disk")?;
        Ok(made)
    })
    .await
}

async fn receive_edit(body: Body) -> Result<StatusCode, ControlError> {
    let mut body = Received::new(body);
    let apply = |body: &mut Received| {
        let mut line = Vec::new();
        body.take(MAX_EDIT_BYTES).read_until(b'\n', &mut line).context("receive the request")?;
        edit::apply(serde_json::from_slice(&line)?, body)
    };
    on_disk(move || {
        let outcome = apply(&mut body);
        let drained = body.drain().context("receive the files");
        outcome.and_then(|()| Ok(drained.map(|()| StatusCode::NO_CONTENT)?))
    })
    .await
}

/// Formats the disk, and tells mke2fs that it already reads as zeros. That keeps the inode tables and the journal out
/// of the image's first layer.
fn format() -> Result<(), OsError> {
    let extended = "assume_storage_prezeroed=1,nodiscard";
    run_tool("/sbin/mke2fs", &["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-E", extended, ROOT_DISK])
}

async fn receive_layer(body: Body) -> Result<Json<LayerOutcome>, ControlError> {
    let mut archive = Received::new(body);
    on_disk(|| {
        let outcome = apply_to_disk(&mut archive);
        let drained = archive.drain().context("receive the layer");
        outcome.and_then(|outcome| drained.map(|()| Json(outcome)))
    })
    .await
}

fn apply_to_disk(archive: impl BufRead) -> Result<LayerOutcome, OsError> {
    let root = Path::new(MOUNT_POINT);
    disk::mount(ROOT_DISK, root, MountFlags::NODEV, MOUNT_OPTIONS).context("mount the root disk")?;
    // Unmounting does not report a failed write, but `syncfs` does.
    let applied = layer::apply(root, archive)
        .and_then(|()| File::open(root).and_then(|root| Ok(rustix::fs::syncfs(root)?)).context("write the layer out"));
    let outcome = outcome_of(applied, root);
    let unmounted = rustix::mount::unmount(root, UnmountFlags::empty()).context("unmount the root disk");
    outcome.and_then(|outcome| unmounted.map(|()| outcome))
}

/// ext4 also reports "no space" for limits that a larger disk would not lift, such as the limit on a file's attributes.
fn outcome_of(applied: Result<(), OsError>, root: &Path) -> Result<LayerOutcome, OsError> {
    let room = rustix::fs::statvfs(root).context("measure the root disk")?;
    let is_full = room.f_ffree == 0 || room.f_bavail * 100 < room.f_blocks * FULL_BELOW_PERCENT;
    let count = |inodes: u64| u32::try_from(inodes).unwrap_or(u32::MAX);
    match applied {
        Ok(()) => {
            Ok(LayerOutcome::Applied { inodes_used: count(room.f_files - room.f_ffree), inodes: count(room.f_files) })
        }
        Err(error) if is_full && error.source.kind() == ErrorKind::StorageFull => {
            let inodes = (room.f_ffree == 0).then(|| format!(", as it has inodes for only {} files", room.f_files));
            let cause = format!("{error}; the disk is full{}", inodes.unwrap_or_default());
            Ok(LayerOutcome::DiskFull(format!("{cause}, so ask for a larger disk (diskSizeMB), or for no size")))
        }
        Err(error) => Err(error),
    }
}
