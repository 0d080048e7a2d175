//! The daemon's interface to the server: two gRPC services, and a socket that hands out descriptors.

mod daemon;
mod dial;
mod socket;
mod status;
pub mod supply;

use std::sync::Arc;

use aenv_proto::daemon::daemon_server::DaemonServer;
use aenv_proto::daemon::{DIAL_SOCKET, GRPC_SOCKET};
use aenv_service::tasks;
use futures_util::StreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use self::daemon::Service;
use self::socket::listen;
use crate::error::{Context, Error, Result};
use crate::vm::VmManager;

/// Only the server can connect, so nothing limits its calls. It keeps one open for every VM, and cancels one with every
/// start. By default, 20 cancelled calls that the daemon has not looked at yet would close the connection.
fn grpc_server() -> tonic::transport::Server {
    tonic::transport::Server::builder()
        .max_concurrent_streams(u32::MAX >> 1)
        .http2_max_pending_accept_reset_streams(Some(usize::MAX))
}

/// Serves until SIGTERM or SIGINT.
pub async fn run(manager: Arc<VmManager>, listening: oneshot::Sender<()>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context(|| "catch SIGTERM")?;
    let listen = |name| listen(&manager.context.folders, manager.server_uid, name);
    let dials = listen(DIAL_SOCKET)?.for_each(|stream| {
        tasks::spawn_background("dial", dial::answer(manager.clone(), stream));
        std::future::ready(())
    });
    // A list of blobs is as long as the store is large.
    let service = DaemonServer::new(Service(manager.clone())).max_decoding_message_size(usize::MAX);
    let grpc = grpc_server().serve_with_incoming(service, listen(GRPC_SOCKET)?.map(Ok::<_, Error>));
    tracing::info!("serving in {}", manager.context.folders.run_dir.display());
    let _ = listening.send(());
    tokio::select! {
        outcome = grpc => outcome.map_err(std::io::Error::other).context(|| "serve gRPC"),
        () = dials => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = tokio::signal::ctrl_c() => Ok(()),
    }
}
