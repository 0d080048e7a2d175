//! The two VMM drivers. The daemon has started the VMM in its jail; from there on it is driven through its API.

mod firecracker;
mod qemu;

use std::io;
use std::time::Duration;

use aenv_proto::daemon::{DIAL_VMM, Host, Vmm, jail};
use futures_util::future::OptionFuture;
use tokio::net::UnixStream;

use self::firecracker::Firecracker;
use self::qemu::Qemu;
use crate::daemon::Daemon;
use crate::model::{Error, Manifest, Result, VmError, VmId};

pub enum Driver {
    Firecracker(Firecracker),
    Qemu(Qemu),
}

/// The most that a disk moves in a second. 0 is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DiskRate {
    pub bytes: u64,
    pub requests: u64,
}

fn failed(step: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| VmError::Vmm { step: step.to_owned(), cause: error.to_string() }.into()
}

impl Driver {
    pub async fn connect(daemon: &Daemon, host: &Host, id: &VmId) -> Result<Self> {
        let socket = UnixStream::from_std(daemon.dial(DIAL_VMM, id).await?.into()).map_err(failed("connecting"))?;
        match host.vmm() {
            Vmm::Firecracker => Firecracker::over(socket).await.map(Self::Firecracker),
            _ => Qemu::over(socket).await.map(Self::Qemu),
        }
    }

    pub async fn boot(&mut self, host: &Host, manifest: &Manifest, standby: bool) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.boot(&host.boot_args, manifest, standby).await,
            // QEMU has its whole VM on the command line.
            Self::Qemu(vmm) => vmm.run().await,
        }
    }

    /// Loads the snapshot in the jail, and returns once the guest runs. A `patch` runs when the memory file is mapped
    /// and nothing has read it yet.
    pub async fn restore(&mut self, tap: &str, patch: Option<impl Future<Output = Result<()>>>) -> Result<()> {
        match (self, patch) {
            (Self::Firecracker(vmm), None) => vmm.load(tap, true).await,
            // Firecracker maps the file only as it loads, but looks at the guest's queues only as it resumes.
            (Self::Firecracker(vmm), Some(patch)) => {
                vmm.load_stopped(tap).await?;
                patch.await?;
                vmm.set_state("Resumed").await
            }
            (Self::Qemu(vmm), patch) => {
                OptionFuture::from(patch).await.transpose()?;
                vmm.restore().await
            }
        }
    }

    /// Loads the snapshot of a guest that must not run before [`Self::resume_vcpus`].
    pub async fn restore_stopped(&mut self, tap: &str) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.load_stopped(tap).await,
            Self::Qemu(vmm) => vmm.restore_stopped().await,
        }
    }

    pub async fn limit_disks(&mut self, manifest: &Manifest, rate: DiskRate) -> Result<()> {
        if rate == DiskRate::default() {
            return Ok(());
        }
        for name in (0..=manifest.drives.len()).map(jail::disk) {
            match self {
                Self::Firecracker(vmm) => vmm.limit_disk(&name, rate).await?,
                Self::Qemu(vmm) => vmm.limit_disk(&name, rate).await?,
            }
        }
        Ok(())
    }

    /// Returns when the guest's CPUs and devices are still, and its disk requests are done.
    pub async fn stop(&mut self) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.set_state("Paused").await,
            Self::Qemu(vmm) => vmm.stop().await,
        }
    }

    /// Leaves a stopped guest's device state in the jail, and runs `take_pages` as soon as it can.
    pub async fn save<T>(&mut self, take_pages: impl Future<Output = Result<T>>) -> Result<T> {
        match self {
            Self::Firecracker(vmm) => {
                vmm.save().await?;
                take_pages.await
            }
            // QEMU has no part in that, and saving changes no page.
            Self::Qemu(vmm) => {
                let (saved, taken) = tokio::join!(vmm.save(), take_pages);
                saved.and(taken)
            }
        }
    }

    /// Does nothing to a guest that runs. Tells how long its clock stood still, if that is known.
    pub async fn resume_vcpus(&mut self) -> Result<Option<Duration>> {
        match self {
            // Firecracker leaves it running.
            Self::Firecracker(vmm) => vmm.set_state("Resumed").await.map(|()| Some(Duration::ZERO)),
            Self::Qemu(vmm) => vmm.resume_vcpus().await,
        }
    }
}
