//! The threads that serve a mount. One is always free, as a request may wait for a lock, or for another request.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::fuse::{self, Fields};
use super::mount::Mount;
use super::sync_watch;

const MAX_IDLE: usize = 4;

struct Workers {
    mount: Arc<Mount>,
    idle: AtomicUsize,
}

/// Starts the workers, which end when the mount is gone.
pub fn start(mount: Arc<Mount>) -> io::Result<()> {
    Arc::new(Workers { mount, idle: AtomicUsize::new(0) }).add()
}

impl Workers {
    fn add(self: &Arc<Self>) -> io::Result<()> {
        let workers = self.clone();
        self.idle.fetch_add(1, Ordering::Relaxed);
        let spawned = thread::Builder::new().name("volume".into()).spawn(move || workers.work());
        spawned.map(drop).inspect_err(|_| _ = self.idle.fetch_sub(1, Ordering::Relaxed))
    }

    fn work(self: Arc<Self>) {
        let (mount, mut buffer) = (&self.mount, Vec::with_capacity(fuse::MAX_REQUEST_BYTES));
        while mount.device.receive(&mut buffer).is_ok() {
            let mut fields = Fields(&buffer);
            let Ok(header) = fields.header() else { continue };
            match header.opcode {
                // The kernel expects no reply to these.
                fuse::FORGET | fuse::BATCH_FORGET => continue,
                fuse::INTERRUPT => {
                    fields.longs().into_iter().for_each(|[request]| mount.interrupt(request));
                    continue;
                }
                _ => {}
            }
            if self.idle.fetch_sub(1, Ordering::Relaxed) == 1 {
                // If no thread can be started, the next request waits its turn and tries again.
                let _ = self.add();
            }
            let outcome = mount.answer(header, fields);
            if outcome.is_ok() && fuse::CHANGES.contains(&header.opcode) {
                sync_watch::note_change(mount);
            }
            mount.device.reply(header.id, outcome);
            match header.opcode {
                fuse::RELEASE | fuse::LOOKUP => mount.report_closed_files(),
                fuse::READ => mount.limit_originals(),
                fuse::WRITE => mount.flush_buffered_soon(),
                _ => {}
            }
            let one_more = |idle| (idle < MAX_IDLE).then_some(idle + 1);
            if self.idle.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
                return;
            }
        }
        mount.withdraw();
    }
}
