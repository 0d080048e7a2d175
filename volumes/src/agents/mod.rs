//! The server's side of [`aenv_proto::volume`].

mod requests;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_proto::volume::{CONNECTIONS, Call, Lengths, MAX_MOUNTS, Reply, Request};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::clients::{Guest, Mount};
use crate::inode::Kind;
use crate::replies::ReplyKey;
use crate::tree::Tree;
use crate::{Error, Result, Volume};

/// The current connections and sessions of a running guest's agent. An id of zero means that there is none.
#[derive(Default)]
pub struct Sessions {
    /// The id of the newest connection with each number.
    connections: [AtomicU64; CONNECTIONS as usize],
    /// The id of each mount's session.
    mounts: [AtomicU64; MAX_MOUNTS as usize],
}

impl Sessions {
    /// Ends all sessions, so that each mount has to join again.
    pub fn end(&self) {
        self.mounts.iter().for_each(|session| session.store(0, Ordering::Relaxed));
    }
}

struct Connection {
    guest: Arc<Guest>,
    number: u8,
    id: u64,
}

/// Serves one connection of an agent, whose greeting has already been read.
pub async fn serve(
    guest: Arc<Guest>,
    mut input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let connection = Arc::new(Connection::new(guest, input.read_u8().await?).ok_or(ErrorKind::InvalidData)?);
    output.write_u64(rand::random()).await?;
    loop {
        let mut lengths = [0; Lengths::BYTES];
        input.read_exact(&mut lengths).await?;
        let lengths = Lengths::from_bytes(lengths).ok_or(ErrorKind::InvalidData)?;
        let mut frame = vec![0; lengths.message + lengths.data];
        input.read_exact(&mut frame).await?;
        let worker = connection.guest.volumes.workers.clone().acquire_owned().await.map_err(io::Error::other)?;
        let connection = connection.clone();
        let answer = tokio::task::spawn_blocking(move || {
            let (_worker, (message, data)) = (worker, frame.split_at(lengths.message));
            let (reply, data) = connection.answer(&postcard::from_bytes(message).ok()?, data)?;
            let message = encode(&reply).ok()?;
            Some([&Lengths { message: message.len(), data: data.len() }.to_bytes()[..], &message, &data].concat())
        });
        output.write_all(&answer.await?.ok_or(ErrorKind::InvalidData)?).await?;
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(postcard::to_extend(value, Vec::new()).map_err(io::Error::other)?)
}

impl Connection {
    fn new(guest: Arc<Guest>, number: u8) -> Option<Self> {
        let id = rand::random_range(1..=u64::MAX);
        guest.agent.connections.get(usize::from(number))?.store(id, Ordering::Relaxed);
        Some(Self { guest, number, id })
    }

    /// Returns the reply and its data, or `None` if a newer connection has replaced this one. In that case the agent
    /// has resent the call on the new connection, and a later reply may already have overwritten the stored one.
    fn answer(&self, call: &Call, data: &[u8]) -> Option<(Reply, Vec<u8>)> {
        let mut read = Vec::new();
        match self.perform(call, data, &mut read) {
            Ok(reply) => Some((reply, read)),
            Err(Error::Superseded) => None,
            Err(error) => Some((Reply::Failed(self.guest.report(call.volume.as_bytes(), &error)), Vec::new())),
        }
    }

    fn perform(&self, call: &Call, data: &[u8], read: &mut Vec<u8>) -> Result<Reply> {
        let (guest, request) = (&self.guest, &call.request);
        let volume = guest.volume(call.volume.as_bytes())?;
        let mount = Mount { client: guest.client.clone(), number: call.mount };
        let session = guest.agent.mounts.get(usize::from(call.mount)).ok_or(Error::Invalid("no such mount"))?;
        if let Request::Join { open, locked } = request {
            let new = rand::random_range(1..=u64::MAX);
            let lost = self.with(&volume, false, |tree| {
                tree.note_all_open(&mount, open)?;
                let lost = tree.confirm_locks(&mount, locked)?;
                // This happens within the transaction, so that no lock is taken away between the two steps.
                session.store(new, Ordering::Relaxed);
                Ok(lost)
            })?;
            return Ok(Reply::Joined { session: new, lost });
        }
        if call.session == 0 || call.session != session.load(Ordering::Relaxed) {
            return Ok(Reply::NotJoined);
        }
        // This is a separate transaction, so that a failure of the request does not undo it.
        if !call.closed.is_empty() {
            self.with(&volume, false, |tree| call.closed.iter().try_for_each(|&file| tree.note_closed(&mount, file)))?;
        }
        let changes = requests::changes(request);
        let reply = self.with(&volume, changes, |tree| {
            let mut act = || requests::perform(tree, &mount, request, data, read);
            let reply = if changes { self.once(tree, call, act)? } else { act()? };
            if let (Some(handle), Reply::Attributes(found)) = (requests::opens(request), &reply) {
                let inode = tree.inode(found.inode)?;
                if inode.kind == Kind::File {
                    tree.note_open(&mount, &inode, handle)?;
                }
            }
            Ok(reply)
        })?;
        match *request {
            Request::Sync { inode } | Request::Write { inode, sync: true, .. } => volume.sync_file(inode)?,
            Request::SyncAll => volume.sync_changes()?,
            _ => {}
        }
        Ok(reply)
    }

    fn with<T>(&self, volume: &Arc<Volume>, changes: bool, work: impl FnOnce(&Tree) -> Result<T>) -> Result<T> {
        self.guest.with(volume, changes, |tree| {
            let newest = self.guest.agent.connections[usize::from(self.number)].load(Ordering::Relaxed);
            if newest == self.id { work(tree) } else { Err(Error::Superseded) }
        })
    }

    /// Makes a change, unless this call is a retransmission of one that already made it.
    fn once(&self, tree: &Tree, call: &Call, change: impl FnOnce() -> Result<Reply>) -> Result<Reply> {
        let call = encode(&(call.number, &call.request))?;
        let reply_key = ReplyKey { client: &self.guest.client, slot: self.number.into(), call: &call };
        if let Some(reply) = tree.recall(&reply_key)? {
            return Ok(postcard::from_bytes(&reply).map_err(io::Error::other)?);
        }
        let reply = change()?;
        tree.remember(&reply_key, &encode(&reply)?)?;
        Ok(reply)
    }
}
