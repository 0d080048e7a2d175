//! Saves round trips in the walk along a path.
//!
//! The kernel begins a walk by asking for the attributes of its first directory, and then looks up each name in turn.
//! Along with those attributes the agent asks for the directories below that were used last. It answers the same walk's
//! lookups from them, so nothing is older than the system call that needs it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use aenv_proto::volume::{Attributes, Name, Reply, Request};
use rustix::io::{Errno, Result};

use super::mount::{Mount, Requester};

const RECENT_DIRECTORIES: usize = 8;
/// A thread's next request after this long is not part of the same walk.
const MAX_STEP: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct Walks {
    /// The recently used directories with their inodes, newest first.
    recent: VecDeque<(Name, u64)>,
    /// Only the latest walk gets prefetched answers.
    current: Option<Walk>,
    /// How many changes this guest has made. No answer from before one is used after it.
    changes: u64,
}

struct Walk {
    thread: u32,
    at: u64,
    last_step: Instant,
    ahead: Vec<(Name, Attributes)>,
}

impl Walks {
    pub fn note_change(&mut self) {
        (self.current, self.changes) = (None, self.changes + 1);
    }

    pub fn note_lookup(&mut self, name: Name, found: &Attributes) {
        if found.mode & libc::S_IFMT == libc::S_IFDIR {
            self.recent.retain(|(known, inode)| *known != name && *inode != found.inode);
            self.recent.truncate(RECENT_DIRECTORIES - 1);
            self.recent.push_front((name, found.inode));
        }
    }

    /// Returns what the name leads to, if it is the next step of the current walk and was fetched for it.
    pub fn step(&mut self, thread: u32, name: &Name) -> Option<Attributes> {
        let mut walk = self.current.take_if(|walk| walk.thread == thread)?;
        let is_next = walk.at == name.parent && walk.last_step.elapsed() < MAX_STEP;
        let &(_, found) = walk.ahead.iter().find(|(known, _)| is_next && known == name)?;
        (walk.at, walk.last_step) = (found.inode, Instant::now());
        self.current = Some(walk);
        Some(found)
    }

    fn below(&self, top: u64) -> Vec<Name> {
        let (mut names, mut pending) = (Vec::new(), vec![top]);
        while let Some(parent) = pending.pop().filter(|_| names.len() < RECENT_DIRECTORIES) {
            for (name, inode) in self.recent.iter().filter(|(name, _)| name.parent == parent) {
                names.push(name.clone());
                pending.push(*inode);
            }
        }
        names
    }
}

impl Mount {
    /// Fetches attributes for a request that may begin a walk, and prefetches the directories below.
    pub fn attributes(&self, requester: Requester, thread: u32, inode: u64) -> Result<Attributes> {
        let (names, changes) = {
            let walks = &self.state().walks;
            (walks.below(inode), walks.changes)
        };
        let reply = self.call_for(requester, Request::Attributes { inode, names: names.clone() }, &[])?.reply;
        let Reply::Found(attributes, found) = reply else { return Err(Errno::PROTO) };
        let walks = &mut self.state().walks;
        if walks.changes == changes && !names.is_empty() {
            let ahead = names.into_iter().zip(found).filter_map(|(name, found)| Some((name, found?))).collect();
            walks.current = Some(Walk { thread, at: inode, last_step: Instant::now(), ahead });
        }
        Ok(attributes)
    }
}
