//! Reports the metrics, logs and failures of sandboxes.

use std::sync::Arc;

use aenv_api_types::{self as api, Page};
use aenv_orchestrator::Failure;
use futures_util::future::join_all;

use super::{Local, logs};
use crate::control::paging::{PageRequest, Position};
use crate::control::{Answer, ApiError, Caller, Monitoring, views};

const MAX_SANDBOXES: usize = 100;

fn position(failure: &Arc<Failure>) -> Position<'_> {
    (failure.failed_at.as_nanosecond(), &failure.id)
}

impl Local {
    async fn newest_metric(&self, caller: &Caller, id: String) -> Option<(String, api::Metric)> {
        let team = caller.team().ok()?;
        let sandbox = self.node.sandboxes.get(&id).ok().filter(|sandbox| team.sees(&sandbox.info().team))?;
        Some((id, self.sampler.samples(&sandbox).await.ok()?.last()?.view(&sandbox)))
    }
}

#[async_trait::async_trait]
impl Monitoring for Local {
    async fn get_metrics(&self, caller: &Caller, request: api::GetMetrics) -> Answer<Vec<api::Metric>> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        let seconds = request.query.start.unwrap_or(i64::MIN)..=request.query.end.unwrap_or(i64::MAX);
        if seconds.is_empty() {
            return Err(ApiError::bad_request("start must not be after end"));
        }
        let samples = self.sampler.samples(&sandbox).await?;
        let metrics = samples.iter().map(|sample| sample.view(&sandbox));
        Ok(metrics.filter(|metric| seconds.contains(&metric.timestamp_unix)).collect())
    }

    /// A sandbox that has no sample is left out.
    async fn get_newest_metrics(&self, caller: &Caller, request: api::GetNewestMetrics) -> Answer<api::NewestMetrics> {
        let ids = request.query.sandbox_ids.0;
        if ids.len() > MAX_SANDBOXES {
            return Err(ApiError::bad_request(format!("sandbox_ids may name at most {MAX_SANDBOXES}")));
        }
        let found = join_all(ids.into_iter().map(|id| self.newest_metric(caller, id))).await;
        Ok(api::NewestMetrics { sandboxes: found.into_iter().flatten().collect() })
    }

    async fn list_failed_sandboxes(
        &self,
        caller: &Caller,
        request: api::ListFailedSandboxes,
    ) -> Answer<Page<api::FailedSandbox>> {
        let (team, query) = (caller.team()?, request.query);
        let page = PageRequest::new(query.limit, &query.next_token)?;
        let mut found = self.node.sandboxes.failed(team);
        found.extend(self.node.cluster.lost(team).await?);
        found.retain(|failure| query.metadata.as_ref().is_none_or(|filter| filter.matches(&failure.metadata)));
        found.sort_by(|a, b| position(b).cmp(&position(a)));
        Ok(page.cut(&found, false, position, |failure| views::failed(failure)))
    }

    async fn get_logs(&self, caller: &Caller, request: api::GetLogs) -> Answer<api::Logs> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        Ok(api::Logs { logs: logs::read(&sandbox, &request.query).await? })
    }

    async fn get_logs_v1(&self, caller: &Caller, request: api::GetLogsV1) -> Answer<api::LogsV1> {
        Ok(self.get_logs(caller, api::GetLogs { id: request.id, query: request.query.into() }).await?.into())
    }
}
