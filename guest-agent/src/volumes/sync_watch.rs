//! Makes `sync` wait until the volumes' changes are on the node's disk.
//!
//! Linux tells no FUSE file system of a `sync`, apart from virtiofs. But where FUSE caches writes, `sync` stores each
//! written file's new time, and waits for the answer. So once a volume has changed, the agent writes to a marker: the
//! only file of such a file system, which is mounted nowhere. Its answer comes when the node has synced.
//!
//! `syncfs` concerns one file system only, and does not reach the marker.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;
use std::{io, thread};

use aenv_proto::volume::{Attributes, Request};
use rustix::io::Errno;
use rustix::thread::UnshareFlags;
use rustix::time::{ClockId, clock_gettime};

use super::fuse::{self, Device, Fields, Message, PAGE_BYTES};
use super::mount::Mount;
use crate::sandbox::lock;

const MARKER: Attributes = Attributes {
    inode: 2,
    mode: libc::S_IFREG | 0o600,
    uid: 0,
    gid: 0,
    links: 1,
    size: PAGE_BYTES as u64,
    atime: 0,
    mtime: 0,
    ctime: 0,
};

/// The mounts that have changed since the last sync. While there are any, the kernel has yet to store the marker's
/// time.
static CHANGED: Mutex<Vec<Weak<Mount>>> = Mutex::new(Vec::new());
/// The writer is started at the first change, so that it costs a create nothing.
static WRITER: LazyLock<Mutex<Option<Writer>>> = LazyLock::new(|| Mutex::new(Writer::start().inspect_err(warn).ok()));

fn warn(error: &io::Error) {
    eprintln!("aenv-guest-agent: sync will not wait for volumes: {error}");
}

/// Call this between a change and its acknowledgement.
pub fn note_change(mount: &Arc<Mount>) {
    // Other changes wait here until the marker is written.
    let (writer, mut changed) = (lock(&WRITER), lock(&CHANGED));
    if changed.iter().any(|known| known.as_ptr() == Arc::as_ptr(mount)) {
        return;
    }
    let is_first = changed.is_empty();
    changed.push(Arc::downgrade(mount));
    drop(changed);
    if let Some(writer) = writer.as_ref().filter(|_| is_first)
        && writer.asked.send(()).is_ok()
    {
        let _ = writer.done.recv();
    }
}

/// The thread that writes the marker.
struct Writer {
    asked: Sender<()>,
    done: Receiver<()>,
}

impl Writer {
    fn start() -> io::Result<Self> {
        let (device, root) = Device::mount_detached()?;
        thread::Builder::new().name("volume-sync".into()).spawn(move || serve(&Arc::new(device)))?;
        let ((asked, requests), (answers, done)) = (mpsc::channel(), mpsc::channel());
        let root = Arc::new(root);
        let borrowed = Arc::downgrade(&root);
        let write = move || open_marker(&borrowed).and_then(|marker| keep_writing(&marker, &requests, &answers));
        thread::Builder::new().name("volume-marker".into()).spawn(move || write().inspect_err(warn))?;
        // The root is closed here, in the table of descriptors that has it.
        let _ = done.recv();
        Ok(Self { asked, done })
    }
}

/// Any `close` stores the time too, also that of a child which inherits the descriptor. So the calling thread gets a table
/// of descriptors of its own.
fn open_marker(root: &Weak<OwnedFd>) -> io::Result<File> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    rustix::process::fchdir(root.upgrade().ok_or(Errno::BADF)?)?;
    // SAFETY: this leaves the thread an empty table and closes nothing for the others. From here on it neither uses nor
    // owns any descriptor but the marker's, and hands that to nobody.
    if unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } != 0 {
        return Err(io::Error::last_os_error());
    }
    File::options().write(true).open("marker")
}

/// Answers once at the start, and once for each request.
fn keep_writing(marker: &File, requests: &Receiver<()>, answers: &Sender<()>) -> io::Result<()> {
    let mut last_write = None;
    while answers.send(()).is_ok() && requests.recv().is_ok() {
        // Within one clock tick, the file's time would not change.
        while last_write == Some(clock_gettime(ClockId::RealtimeCoarse)) {
            thread::sleep(Duration::from_millis(1));
        }
        marker.write_all_at(&[0; PAGE_BYTES], 0)?;
        last_write = Some(clock_gettime(ClockId::RealtimeCoarse));
    }
    Ok(())
}

fn serve(device: &Arc<Device>) {
    let mut buffer = Vec::with_capacity(fuse::MAX_REQUEST_BYTES);
    while device.receive(&mut buffer).is_ok() {
        let Ok(header) = Fields(&buffer).header() else { continue };
        let reply = match header.opcode {
            fuse::FORGET | fuse::BATCH_FORGET | fuse::INTERRUPT => continue,
            fuse::INIT => Ok(Message::init(fuse::WRITEBACK_CACHE)),
            fuse::LOOKUP => Ok(Message::entry(&MARKER, false)),
            fuse::GETATTR if header.inode == MARKER.inode => Ok(Message::attributes(&MARKER)),
            fuse::OPEN => Ok(Message::default().opened(0, 0)),
            fuse::WRITE => Ok(Message::default().words(&[PAGE_BYTES as u32, 0])),
            fuse::SETATTR => {
                let device = device.clone();
                let answer = move || {
                    sync_changed();
                    device.reply(header.id, Ok(Message::attributes(&MARKER)));
                };
                // Changes go on meanwhile, and need this thread.
                if thread::Builder::new().name("volume-sync".into()).spawn(answer.clone()).is_err() {
                    answer();
                }
                continue;
            }
            _ => Err(Errno::NOSYS),
        };
        device.reply(header.id, reply);
    }
}

fn sync_changed() {
    let changed = std::mem::take(&mut *lock(&CHANGED));
    for mount in changed.iter().filter_map(Weak::upgrade) {
        // The error is ignored, because `sync` cannot report one.
        let _ = mount.call(Request::SyncAll);
    }
}
