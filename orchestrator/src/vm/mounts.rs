//! A sandbox's volumes: what it may do with them, and keeping them for as long as it needs them.

use std::sync::Arc;

use aenv_egress::VolumeServer;
use aenv_proto::guest::{Protocol, VolumeMount};
use aenv_service::tasks::run_blocking;
use aenv_volumes::{Grant, VolumeGuard, Volumes};

use crate::model::{Error, Result, SandboxError, SandboxInfo};

/// The volumes of one VM. When the last clone is dropped, the volume server takes the sandbox for paused.
#[derive(Clone, Default)]
pub struct Mounts {
    pub list: Vec<VolumeMount>,
    pub server: Option<VolumeServer>,
}

impl Mounts {
    /// The node can refuse changes only to a whole volume. Where another mount of it is writable, it is the agent that
    /// makes a mount read-only, which that of the first release cannot.
    pub fn require_support(&self, protocol: Protocol) -> Result<()> {
        let is_writable = |id: &str| self.list.iter().any(|mount| mount.id == id && !mount.read_only);
        if protocol == Protocol::RELEASED && self.list.iter().any(|mount| mount.read_only && is_writable(&mount.id)) {
            let rule = "the same for all mounts of one volume, when the snapshot is from an earlier release of aenv";
            return Err(Error::Invalid { what: "volumeMounts: readOnly", rule });
        }
        Ok(())
    }
}

/// Tells the volume server which guests may use which volumes. It knows each guest by a client name.
#[derive(Clone)]
pub struct VolumeMounter(pub Arc<Volumes>);

impl VolumeMounter {
    pub fn mounts(&self, client: &str, list: &[VolumeMount]) -> Mounts {
        if list.is_empty() {
            return Mounts::default();
        }
        let grants = list.iter().map(|mount| Grant { volume: mount.id.clone(), writable: !mount.read_only });
        let guest = self.0.admit(client, grants.collect());
        Mounts { list: list.to_vec(), server: Some(Arc::new(move |stream| Box::pin(guest.clone().serve(stream)))) }
    }

    /// Fails unless this node has all of these volumes.
    pub fn require(&self, list: &[VolumeMount]) -> Result<()> {
        let missing = list.iter().find(|mount| self.0.get(&mount.id).is_none());
        missing.map_or(Ok(()), |mount| Err(SandboxError::VolumeElsewhere(mount.name.clone()).into()))
    }

    /// Keeps these volumes from being deleted under a sandbox that is still starting, and that no deletion can find yet.
    pub fn hold(&self, list: &[VolumeMount]) -> Result<Vec<VolumeGuard>> {
        list.iter()
            .map(|mount| self.0.hold(&mount.id).ok_or_else(|| SandboxError::VolumeDeleted(mount.name.clone()).into()))
            .collect()
    }

    pub fn set_stopped(&self, sandbox: &SandboxInfo, is_stopped: bool) {
        if !sandbox.volumes.is_empty() {
            self.0.set_stopped(&sandbox.volume_client(), is_stopped);
        }
    }

    /// Starts to put on the disk what has been written to the sandbox's volumes, and waits for nothing.
    pub fn sync_soon(&self, sandbox: &SandboxInfo) {
        sandbox.volumes.iter().for_each(|mount| self.0.sync_soon(&mount.id));
    }

    /// Frees the locks and the open files of a guest that will never run again.
    pub async fn forget_client(&self, client: String, list: &[VolumeMount]) {
        if !list.is_empty() {
            let (volumes, ids) = (self.0.clone(), Vec::from_iter(list.iter().map(|mount| mount.id.clone())));
            run_blocking(move || volumes.forget(&client, &ids)).await;
        }
    }
}
