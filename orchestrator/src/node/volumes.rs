//! Creating and deleting volumes, which must look at quotas and at the sandboxes that mount them.

use std::sync::Arc;

use aenv_service::tasks::run_blocking;
use aenv_volumes::{VolumeInfo, Volumes};

use crate::capacity::Admission;
use crate::model::{Result, Team};
use crate::sandbox::{Label, SandboxIndex};

pub struct VolumeService {
    /// The volumes themselves, for listing them and for their content.
    pub server: Arc<Volumes>,
    pub(super) admission: Arc<Admission>,
    pub(super) index: Arc<SandboxIndex>,
}

impl VolumeService {
    pub async fn create(&self, team: Team, name: String) -> Result<VolumeInfo> {
        let (volumes, most) = (self.server.clone(), self.admission.quota(&team).volumes);
        let existing = || std::future::ready(Ok(volumes.list(team.as_str()).len()));
        let reserved = self.admission.reservations.reserve(&team, "volumes", most, existing).await?;
        run_blocking(move || {
            let _reserved = reserved;
            Ok(volumes.create(team.as_str(), &name)?)
        })
        .await
    }

    /// Refuses while a sandbox mounts the volume or is about to. This blocks.
    pub fn delete(&self, id: &str) -> aenv_volumes::Result<()> {
        let user = || self.index.with(&Label::Volume(id.into())).first().map(|sandbox| sandbox.info().id.to_string());
        self.server.delete(id, user)
    }
}
