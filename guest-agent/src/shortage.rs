//! What the kernel has killed for lack of memory.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{LazyLock, Mutex};

use crate::envd::note;
use crate::sandbox::lock;

/// A read that offers less than a whole record fails.
const RECORD_BYTES: usize = 8192;

struct Kills {
    log: Option<File>,
    count: u64,
    newest: String,
}

static KILLS: LazyLock<Mutex<Kills>> = LazyLock::new(|| {
    let log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok();
    Mutex::new(Kills { log, count: 0, newest: String::new() })
});

/// A moment, from which on kills are of interest.
#[derive(Clone, Copy)]
pub struct Since(u64);

impl Since {
    pub fn now() -> Self {
        Self(lock(&KILLS).catch_up().count)
    }

    /// The kernel logs a kill before its victim can exit.
    pub fn kill(self) -> Option<String> {
        let mut kills = lock(&KILLS);
        (kills.catch_up().count > self.0).then(|| kills.newest.clone())
    }
}

impl Kills {
    fn catch_up(&mut self) -> &Self {
        let mut record = [0; RECORD_BYTES];
        while let Some(log) = &mut self.log {
            match log.read(&mut record) {
                Ok(length @ 1..) => {
                    if let Some(kill) = describe(&String::from_utf8_lossy(&record[..length])) {
                        note(true, &kill, &[]);
                        (self.count, self.newest) = (self.count + 1, kill);
                    }
                }
                // Older records have been overwritten.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        self
    }
}

/// Kills within a container's own limit begin with other words, and are left out.
fn describe(record: &str) -> Option<String> {
    let victim = record.split_once(';')?.1.strip_prefix("Out of memory: Killed process ")?.split_once(" total-vm:")?.0;
    Some(format!("out of memory: the sandbox's kernel killed process {victim}; ask for more with memoryMB"))
}
