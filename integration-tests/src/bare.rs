//! A VM whose guest never starts, so that its disks can be used from the host.

use std::path::PathBuf;

use aenv_proto::daemon::{Blobs, CaptureRequest, Drive, SizedBlobs, StartVmRequest, VmId, jail};
use anyhow::{Result, ensure};

use crate::{TestNode, eventually};

pub struct Bare<'a> {
    node: &'a TestNode,
    id: String,
    root: PathBuf,
}

impl<'a> Bare<'a> {
    pub async fn start(node: &'a TestNode, disk_mib: u32, more_disks: usize) -> Result<Self> {
        let id = format!("bare{:016x}", rand::random::<u64>());
        let drives = vec![Drive { size_mib: disk_mib, ..Drive::default() }; more_disks];
        let request =
            StartVmRequest { id: id.clone(), cpu_count: 1, memory_mib: 128, disk_mib, drives, ..Default::default() };
        node.daemon()?.start_vm(request).await?;
        let root = node.vmm(&id)?.file("root");
        eventually(async || {
            ensure!(root.join(jail::API_SOCKET).exists(), "the VMM is not in its jail");
            Ok(())
        })
        .await?;
        Ok(Self { node, id, root })
    }

    /// As its VMM would open it.
    pub fn disk(&self, number: usize) -> PathBuf {
        self.root.join(jail::disk(number))
    }

    /// Returns the root disk's layers.
    pub async fn seal(&self) -> Result<Vec<String>> {
        let request = CaptureRequest { id: self.id.clone(), memory: false };
        Ok(self.node.daemon()?.capture(request).await?.into_inner().disk_layers)
    }

    /// Gives them checksums and moves them into the cache, where a template's are.
    pub async fn cache(&self, ids: Vec<String>) -> Result<()> {
        let mut daemon = self.node.daemon()?;
        daemon.store_blobs(Blobs { ids: ids.clone() }).await?;
        let mut blobs = daemon.list_blobs(aenv_proto::daemon::Empty {}).await?.into_inner().blobs;
        blobs.retain(|blob| ids.contains(&blob.id));
        Ok(daemon.mark_remote(SizedBlobs { blobs }).await.map(drop)?)
    }

    /// Nothing may have its disks open.
    pub async fn destroy(self) -> Result<()> {
        let console = self.node.daemon()?.destroy_vm(VmId { id: self.id }).await?.into_inner();
        ensure!(console.storage_error.is_empty(), "{}", console.storage_error);
        Ok(())
    }
}
