//! NFS 3 and its mount protocol (RFC 1813), on one TCP connection that may use some of the volumes.
//!
//! A handle is a volume's id and an inode's number, and the server keeps nothing else about a client. So a guest goes on
//! after a restart of the server, a pause or a fork by connecting again. No replies are kept for repeated calls: the
//! children of a fork number their calls alike, and one must not be given another's success.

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
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc};

use crate::{Error, Result, Volume, Volumes};

/// The most that one call reads or writes.
const MAX_TRANSFER_BYTES: u32 = 512 << 10;
const MAX_CALL_BYTES: usize = MAX_TRANSFER_BYTES as usize + 4096;
/// A connection is not read while this many replies are being made or wait to be sent, which bounds its memory.
const CALLS_PER_CONNECTION: usize = 8;
/// Over all connections. Each takes one of the runtime's blocking threads, which the rest of the server needs too.
const CALLS_AT_WORK: usize = 64;
const LAST_FRAGMENT: u32 = 1 << 31;

pub struct Server {
    /// Differs from run to run, which tells clients to send again what they have not committed.
    write_verifier: u64,
    workers: Arc<Semaphore>,
    connections: Mutex<HashSet<i64>>,
}

impl Server {
    pub fn new() -> Self {
        let workers = Arc::new(Semaphore::new(CALLS_AT_WORK));
        Self { write_verifier: rand::random(), workers, connections: Mutex::default() }
    }
}

struct Connection {
    id: i64,
    volumes: Arc<Volumes>,
    allowed: Vec<String>,
    /// A guest can repeat a failing call without end, so only its first failure is logged.
    has_logged: AtomicBool,
}

impl Connection {
    fn new(volumes: Arc<Volumes>, allowed: Vec<String>) -> Self {
        let id = rand::random();
        volumes.nfs.connections.lock().insert(id);
        Self { id, volumes, allowed, has_logged: AtomicBool::new(false) }
    }

    /// One that is not allowed looks like one that does not exist.
    fn volume(&self, id: &[u8]) -> Result<Arc<Volume>> {
        self.volumes.volume(self.allowed.iter().find(|allowed| allowed.as_bytes() == id).ok_or(Error::Stale)?)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.volumes.nfs.connections.lock().remove(&self.id);
    }
}

impl Volumes {
    /// Serves the volumes with the ids `allowed`, each as the export `/<id>`, until the client hangs up or sends
    /// something other than a call.
    pub async fn serve(self: Arc<Self>, mut stream: TcpStream, allowed: Vec<String>) {
        let workers = self.nfs.workers.clone();
        let connection = Arc::new(Connection::new(self, allowed));
        // It fails only on a connection that is over, which the first read finds too.
        let _ = stream.set_nodelay(true);
        let (input, mut output) = stream.split();
        let (replies, mut ready) = mpsc::channel(CALLS_PER_CONNECTION);
        let receive = async move {
            let mut input = BufReader::new(input);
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
