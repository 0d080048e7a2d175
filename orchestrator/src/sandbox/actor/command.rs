//! What a sandbox's actor can be asked to do, and in which states it refuses.

use std::time::Duration;

use aenv_egress::Policy;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::model::{Result, SandboxError, SandboxInfo, SnapshotError};
use crate::sandbox::requests::{NewSnapshot, Pause, Resume};
use crate::storage::{CheckpointInfo, ManifestRef, Origin};

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Command {
    SetTimeout(Duration, Reply<()>),
    ExtendTimeout(Duration, Reply<()>),
    SetPausedRetention(Option<Duration>, Reply<()>),
    SetPolicy(Policy, Reply<()>),

    /// Answers with the capture, and the key of the pause's shared record.
    Pause(Pause, Reply<(ManifestRef, String)>),
    Resume(Resume, Reply<()>),
    /// Answers whether the sandbox had to be resumed.
    EnsureRunning(Resume, Reply<bool>),
    /// Resumes the sandbox for traffic, if it has asked for that.
    Wake(Reply<()>),
    /// Finds out what other nodes have done to the paused sandbox.
    RereadPause(Reply<()>),

    /// Answers with the session's id if it needs one, and whether the sandbox had to be resumed.
    OpenSession(Resume, Reply<(Option<String>, bool)>),
    RenewSession(String, Duration, Reply<()>),
    CloseSession(String, Reply<()>),

    /// The box has the snapshot's reservations of a name and of quota, which must last until it has been taken.
    Snapshot(NewSnapshot, Box<dyn Send>, Reply<(Origin, CheckpointInfo)>),
    PrepareFork(Reply<Origin>),
    Rollback(Origin, Option<Duration>, Reply<()>),

    Hold(Reply<()>),
    Release(Reply<()>),
    /// Moves the guest to a new VM, which has none of its written pages in RAM.
    Reclaim {
        then_hold: bool,
        reply: Reply<Reclaimed>,
    },
}

pub struct Reclaimed {
    /// The capture that the new VM was loaded from.
    pub manifest: ManifestRef,
    /// Resolves when the former VM is gone.
    pub former_vm: JoinHandle<()>,
}

impl Command {
    /// Accepts or refuses the command for a sandbox with that record. A refusal changes nothing.
    pub fn check(&self, info: &SandboxInfo) -> Result<()> {
        let (id, paused_with_memory) = (|| info.id.clone(), info.paused_with_memory());
        match (self, paused_with_memory) {
            // To its client an evicted sandbox still runs, so the client may pause it.
            (Self::Pause(pause, _), Some(_)) if info.evicted.is_some() && !pause.is_eviction => Ok(()),
            (Self::Wake(_), Some(true)) if info.lifecycle.auto_resume => Ok(()),
            (
                Self::SetTimeout(..)
                | Self::ExtendTimeout(..)
                | Self::SetPolicy(..)
                | Self::Pause(..)
                | Self::Wake(_)
                | Self::Reclaim { .. },
                Some(_),
            ) => Err(SandboxError::Paused(id()).into()),
            (Self::Resume(..), None) => Err(SandboxError::Running(id()).into()),
            (Self::Snapshot(new, ..), Some(true)) if !new.memory => Err(SandboxError::DiskNotSynced(id()).into()),
            (Self::RenewSession(..), _) if !info.has_sessions() => Err(SandboxError::NoSessions.into()),
            (Self::Rollback(origin, ..), _) => {
                let manifest = origin.manifest_ref.manifest();
                let fits = manifest.size == info.size && manifest.empty_drives() == info.drives;
                if fits { Ok(()) } else { Err(SnapshotError::DoesNotFitSandbox.into()) }
            }
            _ => Ok(()),
        }
    }
}
