//! The folders, cgroup, store and FUSE views that all VMs of a node share.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Context, Error, Result};
use crate::frontend::fuse::Views;
use crate::isolation::cgroup::Cgroup;
use crate::settings::Folders;
use crate::storage::cache::Cache;
use crate::storage::store::BlobStore;

pub struct VmContext {
    pub folders: Folders,
    pub cgroup: Cgroup,
    pub store: Arc<BlobStore>,
    pub views: Arc<Views>,
}

/// Opens the shared parts. It also returns the locks that keep a second daemon out of these folders while they are
/// open.
pub fn open_context(folders: &Folders, cache_bytes: u64, fetch_timeout: Duration) -> Result<(VmContext, [File; 2])> {
    for (folder, mode) in [(&folders.run_dir, 0o755), (&folders.private(), 0o700), (&folders.tops(), 0o700)] {
        let created = DirBuilder::new().recursive(true).mode(mode).create(folder);
        created.context(|| format!("create {}", folder.display()))?;
    }
    let locks = [lock(&folders.run_dir)?, lock(&folders.state_dir)?];
    let context = VmContext {
        folders: folders.clone(),
        cgroup: Cgroup::of_node(&folders.node_name())?,
        store: BlobStore::open(&folders.store(), Cache::open(&folders.cache(), cache_bytes, fetch_timeout)?)?.into(),
        views: Arc::new(Views::new(folders.views())),
    };
    Ok((context, locks))
}

fn lock(folder: &Path) -> Result<File> {
    let action = || format!("lock {}", folder.display());
    let file = File::open(folder).context(action)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::AlreadyRunning(folder.to_owned())),
        Err(TryLockError::Error(error)) => Err(error).context(action),
    }
}
