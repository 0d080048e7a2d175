//! The operations that change a sandbox's record and leave its state alone: timeouts, sessions and the network policy.

use std::time::Duration;

use aenv_egress::Policy;
use jiff::Timestamp;

use super::{SandboxActor, State};
use crate::model::{Error, Result, SandboxError, SandboxInfo, Sessions, later, random_id};
use crate::sandbox::dependencies::{AgentRequest, SandboxVm, Vms};
use crate::sandbox::requests::Resume;

const MAX_SESSIONS: usize = 1024;

impl<V: Vms> SandboxActor<V> {
    pub(super) async fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        let now = self.now();
        self.change(|info| info.restart_timeout(now, timeout)).await
    }

    /// A sandbox that ran only for its sessions runs for its own sake from now on.
    pub(super) async fn extend_timeout(&mut self, timeout: Duration) -> Result<()> {
        let now = self.now();
        if self.info.has_sessions() {
            let end_sessions = |info: &mut SandboxInfo| {
                info.sessions = None;
                info.continue_countdown(now, timeout);
            };
            self.change(end_sessions).await?;
        } else if later(now, timeout) > self.info.ends_at {
            self.set_timeout(timeout).await?;
        }
        Ok(())
    }

    pub(super) async fn set_paused_retention(&mut self, retention: Option<Duration>) -> Result<()> {
        self.change(|info| info.lifecycle.paused_retention = retention).await?;
        match &self.state {
            State::Paused(paused) => self.shared.ownership.share_pause(&self.info, &paused.manifest).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn set_policy(&mut self, policy: Policy) -> Result<()> {
        if self.info.policy.rules.is_empty() && !policy.rules.is_empty() {
            self.ask_agent(AgentRequest::TrustAuthority).await?;
        }
        self.change(|info| info.policy = policy.clone()).await?;
        if let Some(run) = self.state.run() {
            run.vm.set_policy(policy);
        }
        Ok(())
    }

    pub(super) async fn open_session(&mut self, resume: Resume) -> Result<(Option<String>, bool)> {
        let (id, info) = (random_id(), self.info.clone());
        match info.paused_with_memory() {
            // Only a drain has paused the sandbox, and it was to go on anyway.
            Some(_) if info.evicted.is_some() && !info.has_sessions() => {
                return self.resume(resume, None).await.map(|()| (None, true));
            }
            Some(memory) => {
                let sessions = Sessions { ends: [(id.clone(), Timestamp::MIN)].into(), memory };
                self.resume(resume, Some(sessions)).await?;
            }
            None if info.has_sessions() => self.set_session(id.clone(), Some(resume.timeout)).await?,
            None => return Ok((None, false)),
        }
        Ok((Some(id), info.is_paused()))
    }

    /// Opens or renews a session. If there is no timeout, it removes the session.
    pub(super) async fn set_session(&mut self, id: String, timeout: Option<Duration>) -> Result<()> {
        let (mut sessions, now) = (self.info.sessions.clone().ok_or(SandboxError::NoSessions)?, self.now());
        sessions.ends.retain(|other, end| *other != id && *end > now);
        sessions.ends.extend(timeout.map(|timeout| (id, later(now, timeout))));
        if sessions.ends.len() > MAX_SESSIONS {
            return Err(Error::Invalid { what: "the number of a sandbox's sessions", rule: "at most 1,024" });
        }
        let ends_at = sessions.last_end().max(later(now, self.info.time_left.unwrap_or_default()));
        self.change(|info| (info.sessions, info.ends_at) = (Some(sessions), ends_at)).await
    }

    pub(super) async fn close_session(&mut self, id: String) -> Result<()> {
        if !self.info.has_sessions() {
            return Ok(());
        }
        self.set_session(id, None).await?;
        match &self.info.sessions {
            Some(sessions) if sessions.ends.is_empty() => self.pause_unasked(sessions.memory).await,
            _ => Ok(()),
        }
    }
}
