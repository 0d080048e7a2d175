//! A sandbox's volumes: what it may do with them, and keeping them for as long as it needs them.

use std::sync::Arc;

use aenv_egress::VolumeServer;
use aenv_proto::guest::{Protocol, VolumeMount};
use aenv_volumes::{Grant, Hold};

use crate::model::{Error, Result, SandboxInfo};
use crate::node::Node;
use crate::sandbox::Label;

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

impl Node {
    pub(crate) fn mounts(&self, client: &str, list: &[VolumeMount]) -> Mounts {
        if list.is_empty() {
            return Mounts::default();
        }
        let grants = list.iter().map(|mount| Grant { volume: mount.id.clone(), writable: !mount.read_only });
        let guest = self.volumes().admit(client, grants.collect());
        Mounts { list: list.to_vec(), server: Some(Arc::new(move |stream| Box::pin(guest.clone().serve(stream)))) }
    }

    pub(crate) fn set_volume_client_stopped(&self, info: &SandboxInfo, is_stopped: bool) {
        if !info.volumes.is_empty() {
            self.volumes().set_stopped(&info.volume_client(), is_stopped);
        }
    }

    /// Starts to put on the disk what has been written to its volumes, and waits for nothing.
    pub(crate) fn sync_volumes_soon(&self, info: &SandboxInfo) {
        info.volumes.iter().for_each(|mount| self.volumes().sync_soon(&mount.id));
    }

    /// Frees the locks and the open files of a guest that will never run again.
    pub(crate) async fn forget_volume_client(&self, client: String, list: &[VolumeMount]) {
        if list.is_empty() {
            return;
        }
        let (volumes, ids) = (self.volumes().clone(), Vec::from_iter(list.iter().map(|mount| mount.id.clone())));
        let _ = tokio::task::spawn_blocking(move || volumes.forget(&client, &ids)).await;
    }

    /// For a sandbox that is not yet in the roster, where a deletion would find it.
    pub(crate) fn hold_volumes(&self, list: &[VolumeMount]) -> Result<Vec<Hold>> {
        let hold = |mount: &VolumeMount| {
            self.volumes().hold(&mount.id).ok_or_else(|| Error::VolumeDeleted(mount.name.clone()))
        };
        list.iter().map(hold).collect()
    }

    /// Refuses while a sandbox mounts it or is about to. It blocks.
    pub fn delete_volume(&self, id: &str) -> aenv_volumes::Result<()> {
        let user = || self.index.with(&Label::Volume(id.into())).first().map(|sandbox| sandbox.info().id.clone());
        self.volumes().delete(id, user)
    }
}
