//! The last output of a VMM and its guest's console.
//!
//! The VMM has a FIFO open for both reading and writing, without blocking. So it never sees a closed pipe while the
//! daemon is away, and a guest that prints without end fills nothing but the pipe.

use std::collections::VecDeque;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_proto::daemon as wire;
use aenv_service::tasks;
use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Context, Result};
use crate::ids::VmId;

const KEPT_BYTES: usize = 8 << 10;
const PIPE_BYTES: usize = 64 << 10;
/// The pause between reads, which bounds what a verbose guest costs the daemon.
const READ_INTERVAL: Duration = Duration::from_millis(50);

pub struct Console {
    tail: Arc<Tail>,
    _reader: AbortOnDropHandle<()>,
}

struct Tail {
    pipe: pipe::Receiver,
    bytes: Mutex<VecDeque<u8>>,
}

impl Console {
    pub fn follow(fifo: &Path) -> Result<Self> {
        let pipe = pipe::OpenOptions::new().read_write(true).open_receiver(fifo).context(|| "open the console")?;
        let tail = Arc::new(Tail { pipe, bytes: Mutex::default() });
        let followed = tail.clone();
        // If this task ends, the pipe fills and the VMM drops further output.
        let reader = tasks::spawn_owned(async move {
            while followed.pipe.readable().await.is_ok() {
                // The error tells the runtime that the pipe is empty.
                let _ = followed.pipe.try_io(|| followed.read_available());
                tokio::time::sleep(READ_INTERVAL).await;
            }
        });
        Ok(Self { tail, _reader: reader })
    }

    pub fn tail(&self) -> String {
        let _ = self.tail.read_available();
        String::from_utf8_lossy(self.tail.bytes.lock().make_contiguous()).into_owned()
    }
}

impl Tail {
    fn read_available(&self) -> std::io::Result<()> {
        let mut bytes = self.bytes.lock();
        let mut buffer = vec![0; PIPE_BYTES];
        let count = rustix::io::read(&self.pipe, &mut buffer)?;
        bytes.extend(&buffer[count.saturating_sub(KEPT_BYTES)..count]);
        let surplus = bytes.len().saturating_sub(KEPT_BYTES);
        bytes.drain(..surplus);
        Ok(())
    }
}

/// Writes what is known of a VM's end to a file of its own. Only root may enter a folder that this makes.
pub fn save(folder: &Path, id: &VmId, report: &wire::Console, ended_unasked: bool) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let end = if ended_unasked { "ended" } else { "destroyed" };
    std::fs::write(folder.join(format!("{id}.{end}")), format!("{}\n{}\n", report.tail, report.storage_error))
}
