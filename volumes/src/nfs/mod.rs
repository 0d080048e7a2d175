//! NFS 3 and its mount protocol (RFC 1813), for the guests in snapshots that the first release took.
//!
//! A file handle consists of a volume's id and an inode's number. A guest therefore only has to reconnect after a
//! restart of the server, a pause or a fork.

mod calls;
mod procedures;
mod replies;
mod rpc;
#[cfg(test)]
mod tests;
mod xdr;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::Guest;

/// The most that one call reads or writes.
const MAX_TRANSFER_BYTES: u32 = 512 << 10;
const MAX_CALL_BYTES: usize = MAX_TRANSFER_BYTES as usize + 4096;
/// A connection is not read while this many replies are being made or wait to be sent, which bounds its memory.
const CALLS_PER_CONNECTION: usize = 8;
const LAST_FRAGMENT: u32 = 1 << 31;

pub struct Server {
    /// This differs for each run of the server, which tells clients to resend what they have not committed.
    write_verifier: u64,
    connections: Mutex<HashSet<i64>>,
}

impl Server {
    pub fn new() -> Self {
        Self { write_verifier: rand::random(), connections: Mutex::default() }
    }
}

struct Connection {
    id: i64,
    guest: Arc<Guest>,
}

impl Connection {
    fn new(guest: Arc<Guest>) -> Self {
        let id = rand::random();
        guest.volumes.nfs.connections.lock().insert(id);
        Self { id, guest }
    }

    fn server(&self) -> &Server {
        &self.guest.volumes.nfs
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server().connections.lock().remove(&self.id);
    }
}

/// Serves each of the guest's volumes as the export `/<id>`, until it hangs up or sends something other than a call.
pub async fn serve(guest: Arc<Guest>, mut input: impl AsyncRead + Unpin, mut output: impl AsyncWrite + Unpin) {
    let workers = guest.volumes.workers.clone();
    let connection = Arc::new(Connection::new(guest));
    let (replies, mut ready) = mpsc::channel(CALLS_PER_CONNECTION);
    let receive = async move {
        while let Ok(place) = replies.clone().reserve_owned().await
            && let Ok(call) = read_record(&mut input).await
            && let Ok(worker) = workers.clone().acquire_owned().await
        {
            let connection = connection.clone();
            tokio::task::spawn_blocking(move || {
                place.send(connection.answer(&call));
                drop(worker);
            });
        }
    };
    let send = async {
        while let Some(Some(reply)) = ready.recv().await
            && output.write_all(&reply).await.is_ok()
        {}
    };
    tokio::pin!(send);
    tokio::select! {
        () = receive => {}
        () = &mut send => return,
    }
    send.await;
}

async fn read_record(input: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    loop {
        let mark = input.read_u32().await?;
        let (start, length) = (record.len(), (mark & !LAST_FRAGMENT) as usize);
        if mark == 0 || start + length > MAX_CALL_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        record.reserve(length);
        if input.take(length as u64).read_to_end(&mut record).await? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if mark & LAST_FRAGMENT != 0 {
            return Ok(record);
        }
    }
}
