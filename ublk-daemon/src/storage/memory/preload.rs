//! The job that fills the page cache of a memory image's view.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::helper::Job;

/// Reads the ranges on its standard input from the view at `path`, as far as that needs no fetch.
#[derive(Serialize, Deserialize)]
pub struct Preload {
    pub path: PathBuf,
}

impl Job for Preload {
    const NAME: &str = "Preload";

    fn work(self) -> Result<()> {
        preload(&self.path).context(|| format!("read {}", self.path.display()))
    }
}

fn preload(path: &Path) -> io::Result<()> {
    const STEP: usize = 1 << 20;
    let ranges: Vec<Range<u64>> = serde_json::from_reader(io::stdin().lock())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    // The kernel's read-ahead would run into what is remote, and fail the whole request.
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random)?;
    let mut buffer = vec![0; STEP];
    for range in ranges {
        for offset in range.clone().step_by(STEP) {
            match file.read_exact_at(&mut buffer[..STEP.min((range.end - offset) as usize)], offset) {
                // A chunk was evicted since the ranges were listed.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}
