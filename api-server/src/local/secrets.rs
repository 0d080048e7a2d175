//! Manages secrets. No operation gives a value back.

use aenv_api_types::{self as api, Page, Time};
use aenv_orchestrator::SecretInfo;

use super::Local;
use crate::control::paging::{PageRequest, Position};
use crate::control::{Answer, Caller, Secrets};

fn view(info: &SecretInfo, with_placeholder: bool) -> api::Secret {
    api::Secret {
        secret_id: info.id.clone(),
        name: info.name.clone(),
        current_version: info.version,
        metadata: info.metadata.clone(),
        created_at: Time(info.created_at),
        updated_at: Time(info.updated_at),
        randomized_placeholder: info.is_randomized,
        placeholder: with_placeholder.then(|| info.placeholder.clone()),
    }
}

fn position(info: &SecretInfo) -> Position<'_> {
    (info.created_at.as_nanosecond(), &info.id)
}

#[async_trait::async_trait]
impl Secrets for Local {
    async fn create_secret(&self, caller: &Caller, request: api::CreateSecret) -> Answer<api::Secret> {
        let api::NewSecret { name, value, metadata, randomized_placeholder } = request.body;
        let (metadata, is_randomized) = (metadata.unwrap_or_default(), randomized_placeholder == Some(true));
        Ok(view(&self.node.secrets.create(caller.team()?, &name, value, metadata, is_randomized).await?, true))
    }

    async fn list_secrets(&self, caller: &Caller, request: api::ListSecrets) -> Answer<Page<api::Secret>> {
        let page = PageRequest::new(request.query.limit, &request.query.next_token)?;
        let mut all = self.node.secrets.list(caller.team()?);
        all.sort_by(|a, b| position(b).cmp(&position(a)));
        Ok(page.cut(&all, false, position, |info| view(info, true)))
    }

    async fn get_secret(&self, caller: &Caller, request: api::GetSecret) -> Answer<api::Secret> {
        let info = self.node.secrets.find(caller.team()?, &request.id)?;
        Ok(view(&info, request.query.include_placeholder != Some(false)))
    }

    async fn update_secret(&self, caller: &Caller, request: api::UpdateSecret) -> Answer<api::Secret> {
        let api::SecretUpdate { value, metadata } = request.body;
        Ok(view(&self.node.secrets.update(caller.team()?, &request.id, value, metadata).await?, false))
    }

    async fn delete_secret(&self, caller: &Caller, request: api::DeleteSecret) -> Answer<()> {
        self.node.secrets.delete(caller.team()?, &request.id).await?;
        Ok(())
    }
}
