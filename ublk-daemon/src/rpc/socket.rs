//! The daemon's Unix sockets, and the check of who may connect to them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::Duration;

use futures_util::Stream;
use tokio::net::{UnixListener, UnixStream};

use crate::error::{Context, Result, unless_absent};
use crate::settings::Folders;

/// Listens on a socket, and yields only the connections of the server's account and of root. The file's mode says the
/// same, but a mode can be loosened.
pub fn listen(folders: &Folders, server_uid: u32, name: &str) -> Result<impl Stream<Item = UnixStream> + use<>> {
    let path = folders.run_dir.join(name);
    let action = || format!("listen on {}", path.display());
    unless_absent(fs::remove_file(&path)).context(action)?;
    let listener = UnixListener::bind(&path).context(action)?;
    fs::set_permissions(&path, Permissions::from_mode(0o600)).context(action)?;
    chown(&path, Some(server_uid), None).context(action)?;
    Ok(futures_util::stream::unfold(listener, move |listener| async move {
        loop {
            match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream))) {
                Ok((uid, stream)) if uid == 0 || uid == server_uid => return Some((stream, listener)),
                Ok((uid, _)) => tracing::warn!("refused a connection from uid {uid}"),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }))
}
