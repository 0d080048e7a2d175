//! One mount, and its session with the node.
//!
//! The server ends the session whenever the guest may have missed something: at a pause, a stop, a fork, a rollback or its own
//! restart. It then refuses every call until the mount has joined again and so learnt which locks it has lost.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use aenv_proto::volume::{Attributes, Call, OpenFile, Reply, Request};
use rustix::io::{Errno, Result};

use super::coalescing::WriteBuffer;
use super::connections::{Connection, Connections};
use super::files::Files;
use super::fuse::{Device, DeviceNumber};
use super::locking::Locks;
use super::walks::Walks;
use crate::sandbox::lock;

pub struct Mount {
    volume: String,
    pub number: u8,
    pub device: Device,
    connections: Arc<Connections>,
    /// The guest no longer has the volume, and every call fails.
    withdrawn: AtomicBool,
    /// This is never held during a call, nor while the kernel is notified.
    state: Mutex<State>,
    joining: Mutex<()>,
    /// This is held from planning a change of locks until the server has it.
    pub changing_locks: Mutex<()>,
    /// This waits on the mutex of `state`.
    pub locks_changed: Condvar,
    pub write_buffer: WriteBuffer,
}

#[derive(Default)]
pub struct State {
    /// The current session, or zero while there is none.
    pub session: u64,
    pub files: Files,
    pub locks: Locks,
    pub walks: Walks,
}

/// The origin of a request, as far as a lost lock may forbid it.
#[derive(Clone, Copy, Default)]
pub struct Requester {
    /// The open file that it uses.
    pub file: Option<OpenFile>,
    /// The thread, if the request changes the volume.
    pub writer: Option<u32>,
}

pub struct Answer {
    pub reply: Reply,
    pub data: Vec<u8>,
    pub session: u64,
}

impl Answer {
    pub fn attributes(&self) -> Result<Attributes> {
        if let Reply::Attributes(attributes) = self.reply { Ok(attributes) } else { Err(Errno::PROTO) }
    }
}

impl Mount {
    pub fn new(volume: String, number: u8, device: Device, connections: Arc<Connections>) -> Self {
        let (withdrawn, state, joining, changing_locks, locks_changed, write_buffer) = Default::default();
        Self {
            volume,
            number,
            device,
            connections,
            withdrawn,
            state,
            joining,
            changing_locks,
            locks_changed,
            write_buffer,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn withdraw(&self) {
        self.withdrawn.store(true, Ordering::Relaxed);
    }

    /// The device's number may have gone to another file system since this one ended.
    pub fn is_among(&self, mounted: &[DeviceNumber]) -> bool {
        !self.withdrawn.load(Ordering::Relaxed) && mounted.contains(&self.device.number)
    }

    /// After a restore, tells the server at once what the guest has open.
    pub fn rejoin(&self) {
        if self.state().files.any_open() {
            // The next call tries again.
            let _ = self.call(Request::Nothing);
        }
    }

    pub fn call(&self, request: Request) -> Result<Answer> {
        self.call_for(Requester::default(), request, &[])
    }

    pub fn call_for(&self, requester: Requester, request: Request, data: &[u8]) -> Result<Answer> {
        let answer = self.call_with(data, || self.check_lost_locks(requester).map(|()| request.clone()));
        if requester.writer.is_some() {
            self.state().walks.note_change();
        }
        answer
    }

    /// Sends a call, and rebuilds it with `request` for each session in which it tries. By then, the mount knows which
    /// locks it has lost in that session.
    pub fn call_with(&self, data: &[u8], request: impl FnMut() -> Result<Request>) -> Result<Answer> {
        self.flush_buffered();
        self.exchange(data, request)
    }

    /// Like [`Self::call_with`], but ahead of any buffered writes.
    pub fn exchange(&self, data: &[u8], mut request: impl FnMut() -> Result<Request>) -> Result<Answer> {
        // The server recognizes a retransmission by the numbers of the call and of its connection, so both must stay
        // the same.
        self.connections.with(|connection| {
            let mut call = self.draft(Request::Nothing);
            loop {
                (call.session, call.request) = (self.session(connection)?, request()?);
                call.closed = self.state().files.take_closed();
                match connection.exchange(&mut call, data, &self.withdrawn)? {
                    (Reply::NotJoined, _) => {
                        let mut state = self.state();
                        state.files.put_closed(&call.closed);
                        if state.session == call.session {
                            state.session = 0;
                        }
                    }
                    (Reply::Failed(number), _) => {
                        if number == libc::ESTALE {
                            self.state().files.note_stale();
                        }
                        return Err(Errno::from_raw_os_error(number));
                    }
                    (reply, data) => return Ok(Answer { reply, data, session: call.session }),
                }
            }
        })
    }

    fn draft(&self, request: Request) -> Call {
        Call { number: 0, volume: self.volume.clone(), mount: self.number, session: 0, closed: Vec::new(), request }
    }

    /// Returns the current session, and joins first if there is none.
    fn session(&self, connection: &mut Connection) -> Result<u64> {
        let _one_at_a_time = lock(&self.joining);
        let state = self.state();
        if state.session != 0 {
            return Ok(state.session);
        }
        let mut call = self.draft(Request::Join { open: state.files.all_open(), locked: state.locks.locked_inodes() });
        drop(state);
        match connection.exchange(&mut call, &[], &self.withdrawn)?.0 {
            Reply::Joined { session, lost } => {
                let state = &mut *self.state();
                lost.into_iter().for_each(|inode| state.locks.lose(inode, state.files.newest_handle()));
                state.session = session;
                Ok(session)
            }
            Reply::Failed(number) => Err(Errno::from_raw_os_error(number)),
            _ => Err(Errno::PROTO),
        }
    }
}
