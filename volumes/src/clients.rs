//! Tracks the clients that use the volumes.
//!
//! A client is a guest with one unbroken history. The node names it, keeps the name across a pause, and gives a new one
//! at a fork or a rollback. Locks, stored replies and open files are kept under that name.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::TcpStream;

use crate::agents::Sessions;
use crate::tree::Tree;
use crate::{Error, Result, Volume, Volumes, agents, nfs};

/// A paused or stopped client keeps its locks for at least this long, so that a short pause loses no lock.
pub const LOCK_GRACE: Duration = Duration::from_secs(10);

/// A volume that a client may use.
#[derive(Clone)]
pub struct Grant {
    pub volume: String,
    pub writable: bool,
}

/// One of a client's mounts of a volume.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mount {
    pub client: Arc<str>,
    pub number: u8,
}

struct ClientState {
    /// The sessions of the client's [`Guest`], if it has one.
    sessions: Option<Arc<Sessions>>,
    /// When the client was paused or stopped.
    away_since: Option<Instant>,
}

impl ClientState {
    fn is_of(&self, guest: &Guest) -> bool {
        self.sessions.as_ref().is_some_and(|sessions| Arc::ptr_eq(sessions, &guest.agent))
    }
}

/// The clients that have not ended.
pub struct Clients(Mutex<HashMap<String, ClientState>>);

impl Clients {
    pub fn new(names: impl IntoIterator<Item = String>) -> Self {
        let away = || ClientState { sessions: None, away_since: Some(Instant::now()) };
        Self(Mutex::new(names.into_iter().map(|name| (name, away())).collect()))
    }

    pub fn has(&self, client: &str) -> bool {
        self.0.lock().contains_key(client)
    }

    pub fn keeps_locks(&self, client: &str) -> bool {
        self.0
            .lock()
            .get(client)
            .is_some_and(|presence| presence.away_since.is_none_or(|then| then.elapsed() < LOCK_GRACE))
    }

    #[cfg(test)]
    pub fn let_grace_pass(&self) {
        for presence in self.0.lock().values_mut() {
            if let Some(then) = &mut presence.away_since {
                *then -= LOCK_GRACE;
            }
        }
    }
}

/// A running client. Once this is dropped, the client counts as paused.
pub struct Guest {
    pub(crate) client: Arc<str>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) agent: Arc<Sessions>,
    /// A guest can repeat a failing call without end, so only its first failure is logged.
    pub(crate) has_logged: AtomicBool,
}

impl Volumes {
    /// Starts serving a client. A former [`Guest`] of the same client is no longer served.
    pub fn admit(self: &Arc<Self>, client: &str, grants: Vec<Grant>) -> Arc<Guest> {
        let (agent, has_logged): (Arc<Sessions>, _) = Default::default();
        self.clients
            .0
            .lock()
            .insert(client.to_owned(), ClientState { sessions: Some(agent.clone()), away_since: None });
        Arc::new(Guest { client: client.into(), volumes: self.clone(), grants, agent, has_logged })
    }

    /// Records whether a guest is stopped. A stopped guest keeps its connections, but can lose its locks as a paused
    /// one can. Call this before the guest continues, so that its next call tells it which locks it has lost.
    pub fn set_stopped(&self, client: &str, is_stopped: bool) {
        let mut clients = self.clients.0.lock();
        let Some(ClientState { sessions: Some(sessions), away_since }) = clients.get_mut(client) else { return };
        if is_stopped {
            away_since.get_or_insert_with(Instant::now);
        } else if away_since.take().is_some() {
            sessions.end();
        }
    }

    /// Ends a client, and frees what it had locked or open in those volumes.
    pub fn forget(&self, client: &str, volumes: &[String]) {
        self.clients.0.lock().remove(client);
        for volume in volumes.iter().filter_map(|id| self.volume(id).ok()) {
            // The client's locks no longer block anybody, and the next server clears what is left here.
            if let Err(error) = volume.with(|tree| tree.forget(client)) {
                tracing::warn!("volume {} still has records of {client}: {error}", volume.info().id);
            }
        }
    }
}

impl Guest {
    /// Serves one connection until the guest hangs up or breaks the protocol. Agents of the first release speak NFS.
    pub async fn serve(self: Arc<Self>, mut stream: TcpStream) {
        // This fails only on a closed connection, which the first read notices too.
        let _ = stream.set_nodelay(true);
        let (input, output) = stream.split();
        let (mut input, mut start) = (BufReader::new(input), [0; 4]);
        match input.read_exact(&mut start).await {
            Ok(_) if start == aenv_proto::volume::GREETING => drop(agents::serve(self, input, output).await),
            Ok(_) => nfs::serve(self, start.chain(input), output).await,
            Err(_) => {}
        }
    }

    /// Finds a volume. One that the guest has not been granted looks like one that does not exist.
    pub(crate) fn volume(&self, id: &[u8]) -> Result<Arc<Volume>> {
        let grant = self.grants.iter().find(|grant| grant.volume.as_bytes() == id);
        self.volumes.volume(&grant.ok_or(Error::Stale)?.volume)
    }

    pub(crate) fn may_write(&self, volume: &Volume) -> bool {
        self.grants.iter().any(|grant| grant.writable && grant.volume == volume.info().id)
    }

    /// Runs one call as a transaction. The call may have waited for the volume while its client continued elsewhere.
    pub(crate) fn with<T>(
        &self,
        volume: &Arc<Volume>,
        changes: bool,
        work: impl FnOnce(&Tree) -> Result<T>,
    ) -> Result<T> {
        if changes && !self.may_write(volume) {
            return Err(Error::ReadOnly);
        }
        let value = volume.with(|tree| if self.is_current() { work(tree) } else { Err(Error::Superseded) })?;
        if changes {
            volume.sync_later();
        }
        Ok(value)
    }

    fn is_current(&self) -> bool {
        self.volumes.clients.0.lock().get(&*self.client).is_some_and(|presence| presence.is_of(self))
    }

    /// The error's number on Linux.
    pub(crate) fn report(&self, volume: &[u8], error: &Error) -> i32 {
        let number = error.number();
        if number == libc::EIO && !self.has_logged.swap(true, Ordering::Relaxed) {
            tracing::error!("volume {}: {error}", String::from_utf8_lossy(volume));
        }
        number
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let mut clients = self.volumes.clients.0.lock();
        if let Some(presence) = clients.get_mut(&*self.client).filter(|presence| presence.is_of(self)) {
            presence.sessions = None;
            presence.away_since.get_or_insert_with(Instant::now);
        }
        drop(clients);
        self.grants.iter().for_each(|grant| self.volumes.sync_soon(&grant.volume));
    }
}

impl Tree<'_> {
    pub fn forget(&self, client: &str) -> Result<()> {
        self.execute("DELETE FROM replies WHERE client = ?", [client])?;
        self.execute("DELETE FROM locks WHERE client = ?", [client])?;
        self.close_all_of(client)
    }

    /// Clears the state of clients that ended while no server was running.
    pub fn forget_ended(&self) -> Result<()> {
        let sql = "SELECT client FROM replies UNION SELECT client FROM locks UNION SELECT client FROM orphans";
        let known: Vec<String> = self.rows(sql, [], |row| row.get(0))?;
        known.iter().filter(|client| !self.volume.clients.has(client)).try_for_each(|client| self.forget(client))
    }
}
