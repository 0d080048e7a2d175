//! Converts inotify's records for one directory, or a whole tree, into envd's events. All calls in this module block.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::operations::{is_gone, require_directory};
use crate::accounts::Accounts;
use crate::envd::error::ApiError;
use crate::error::Context;
use crate::execution::ExecContext;

const MAX_PENDING_EVENTS: usize = 65_536;
/// NFS, SMB, CIFS, SMB2 and FUSE, from `linux/magic.h`.
const NETWORK_FILE_SYSTEMS: [i64; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];
const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ONLYDIR);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
enum Change {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
}

#[derive(Serialize)]
pub struct Event {
    name: String,
    r#type: Change,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

pub struct WatchedTree {
    pub inotify: Arc<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// The accounts are present only if events carry entries.
    accounts: Option<Accounts>,
    /// Each watch descriptor's folder, relative to `root`.
    folders: HashMap<i32, PathBuf>,
    pending: Vec<Event>,
    /// Once this is set, the sequence of events has a gap and nothing more is collected.
    failure: Option<ApiError>,
    failure_reported: bool,
}

impl WatchedTree {
    pub fn open(context: ExecContext, request: &Watch) -> Result<Self, ApiError> {
        let root = context.resolve(&request.path);
        require_directory(&root)?;
        let file_system = rustix::fs::statfs(&root).context(format_args!("find {}", root.display()))?;
        if !request.allow_network_mounts && NETWORK_FILE_SYSTEMS.contains(&file_system.f_type) {
            return Err(ApiError::NetworkMount(root));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("start a watch (fs.inotify.max_user_instances bounds their number)")?;
        let mut tree = Self {
            inotify: Arc::new(inotify),
            root,
            recursive: request.recursive,
            accounts: request.include_entry.then_some(context.accounts),
            folders: HashMap::new(),
            pending: Vec::new(),
            failure: None,
            failure_reported: false,
        };
        tree.watch_from(PathBuf::new(), false)?;
        Ok(tree)
    }

    /// Takes in everything that the kernel has queued so far.
    pub fn collect(&mut self) {
        if self.failure.is_none() && !self.failure_reported {
            self.failure = self.read_queue().err();
        }
    }

    /// Returns every change up to now, or the reason why some are missing.
    pub fn take(&mut self) -> Result<Vec<Event>, ApiError> {
        self.collect();
        if self.failure.is_none() && !self.failure_reported {
            return Ok(std::mem::take(&mut self.pending));
        }
        self.failure_reported = true;
        self.pending = Vec::new();
        Err(self.failure.take().unwrap_or(ApiError::EventsLost))
    }

    /// Reads only what is queued now, so that a busy writer cannot keep this going for ever.
    fn read_queue(&mut self) -> Result<(), ApiError> {
        let inotify = self.inotify.clone();
        let queued = rustix::io::ioctl_fionread(&inotify).context("measure the watch's queue")? as usize;
        if queued == 0 {
            return Ok(());
        }
        // The buffer has a few extra bytes, because the reader aligns its start.
        let mut buffer = vec![MaybeUninit::uninit(); queued + align_of::<u64>()];
        let mut records = inotify::Reader::new(&inotify, &mut buffer);
        loop {
            let record = records.next().context("read the watch's queue")?;
            let name = record.file_name().map(|name| Path::new(OsStr::from_bytes(name.to_bytes())));
            self.apply(record.wd(), record.events(), name)?;
            if records.is_buffer_empty() {
                return Ok(());
            }
        }
    }

    fn apply(&mut self, watch: i32, flags: ReadFlags, name: Option<&Path>) -> Result<(), ApiError> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(ApiError::EventsLost);
        }
        let change = match flags.difference(ReadFlags::ISDIR) {
            ReadFlags::CREATE | ReadFlags::MOVED_TO => Change::Create,
            ReadFlags::MODIFY => Change::Write,
            ReadFlags::DELETE | ReadFlags::DELETE_SELF | ReadFlags::UNMOUNT => Change::Remove,
            ReadFlags::MOVED_FROM | ReadFlags::MOVE_SELF => Change::Rename,
            ReadFlags::IGNORED => {
                self.folders.remove(&watch);
                return Ok(());
            }
            // Truncating a set-id file changes content and mode in one record.
            both if both.contains(ReadFlags::MODIFY) => Change::Write,
            _ => Change::Chmod,
        };
        let path = match (self.folders.get(&watch), name) {
            (Some(folder), Some(name)) => folder.join(name),
            (Some(folder), None) if folder.as_os_str().is_empty() => return self.report(Path::new("."), change),
            // What happens to a subfolder itself is also reported through its parent.
            _ => return Ok(()),
        };
        self.report(&path, change)?;
        match change {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            Change::Create => self.watch_from(path, flags.contains(ReadFlags::CREATE))?,
            Change::Rename => {
                for (watch, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.inotify, watch);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Watches a folder and its subfolders. A new folder can fill before its watch is in place, so with `is_new` its
    /// contents are reported as just created. That may repeat an event, but never misses a file.
    fn watch_from(&mut self, top: PathBuf, is_new: bool) -> Result<(), ApiError> {
        let mut unwatched = vec![top];
        while let Some(folder) = unwatched.pop() {
            let path = self.root.join(&folder);
            let is_root = folder.as_os_str().is_empty();
            let extra = if is_root { WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF } else { WatchFlags::DONT_FOLLOW };
            let watch = match inotify::add_watch(&self.inotify, &path, CHANGES | extra) {
                Err(Errno::NOENT | Errno::NOTDIR) if !is_root => continue,
                Err(Errno::NOSPC) => {
                    Err(ErrorKind::QuotaExceeded).context("watch more folders than fs.inotify.max_user_watches")?
                }
                added => added.context(format_args!("watch {}", path.display()))?,
            };
            self.folders.insert(watch, folder.clone());
            if !self.recursive {
                break;
            }
            let children = match fs::read_dir(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
                Err(error) if is_gone(&error) => continue,
                listed => listed.context(format_args!("list {}", path.display()))?,
            };
            for child in children {
                let name = folder.join(child.file_name());
                if is_new {
                    self.report(&name, Change::Create)?;
                    if child.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
                        self.report(&name, Change::Write)?;
                    }
                }
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    unwatched.push(name);
                }
            }
        }
        Ok(())
    }

    fn report(&mut self, name: &Path, change: Change) -> Result<(), ApiError> {
        if self.pending.len() == MAX_PENDING_EVENTS {
            return Err(ApiError::EventsLost);
        }
        let accounts = self.accounts.as_ref().filter(|_| !matches!(change, Change::Remove | Change::Rename));
        let entry = accounts.and_then(|accounts| Entry::read(&self.root.join(name), accounts).ok()).map(Box::new);
        self.pending.push(Event { name: name.to_string_lossy().into_owned(), r#type: change, entry });
        Ok(())
    }
}
