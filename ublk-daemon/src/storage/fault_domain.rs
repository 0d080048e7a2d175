//! A machine as its storage sees it: something to end when a request fails, and to stop waiting for once it is gone.

use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use crate::error::Result;
use crate::isolation::cgroup::Cgroup;
use crate::storage::cache::{Errand, Mode, Patience};

pub struct Owner {
    pub cgroup: Cgroup,
    fault: OnceLock<String>,
    patience: Arc<Patience>,
}

impl Owner {
    pub fn new(cgroup: Cgroup) -> Arc<Self> {
        Arc::new(Self { cgroup, fault: OnceLock::new(), patience: Arc::default() })
    }

    pub fn errand(&self) -> Errand {
        Errand::new(self.patience.clone())
    }

    /// The reads in `work` wait for chunks until the machine is abandoned.
    pub fn waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.errand().run(Mode::Wait, work)
    }

    /// From now on reads fail and writes are dropped, so that the VMM can exit at once.
    pub fn abandon(&self) -> Result<()> {
        // Killed first, so that the guest cannot act on those errors.
        self.cgroup.kill()?;
        self.patience.end();
        Ok(())
    }

    pub fn is_abandoned(&self) -> bool {
        self.patience.has_ended()
    }

    /// The first failure of its storage.
    pub fn fault(&self) -> Option<&String> {
        self.fault.get()
    }

    /// A guest that saw the host's I/O error would turn it into a failed test, and so into a wrong reward. The VMM is
    /// killed before it gets the answer, and the client sees a sandbox that ended, with the cause.
    pub fn fail(&self, error: &overlaybd::Error) -> Errno {
        let errno = Errno::from_raw_os_error(error.errno());
        // With the first, only the request was bad.
        if errno == Errno::INVAL || self.is_abandoned() {
            return errno;
        }
        let first = self.fault.set(error.to_string()).is_ok();
        if let Err(error) = self.abandon() {
            tracing::error!("{error}");
        }
        if first {
            tracing::error!("ended {}: {error}", self.cgroup.path().display());
        }
        errno
    }
}
