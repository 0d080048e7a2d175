//! Pauses and resumes sandboxes.

use aenv_api_types as api;
use aenv_orchestrator::{Resume, Sandbox};

use super::Local;
use crate::control::{Answer, ApiError, Caller, Pauses, validate};

/// Refuses a size other than the sandbox's.
pub fn checked_resume(sandbox: &Sandbox, options: &api::ResumeOptions) -> Answer<Resume> {
    sandbox.info().size.require(options.cpu_count, options.memory_mb)?;
    Ok(validate::resume(options))
}

#[async_trait::async_trait]
impl Pauses for Local {
    async fn pause_sandbox(&self, caller: &Caller, request: api::PauseSandbox) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.pause(validate::pause(&request.body)).await?;
        Ok(())
    }

    async fn resume_sandbox(&self, caller: &Caller, request: api::ResumeSandbox) -> Answer<api::Sandbox> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        if request.body.session == Some(true) {
            return Err(ApiError::bad_request("session goes only with connect; call that instead"));
        }
        let may_shorten = request.body.timeout.is_some();
        sandbox.resume(Resume { may_shorten, ..checked_resume(&sandbox, &request.body)? }).await?;
        Ok(self.view(&sandbox))
    }

    async fn renew_session(&self, caller: &Caller, request: api::RenewSession) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.renew_session(request.session, request.body.timeout.duration()).await?;
        Ok(())
    }

    async fn close_session(&self, caller: &Caller, request: api::CloseSession) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        sandbox.close_session(request.session).await?;
        Ok(())
    }

    async fn set_paused_retention(&self, caller: &Caller, request: api::SetPausedRetention) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        let retention = self.rules.paused_retention(request.body.paused_retention_seconds.as_ref())?;
        sandbox.set_paused_retention(retention).await?;
        Ok(())
    }

    async fn reclaim(&self, caller: &Caller, request: api::Reclaim) -> Answer<()> {
        let sandbox = self.visible_sandbox(caller, &request.id).await?;
        self.node.sandboxes.reclaim(&sandbox).await?;
        Ok(())
    }
}
