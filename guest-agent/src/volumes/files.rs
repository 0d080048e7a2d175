//! Open files, and which of them the kernel may cache.
//!
//! A file that is open for writing bypasses the page cache, so each `write` touches only its own bytes.
//! One that is open for reading uses the cache, which the kernel checks at each `read`.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use aenv_proto::volume::{Attributes, Name, OpenFile, Request};
use rustix::io::Result;

use super::fuse::{self, Message};
use super::mapped::Originals;
use super::mount::{Mount, Requester};

/// How long the agent delays the report of a closed file, in the hope of sending it with another call.
const REPORT_DELAY: Duration = Duration::from_millis(200);
/// For this long after a stale handle, lookups keep the files that they find open. Each file also stays open for this
/// long.
const KEEP_FOUND: Duration = Duration::from_secs(2);
/// The limit on remembered versions of files that are not open. A forgotten file is read anew.
const MAX_VERSIONS: usize = 16_384;

#[derive(Default)]
pub struct Files {
    newest_handle: u64,
    open: BTreeSet<OpenFile>,
    /// The open files that can be mapped for writing.
    writable: BTreeSet<OpenFile>,
    /// The closed files that the server still considers open.
    closed: Vec<OpenFile>,
    /// The files that lookups have opened, oldest first.
    found: Vec<(OpenFile, Instant)>,
    last_stale: Option<Instant>,
    has_reporter: bool,
    versions: HashMap<u64, Version>,
    pub originals: Originals,
}

/// A version of a file. The kernel's cached pages of the file are no older than it.
#[derive(Clone, Copy)]
struct Version {
    ctime: i64,
    has_pages: bool,
}

fn has(files: &BTreeSet<OpenFile>, inode: u64) -> bool {
    files.range(OpenFile { inode, handle: 0 }..).next().is_some_and(|file| file.inode == inode)
}

impl Files {
    fn new_handle(&mut self) -> u64 {
        self.newest_handle += 1;
        self.newest_handle
    }

    pub fn newest_handle(&self) -> u64 {
        self.newest_handle
    }

    pub fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn all_open(&self) -> Vec<OpenFile> {
        self.open.iter().copied().collect()
    }

    pub fn is_writable(&self, inode: u64) -> bool {
        has(&self.writable, inode)
    }

    pub fn take_closed(&mut self) -> Vec<OpenFile> {
        std::mem::take(&mut self.closed)
    }

    pub fn put_closed(&mut self, files: &[OpenFile]) {
        self.closed.extend(files);
    }

    fn is_all_reported(&self) -> bool {
        self.closed.is_empty() && self.found.is_empty()
    }

    pub fn note_stale(&mut self) {
        self.last_stale = Some(Instant::now());
    }

    pub fn note_pages(&mut self, inode: u64) {
        self.versions.entry(inode).and_modify(|version| version.has_pages = true);
    }

    /// The open files that a process may have mapped pages of.
    pub fn with_pages(&self, writable_only: bool) -> Vec<u64> {
        let files = if writable_only { &self.writable } else { &self.open };
        let mut inodes: Vec<u64> = files.iter().map(|file| file.inode).collect();
        inodes.dedup();
        inodes.retain(|inode| self.versions.get(inode).is_some_and(|version| version.has_pages));
        inodes
    }

    /// Returns whether the cached pages are still valid. If not, the caller has the kernel drop them.
    pub fn confirm_version(&mut self, inode: u64, ctime: i64) -> bool {
        if self.versions.len() > MAX_VERSIONS + self.open.len() {
            self.versions.retain(|&inode, _| has(&self.open, inode));
        }
        let version = self.versions.entry(inode).or_insert(Version { ctime: i64::MIN, has_pages: false });
        std::mem::replace(&mut version.ctime, ctime) == ctime
    }

    pub fn close(&mut self, file: OpenFile) {
        self.open.remove(&file);
        self.closed.push(file);
        if self.writable.remove(&file) && !self.is_writable(file.inode) {
            self.originals.forget(file.inode);
        }
    }
}

impl Mount {
    /// Another guest can replace a file between its lookup and its use. The kernel then starts over, but only once, so
    /// after such a failure a lookup keeps what it finds from being deleted for a while.
    fn fetch(&self, name: Name) -> Result<Attributes> {
        let handle = {
            let files = &mut self.state().files;
            files.last_stale.is_some_and(|then| then.elapsed() < KEEP_FOUND).then(|| files.new_handle())
        };
        let found = self.call(Request::Lookup { name, handle })?.attributes()?;
        if let Some(handle) = handle.filter(|_| found.mode & libc::S_IFMT == libc::S_IFREG) {
            self.state().files.found.push((OpenFile { inode: found.inode, handle }, Instant::now()));
        }
        Ok(found)
    }

    pub fn look_up(&self, thread: u32, name: Name) -> Result<Message> {
        let known = self.state().walks.step(thread, &name);
        let found = known.map_or_else(|| self.fetch(name.clone()), Ok)?;
        let mut state = self.state();
        state.walks.note_lookup(name, &found);
        // Whoever has it open could see its attributes without a lookup of their own.
        Ok(Message::entry(&found, !has(&state.files.open, found.inode)))
    }

    /// Opens a file with the request that `request` builds for a new handle. Returns the attributes, the handle and the
    /// flags for the kernel.
    pub fn open(
        &self,
        requester: Requester,
        flags: i32,
        request: impl FnOnce(u64) -> Request,
    ) -> Result<(Attributes, u64, u32)> {
        let handle = self.state().files.new_handle();
        let answer = self.call_for(requester, request(handle), &[])?;
        let (attributes, access) = (answer.attributes()?, flags & libc::O_ACCMODE);
        let (file, mut state) = (OpenFile { inode: attributes.inode, handle }, self.state());
        state.files.open.insert(file);
        state.files.writable.extend((access == libc::O_RDWR).then_some(file));
        let is_unchanged = state.files.confirm_version(file.inode, attributes.ctime);
        let is_known = state.session == answer.session;
        drop(state);
        if !is_known {
            // A newer session has begun without this file. If the file is gone by now, its first use reports that.
            let _ = self.call(Request::Open(file));
        }
        let flags = if access == libc::O_RDONLY { 0 } else { fuse::DIRECT_IO }
            | if is_unchanged { fuse::KEEP_CACHE } else { 0 };
        Ok((attributes, handle, flags))
    }

    /// Reports closed files to the server even if no other call comes. Only one thread at a time waits here.
    pub fn report_closed_files(&self) {
        {
            let files = &mut self.state().files;
            if files.is_all_reported() || std::mem::replace(&mut files.has_reporter, true) {
                return;
            }
        }
        loop {
            std::thread::sleep(REPORT_DELAY);
            let mut state = self.state();
            let files = &mut state.files;
            let expired = files.found.partition_point(|(_, then)| then.elapsed() >= KEEP_FOUND);
            files.closed.extend(files.found.drain(..expired).map(|(file, _)| file));
            if files.is_all_reported() {
                files.has_reporter = false;
                return;
            }
            let is_due = !files.closed.is_empty();
            drop(state);
            if is_due && self.call(Request::Nothing).is_err() {
                // Joining a new session also tells the server which files are closed.
                let mut state = self.state();
                (state.session, state.files.closed) = (0, Vec::new());
            }
        }
    }
}
