//! Forks, snapshots and rolls back sandboxes.

use aenv_api_types::{self as api, Page, Seconds, untagged};
use aenv_orchestrator::CheckpointInfo;
use http::StatusCode;

use super::{Local, lineage};
use crate::control::paging::{PageRequest, Position};
use crate::control::{Answer, ApiError, Caller, Snapshots, validate, views};

fn position(info: &CheckpointInfo) -> Position<'_> {
    (info.checkpoint.created_at.as_nanosecond(), &info.checkpoint.id)
}

/// A name without a tag finds all its tags.
fn is_called(info: &CheckpointInfo, wanted: &str) -> bool {
    let with_any_tag = |name: &str| name.split_once(':').is_some_and(|(name, _)| name == wanted);
    info.checkpoint.id.as_str() == untagged(wanted)
        || info.name.as_deref().is_some_and(|name| name == untagged(wanted) || with_any_tag(name))
}

#[async_trait::async_trait]
impl Snapshots for Local {
    async fn fork_sandbox(&self, caller: &Caller, request: api::ForkSandbox) -> Answer<Vec<api::ForkOutcome>> {
        let parent = self.visible_sandbox(caller, &request.id).await?;
        let new = validate::new_fork(caller, request, &self.rules.image_metadata_key)?;
        validate::check_child_metadata(&parent.info(), &new)?;
        Ok(views::fork_outcomes(self.node.sandboxes.fork(&parent, new).await?, &self.info.domain))
    }

    async fn create_snapshot(&self, caller: &Caller, request: api::CreateSnapshot) -> Answer<api::Snapshot> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        Ok(views::snapshot(&self.node.sandboxes.snapshot(&sandbox, validate::new_snapshot(caller, request)?).await?))
    }

    async fn roll_back(&self, caller: &Caller, request: api::RollBack) -> Answer<api::Sandbox> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        self.node
            .sandboxes
            .rollback(&sandbox, untagged(&request.body.snapshot_id), request.body.timeout.map(Seconds::duration))
            .await?;
        Ok(self.view(&sandbox))
    }

    async fn recover_sandbox(&self, _: &Caller, _: api::RecoverSandbox) -> Answer<api::Connected> {
        let message = "recovery is not supported by a node; send the call to a gateway of its cluster";
        Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message))
    }

    async fn list_snapshots(&self, caller: &Caller, request: api::ListSnapshots) -> Answer<Page<api::Snapshot>> {
        let query = request.query;
        let page = PageRequest::new(query.limit, &query.next_token)?;
        let mut found = self.node.snapshots.list(caller.team()?).await?;
        found.retain(|info| {
            query.sandbox_id.as_ref().is_none_or(|sandbox| sandbox == info.checkpoint.sandbox.as_str())
                && query.name.as_ref().is_none_or(|name| is_called(info, name))
                && query.metadata.as_ref().is_none_or(|filter| filter.matches(&info.checkpoint.metadata))
        });
        found.sort_by(|a, b| position(b).cmp(&position(a)));
        Ok(page.cut(&found, false, position, views::snapshot))
    }

    async fn get_snapshot(&self, caller: &Caller, request: api::GetSnapshot) -> Answer<api::Snapshot> {
        Ok(views::snapshot(&self.node.snapshots.find(caller.team()?, untagged(&request.id)).await?))
    }

    async fn get_lineage(&self, caller: &Caller, request: api::GetLineage) -> Answer<Vec<api::LineageEntry>> {
        lineage::list(&self.node, caller.team()?, request.query.id.as_deref()).await
    }
}
