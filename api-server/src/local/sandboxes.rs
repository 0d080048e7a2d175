//! Creates, describes, lists and ends sandboxes.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{self as api, Order, Page, SandboxState, Seconds, untagged};
use aenv_orchestrator::{Ingress, Label, NewSandbox, SandboxInfo, Search, Team};

use super::Local;
use crate::control::paging::{PageRequest, Position};
use crate::control::validate::{self, V1_TIMEOUT, V2_TIMEOUT};
use crate::control::{Answer, ApiError, Caller, Sandboxes, views};

fn position(info: &Arc<SandboxInfo>) -> Position<'_> {
    (info.started_at.as_nanosecond(), &info.id)
}

impl Local {
    pub(super) fn new_sandbox(
        &self,
        team: &Team,
        body: api::NewSandbox,
        default_timeout: Duration,
    ) -> Answer<NewSandbox> {
        let find_volume = |name: &str| self.node.volumes.server.find(team.as_str(), name).map(|volume| volume.id);
        self.rules.new_sandbox(team, body, default_timeout, find_volume)
    }

    async fn create(
        &self,
        caller: &Caller,
        body: api::NewSandbox,
        default_timeout: Duration,
        open_interpreter: bool,
    ) -> Answer<api::Sandbox> {
        let request_key = validate::request_key(caller, &body)?;
        let mut new = NewSandbox { request_key, ..self.new_sandbox(caller.team()?, body, default_timeout)? };
        new.ingress.open_interpreter = open_interpreter;
        Ok(self.view(&*self.node.sandboxes.create(new).await?))
    }

    fn matching(
        &self,
        caller: &Caller,
        filter: api::SandboxFilter,
        mut search: Search,
    ) -> Answer<Vec<Arc<SandboxInfo>>> {
        let (team, template) = (caller.team()?, filter.template.as_deref().map(untagged));
        let snapshot = template.and_then(|name| self.node.snapshots.get_local(team, name).ok());
        let template = snapshot.as_ref().map(|snapshot| snapshot.checkpoint.id.as_str()).or(template);
        search.ascending = filter.order == Some(Order::Asc);
        let pairs = filter.metadata.unwrap_or_default().0;
        search.labels.extend(pairs.into_iter().map(|(key, value)| Label::Metadata(key, value)));
        let states = filter.state.unwrap_or_default().0;
        let only_state = states.first().filter(|first| states.iter().all(|state| state == *first));
        search.labels.extend(only_state.map(|state| Label::Paused(*state == SandboxState::Paused)));
        Ok(self.node.sandboxes.search(search, |info| {
            caller.only_sandbox.as_ref().is_none_or(|id| id == info.id.as_str())
                && template.is_none_or(|template| template == info.template || template == views::alias(info))
                && filter.started_after.is_none_or(|time| info.started_at >= time)
        }))
    }
}

#[async_trait::async_trait]
impl Sandboxes for Local {
    async fn create_sandbox(&self, caller: &Caller, request: api::CreateSandbox) -> Answer<api::Sandbox> {
        self.create(caller, request.body, V2_TIMEOUT, false).await
    }

    /// Every sandbox has a token. A client that does not ask for `secure` may be a 1.x SDK, which sends none to the
    /// interpreter.
    async fn create_sandbox_v1(&self, caller: &Caller, request: api::CreateSandboxV1) -> Answer<api::Sandbox> {
        let is_secure = request.body.secure == Some(true);
        self.create(caller, request.body, V1_TIMEOUT, !is_secure).await
    }

    async fn list_sandboxes(&self, caller: &Caller, request: api::ListSandboxes) -> Answer<Page<api::ListedSandbox>> {
        let query = request.query;
        let (page, mut search) = (PageRequest::new(query.limit, &query.next_token)?, Search::by(caller.team()?));
        // One more item tells whether another page follows.
        (search.limit, search.after) = (page.limit + 1, page.after.map(|(time, id)| (time, id.to_owned())));
        let found = self.matching(caller, query.filter(), search)?;
        Ok(page.cut(&found, query.order == Some(Order::Asc), position, |info| views::listed(info)))
    }

    async fn list_sandboxes_v1(
        &self,
        caller: &Caller,
        request: api::ListSandboxesV1,
    ) -> Answer<Vec<api::ListedSandbox>> {
        let mut search = Search::by(caller.team()?);
        search.labels.push(Label::Paused(false));
        Ok(self.matching(caller, request.query, search)?.iter().map(|info| views::listed(info)).collect())
    }

    async fn get_sandbox(&self, caller: &Caller, request: api::GetSandbox) -> Answer<api::SandboxDetail> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        Ok(views::detail(&sandbox, &self.info.domain))
    }

    async fn kill_sandbox(&self, caller: &Caller, request: api::KillSandbox) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.kill().await?;
        Ok(())
    }

    async fn connect_sandbox(&self, caller: &Caller, request: api::ConnectSandbox) -> Answer<api::Connected> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        let resume = super::pauses::checked_resume(&sandbox, &request.body)?;
        let (session_id, resumed) = match request.body.session {
            Some(true) if resume.on_timeout.is_some() => {
                return Err(api::InvalidRequest::unsupported("autoPause with a session").into());
            }
            Some(true) => sandbox.open_session(resume).await?,
            _ => (None, sandbox.ensure_running(resume).await?),
        };
        Ok(api::Connected { sandbox: api::Sandbox { session_id, ..self.view(&sandbox) }, resumed })
    }

    async fn connect_sandbox_v1(&self, caller: &Caller, request: api::ConnectSandboxV1) -> Answer<api::Connected> {
        self.connect_sandbox(caller, api::ConnectSandbox { id: request.id, body: request.body.into() }).await
    }

    async fn set_timeout(&self, caller: &Caller, request: api::SetTimeout) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.set_timeout(request.body.timeout.duration()).await?;
        Ok(())
    }

    async fn refresh_sandbox(&self, caller: &Caller, request: api::RefreshSandbox) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.extend_timeout(request.body.duration.map_or(V1_TIMEOUT, Seconds::duration)).await?;
        Ok(())
    }

    async fn set_network(&self, caller: &Caller, request: api::SetNetwork) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        let sets_ingress = validate::sets_ingress(&request.body);
        let (policy, ingress) = validate::network(request.body)?;
        // The route of the create decides about the interpreter, and no network setting does.
        let present = Ingress { open_interpreter: ingress.open_interpreter, ..sandbox.info().ingress.clone() };
        if sets_ingress && ingress != present {
            return Err(ApiError::bad_request(
                "allowPublicTraffic, exposeLocalhostPorts, maskRequestHost and httpsPorts can be set only at a create",
            ));
        }
        self.node.sandboxes.set_policy(&sandbox, policy).await?;
        Ok(())
    }
}
