//! A guest in standby has touched no disk, and waits for the host to give it a role.

use std::fs;
use std::sync::Arc;

use aenv_proto::guest::{CONTROL_PORT, Role, Wake};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};
use rustix::mm::{MapFlags, ProtFlags};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::connections::Connection;
use crate::control::ControlError;
use crate::error::{Context, OsError};
use crate::server::{self, Peers, Port};
use crate::system;

/// How much free memory the agent zeroes. A woken guest uses this part first, and zeroing the rest would mean touching
/// all of it.
const SCRUBBED_BYTES: u64 = 48 << 20;

struct WakeRequest {
    role: Role,
    port_closed: oneshot::Sender<()>,
    answered: CancellationToken,
}

/// Returns once the answer to `/wake` has gone out.
pub async fn wait() -> Result<Role, OsError> {
    // The search for a partition table has read each disk's first block.
    fs::write("/proc/sys/vm/drop_caches", "3").context("drop the caches")?;
    scrub_freed_memory()?;

    let port = Port::bind(CONTROL_PORT, Peers::Host, Arc::default())?;
    let (sender, mut wakes) = mpsc::unbounded_channel::<WakeRequest>();
    let woken = loop {
        let (stream, connection) = tokio::select! {
            Some(woken) = wakes.recv() => break woken,
            accepted = port.accept() => accepted,
        };
        let ended = CancellationToken::new();
        let router = Router::new()
            .route("/health", get(StatusCode::NO_CONTENT))
            .route("/wake", post(wake))
            .with_state((sender.clone(), ended.clone()));
        tokio::spawn(async move {
            let _ends = ended.drop_guard();
            server::serve_connection(stream, connection, router).await;
        });
    };
    // The port is closed first, because the host polls it next and must not mistake this listener for the new role's.
    drop(port);
    let _ = woken.port_closed.send(());
    woken.answered.cancelled().await;
    Ok(woken.role)
}

async fn wake(
    State((wakes, answered)): State<(mpsc::UnboundedSender<WakeRequest>, CancellationToken)>,
    Extension(connection): Extension<Connection>,
    body: Bytes,
) -> Result<impl IntoResponse, ControlError> {
    let wake: Wake = serde_json::from_slice(&body)?;
    system::set_clock(wake.clock)?;
    system::reseed(wake.entropy)?;
    connection.end_older();
    let (port_closed, closed) = oneshot::channel();
    let _ = wakes.send(WakeRequest { role: wake.role, port_closed, answered });
    let _ = closed.await;
    Ok((StatusCode::NO_CONTENT, [(header::CONNECTION, "close")]))
}

/// Zeroes the most recently freed pages, which the kernel allocates first. A snapshot neither stores nor fetches pages
/// of zeros.
fn scrub_freed_memory() -> Result<(), OsError> {
    let memory = rustix::system::sysinfo();
    let length = SCRUBBED_BYTES.min(memory.freeram * u64::from(memory.mem_unit) / 2) as usize;
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::POPULATE);
    // SAFETY: the mapping is new, and nothing refers to it when it is removed.
    unsafe {
        rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, access, flags)
            .and_then(|start| rustix::mm::munmap(start, length))
    }
    .context("zero freed memory")
}
