//! Creates, lists and deletes volumes.

use aenv_api_types as api;
use aenv_service::tasks::run_blocking;
use aenv_volumes::{Error, VolumeInfo};

use super::Local;
use crate::control::{Answer, Caller, Volumes};

impl Local {
    fn volume_view(&self, VolumeInfo { id, name, token, .. }: VolumeInfo) -> api::Volume {
        api::Volume { volume_id: id, name, token, domain: self.info.domain.clone() }
    }

    pub(super) fn own_volume(&self, caller: &Caller, id: &str) -> Answer<VolumeInfo> {
        let team = caller.team()?;
        let info = self.node.volumes.server.get(id).filter(|info| info.owner == team.as_str());
        Ok(info.ok_or_else(|| Error::UnknownVolume(id.into()))?)
    }
}

#[async_trait::async_trait]
impl Volumes for Local {
    async fn create_volume(&self, caller: &Caller, request: api::CreateVolume) -> Answer<api::Volume> {
        Ok(self.volume_view(self.node.volumes.create(caller.team()?.clone(), request.body.name).await?))
    }

    async fn list_volumes(&self, caller: &Caller, _: api::ListVolumes) -> Answer<Vec<api::ListedVolume>> {
        let volumes = self.node.volumes.server.list(caller.team()?.as_str()).into_iter();
        Ok(volumes.map(|volume| api::ListedVolume { volume_id: volume.id, name: volume.name }).collect())
    }

    async fn get_volume(&self, caller: &Caller, request: api::GetVolume) -> Answer<api::Volume> {
        Ok(self.volume_view(self.own_volume(caller, &request.id)?))
    }

    async fn delete_volume(&self, caller: &Caller, request: api::DeleteVolume) -> Answer<()> {
        self.own_volume(caller, &request.id)?;
        let node = self.node.clone();
        run_blocking(move || node.volumes.delete(&request.id)).await?;
        Ok(())
    }
}
