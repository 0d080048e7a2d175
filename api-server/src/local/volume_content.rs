//! Lists, describes and changes the paths in a volume.

use std::sync::Arc;

use aenv_api_types::{self as api, VolumeEntry, VolumeEntryKind};
use aenv_service::tasks::run_blocking;
use aenv_volumes::{Entry, Error, Kind, Ownership, Volume, VolumePath};
use http::StatusCode;
use jiff::Timestamp;

use super::Local;
use crate::control::{Answer, ApiError, Caller, Credential, VolumeContent};

/// What a request means to do with its path.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    Find,
    Create { force: bool },
}

/// A path in a volume that the caller may use.
pub struct Target {
    volume: Arc<Volume>,
    path: VolumePath,
    intent: Intent,
}

impl Target {
    /// Runs `work` on a thread that may block, and names the path in its error.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Volume>, VolumePath) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let (volume, path) = (self.volume.clone(), self.path.clone());
        run_blocking(move || work(volume, path)).await.map_err(|error| {
            // No path leads through a file, and the SDKs' `exists` must be able to say so.
            let is_missing = self.intent == Intent::Find && matches!(error, Error::NotDirectory);
            let can_force = self.intent == Intent::Create { force: false } && matches!(error, Error::Exists);
            let remedy = if can_force { "; pass force to go ahead" } else { "" };
            let ApiError { status, message, .. } = error.into();
            let status = if is_missing { StatusCode::NOT_FOUND } else { status };
            ApiError::new(status, format!("{}: {message}{remedy}", self.path))
        })
    }
}

impl Local {
    /// The caller needs the volume's token, or the API key of its owner.
    pub(super) fn volume_target(&self, caller: &Caller, id: &str, path: &str, intent: Intent) -> Answer<Target> {
        let volume = match &caller.credential {
            Credential::VolumeToken(token) => {
                let volume =
                    self.node.volumes.server.volume(id).ok().filter(|volume| volume.info().accepts(token.as_bytes()));
                // A deleted volume gets no 404, which SDKs would take to mean that only the path is missing.
                volume.ok_or_else(|| {
                    let message =
                        format!("volume {id} is gone, or this is not its bearer token; GET /volumes/{id} gives that");
                    ApiError::new(StatusCode::UNAUTHORIZED, message)
                })?
            }
            Credential::Key(_) | Credential::None => {
                self.own_volume(caller, id)?;
                self.node.volumes.server.volume(id)?
            }
        };
        Ok(Target { volume, path: VolumePath::parse(path)?, intent })
    }
}

pub fn entry_view(Entry { path, inode }: Entry) -> VolumeEntry {
    let time = |nanoseconds: i64| Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default();
    VolumeEntry {
        name: path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/").into(),
        kind: match inode.kind {
            Kind::File => VolumeEntryKind::File,
            Kind::Directory => VolumeEntryKind::Directory,
            Kind::Symlink => VolumeEntryKind::Symlink,
            Kind::Socket | Kind::Fifo => VolumeEntryKind::Unknown,
        },
        path,
        size: inode.size,
        mode: inode.mode,
        uid: inode.uid,
        gid: inode.gid,
        atime: time(inode.atime),
        mtime: time(inode.mtime),
        ctime: time(inode.ctime),
        target: inode.target.map(|target| String::from_utf8_lossy(&target).into()),
    }
}

#[async_trait::async_trait]
impl VolumeContent for Local {
    async fn list_volume_directory(
        &self,
        caller: &Caller,
        request: api::ListVolumeDirectory,
    ) -> Answer<Vec<VolumeEntry>> {
        let target = self.volume_target(caller, &request.id, &request.query.path, Intent::Find)?;
        let depth = request.query.depth.unwrap_or(1);
        target.run(move |volume, path| Ok(volume.list(&path, depth)?.into_iter().map(entry_view).collect())).await
    }

    async fn make_volume_directory(&self, caller: &Caller, request: api::MakeVolumeDirectory) -> Answer<VolumeEntry> {
        let api::NewPathQuery { path, uid, gid, mode, force } = request.query;
        let (ownership, force) = (Ownership { uid, gid, mode }, force == Some(true));
        let target = self.volume_target(caller, &request.id, &path, Intent::Create { force })?;
        target.run(move |volume, path| volume.make_directory(&path, ownership, force)).await.map(entry_view)
    }

    async fn get_volume_path(&self, caller: &Caller, request: api::GetVolumePath) -> Answer<VolumeEntry> {
        let target = self.volume_target(caller, &request.id, &request.query.path, Intent::Find)?;
        target.run(|volume, path| volume.stat(&path)).await.map(entry_view)
    }

    async fn update_volume_path(&self, caller: &Caller, request: api::UpdateVolumePath) -> Answer<VolumeEntry> {
        let target = self.volume_target(caller, &request.id, &request.query.path, Intent::Find)?;
        let api::PathUpdate { uid, gid, mode } = request.body;
        target.run(move |volume, path| volume.set_ownership(&path, Ownership { uid, gid, mode })).await.map(entry_view)
    }

    async fn remove_volume_path(&self, caller: &Caller, request: api::RemoveVolumePath) -> Answer<()> {
        let target = self.volume_target(caller, &request.id, &request.query.path, Intent::Find)?;
        target.run(|volume, path| volume.remove(&path)).await
    }
}
