//! A VM as its storage sees it. A failed request ends the whole VM, and an ended VM cancels its waiting reads.

use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use crate::error::Result;
use crate::isolation::cgroup::Cgroup;
use crate::storage::cache::{Cancellation, OnMiss, ReadContext};

pub struct FaultDomain {
    pub cgroup: Cgroup,
    fault: OnceLock<String>,
    cancellation: Arc<Cancellation>,
}

impl FaultDomain {
    pub fn new(cgroup: Cgroup) -> Arc<Self> {
        Arc::new(Self { cgroup, fault: OnceLock::new(), cancellation: Arc::default() })
    }

    pub fn read_context(&self) -> ReadContext {
        ReadContext::new(self.cancellation.clone())
    }

    /// The reads in `work` wait for chunks until the VM is abandoned.
    pub fn with_blocking_reads<T>(&self, work: impl FnOnce() -> T) -> T {
        self.read_context().run(OnMiss::Wait, work)
    }

    /// Kills the VMM. From now on reads fail and writes are dropped, so that it can exit at once.
    pub fn abandon(&self) -> Result<()> {
        // The VMM is killed first, so that the guest cannot act on those errors.
        self.cgroup.kill()?;
        self.cancellation.cancel();
        Ok(())
    }

    pub fn is_abandoned(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    /// Returns the first failure of the VM's storage.
    pub fn fault(&self) -> Option<&String> {
        self.fault.get()
    }

    /// Ends the VM for a storage error. A guest that saw the host's I/O error would turn it into a failed test, and so
    /// into a wrong reward. The VMM is killed before it gets the answer, and the client sees a sandbox that ended, with
    /// the cause.
    pub fn fail(&self, error: &overlaybd::Error) -> Errno {
        let errno = Errno::from_raw_os_error(error.errno());
        // `INVAL` means that the request was bad, and the storage is intact.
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
