//! Jobs that flush or drop the host's cached pages of a view or a ublk device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::helper::Job;

/// The number of paths that fit into the one message that carries a job.
const PATHS_PER_JOB: usize = 256;

/// Drops these views or devices from the page cache. If that fails, the kernel drops them when it needs the memory.
pub fn drop_pages(paths: &[PathBuf]) {
    for batch in paths.chunks(PATHS_PER_JOB) {
        if let Err(error) = (DropPages { paths: batch.to_vec() }).run() {
            tracing::debug!("{error}");
        }
    }
}

/// Drops these files from the page cache.
#[derive(Serialize, Deserialize)]
pub struct DropPages {
    paths: Vec<PathBuf>,
}

impl Job for DropPages {
    const NAME: &str = "DropPages";

    fn work(self) -> Result<()> {
        self.paths.iter().map(|path| drop_pages_of(path)).fold(Ok(()), io::Result::and).context(|| "drop cached pages")
    }
}

/// Passes a block device's dirty pages to its server, and reports a failed write. It asks for no sync.
#[derive(Serialize, Deserialize)]
pub struct WriteOut {
    pub path: PathBuf,
}

impl Job for WriteOut {
    const NAME: &str = "WriteOut";

    fn work(self) -> Result<()> {
        write_out(&self.path).context(|| format!("flush {}", self.path.display()))
    }
}

fn drop_pages_of(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
}

fn write_out(path: &Path) -> io::Result<()> {
    let device = File::open(path)?;
    let all = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the descriptor is open, and the call touches no memory of ours.
    match unsafe { libc::sync_file_range(device.as_raw_fd(), 0, 0, all) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
