//! The state of a sandbox, which owns its resources, and the view of it that callers get.

use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::spawn_owned;
use tokio_util::task::AbortOnDropHandle;

use crate::capacity::Permit;
use crate::model::{Disconnect, Error, EventKind, RecordedState, SandboxInfo};
use crate::sandbox::dependencies::SandboxVm;
use crate::storage::ManifestRef;
use crate::vm::GuestConnector;

pub enum State<V> {
    Running(Box<Run<V>>),
    /// The node has stopped the guest, because the host is out of memory or the node has lost its lease.
    Held(Box<Run<V>>),
    Paused(PausedState),
    Ended,
}

/// What a sandbox has while it is in a VM.
pub struct Run<V> {
    pub vm: V,
    _permit: Permit,
    exit: AbortOnDropHandle<Error>,
    /// Set from stopping the vCPUs until they are known to run again.
    pub vcpus_are_stopped: bool,
    /// How far the guest's clock is behind, if that is known.
    pub clock_lag: Option<Duration>,
}

#[derive(Clone)]
pub struct PausedState {
    pub manifest: ManifestRef,
    pub has_memory: bool,
    /// Tells this pause from the sandbox's others, on all nodes.
    pub id: String,
}

/// What a VM does unasked.
pub enum VmEvent {
    Exited(Error),
    OutOfMemory(String),
    /// Somebody has connected to a held guest, or has sent it something.
    Traffic,
}

impl<V: SandboxVm> Run<V> {
    pub fn new(vm: V, permit: Permit) -> Box<Self> {
        let exit = spawn_owned(vm.exit());
        Box::new(Self { vm, _permit: permit, exit, vcpus_are_stopped: false, clock_lag: Some(Duration::ZERO) })
    }

    /// Goes on in another VM under the same permit, and returns the former VM.
    pub fn replace_vm(&mut self, vm: V) -> V {
        (self.exit, self.vcpus_are_stopped, self.clock_lag) = (spawn_owned(vm.exit()), false, Some(Duration::ZERO));
        std::mem::replace(&mut self.vm, vm)
    }
}

impl PausedState {
    pub fn recorded(&self) -> RecordedState {
        RecordedState::Paused { manifest: self.manifest.key.clone(), memory: self.has_memory, pause: self.id.clone() }
    }
}

impl<V: SandboxVm> State<V> {
    pub fn run(&self) -> Option<&Run<V>> {
        match self {
            Self::Running(run) | Self::Held(run) => Some(run),
            Self::Paused(_) | Self::Ended => None,
        }
    }

    pub fn run_mut(&mut self) -> Option<&mut Run<V>> {
        match self {
            Self::Running(run) | Self::Held(run) => Some(run),
            Self::Paused(_) | Self::Ended => None,
        }
    }

    /// Gives up the permit.
    pub fn into_vm(self) -> Option<V> {
        match self {
            Self::Running(run) | Self::Held(run) => Some(run.vm),
            Self::Paused(_) | Self::Ended => None,
        }
    }

    /// Goes between `Running` and `Held`. Returns whether that was a change.
    pub fn set_held(&mut self, is_held: bool) -> bool {
        let was_held = matches!(self, Self::Held(_));
        *self = match std::mem::replace(self, Self::Ended) {
            Self::Running(run) | Self::Held(run) if is_held => Self::Held(run),
            Self::Running(run) | Self::Held(run) => Self::Running(run),
            other => other,
        };
        matches!(self, Self::Held(_)) != was_held
    }

    /// Waits for ever if there is no VM. It is safe to cancel.
    pub async fn next_event(&mut self) -> VmEvent {
        let is_held = matches!(self, Self::Held(_));
        let Some(Run { vm, exit, .. }) = self.run_mut() else { return std::future::pending().await };
        tokio::select! {
            biased;
            cause = exit => VmEvent::Exited(cause.unwrap_or_else(|panic| Error::Panicked(panic.to_string()))),
            report = vm.out_of_memory() => VmEvent::OutOfMemory(report),
            () = vm.connector().traffic(), if is_held => VmEvent::Traffic,
        }
    }

    pub fn view(&self) -> StateView {
        match self {
            Self::Running(run) => StateView::Running(run.vm.connector().clone()),
            Self::Held(run) => StateView::Held(run.vm.connector().clone()),
            Self::Paused(paused) => StateView::Paused(paused.manifest.clone()),
            Self::Ended => StateView::Ended,
        }
    }
}

/// All that callers know of a sandbox. The actor replaces it as a whole, so its parts always agree.
#[derive(Clone)]
pub struct Status {
    pub info: Arc<SandboxInfo>,
    pub state: StateView,
    /// An operation is under way that may take the sandbox out of its VM or into a new one, so traffic waits.
    pub is_changing: bool,
}

#[derive(Clone)]
pub enum StateView {
    Running(GuestConnector),
    Held(GuestConnector),
    Paused(ManifestRef),
    Ended,
}

/// Why a sandbox has ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EndReason {
    Killed,
    TimedOut,
    /// The sandbox has failed with this cause.
    Failed(String),
    /// Another node has resumed, recovered or killed it.
    Moved,
}

impl EndReason {
    /// The event that announces it, with its detail, and what the guest's clients are told.
    pub fn into_news(self) -> (EventKind, String, Disconnect) {
        match self {
            Self::Killed => (EventKind::Killed, String::new(), Disconnect::Killed),
            Self::TimedOut => (EventKind::TimedOut, String::new(), Disconnect::TimedOut),
            Self::Failed(cause) => (EventKind::Failed, cause.clone(), Disconnect::Failed(cause)),
            Self::Moved => (EventKind::Moved, String::new(), Disconnect::Moved),
        }
    }
}
