//! The two VMM drivers. The daemon has started the VMM in its jail; from there on it is driven through its API.

mod firecracker;
mod qemu;

use std::io;

use aenv_proto::daemon::{DIAL_VMM, Host, Vmm};
use tokio::net::UnixStream;

use self::firecracker::Firecracker;
use self::qemu::Qemu;
use crate::daemon::Daemon;
use crate::error::{Error, Result};
use crate::manifest::Shape;

pub enum Driver {
    Firecracker(Firecracker),
    Qemu(Qemu),
}

fn failed(step: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Vmm { step: step.to_owned(), cause: error.to_string() }
}

impl Driver {
    pub async fn connect(daemon: &Daemon, host: &Host, id: &str) -> Result<Self> {
        let socket = UnixStream::from_std(daemon.dial(DIAL_VMM, id).await?.into()).map_err(failed("connecting"))?;
        match host.vmm() {
            Vmm::Firecracker => Firecracker::over(socket).await.map(Self::Firecracker),
            _ => Qemu::over(socket).await.map(Self::Qemu),
        }
    }

    pub async fn boot(&mut self, host: &Host, shape: Shape, builder: bool) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.boot(&host.boot_args, shape, builder).await,
            // QEMU has its whole machine on the command line.
            Self::Qemu(vmm) => vmm.run().await,
        }
    }

    /// Loads the snapshot in the jail, and returns once the guest runs.
    pub async fn restore(&mut self) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.restore().await,
            Self::Qemu(vmm) => vmm.restore().await,
        }
    }

    /// Returns when the guest's CPUs and devices are still, and its disk requests are done.
    pub async fn stop(&mut self) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.set_state("Paused").await,
            Self::Qemu(vmm) => vmm.stop().await,
        }
    }

    /// Leaves a stopped guest's device state in the jail, and whatever the VMM knows of the pages that have changed.
    pub async fn save(&mut self) -> Result<()> {
        match self {
            Self::Firecracker(vmm) => vmm.save().await,
            Self::Qemu(vmm) => vmm.save().await,
        }
    }

    /// Does nothing to a guest that runs. Tells whether its clock stood still, which Firecracker's never does.
    pub async fn go_on(&mut self) -> Result<bool> {
        match self {
            Self::Firecracker(vmm) => vmm.set_state("Resumed").await.map(|()| false),
            Self::Qemu(vmm) => vmm.go_on().await,
        }
    }
}
