//! The calls that create, list, pause, resume and end sandboxes.

use aenv_api_types::{
    self as api, CloseSession, ConnectSandbox, CreateSandbox, FailedSandbox, FailedSandboxQuery, GetLogs, GetSandbox,
    KillSandbox, ListFailedSandboxes, ListSandboxes, ListedSandbox, LogEntry, LogQuery, MAX_LOG_ENTRIES, NewSandbox,
    NewTimeout, PauseOptions, PauseSandbox, Reclaim, RefreshOptions, RefreshSandbox, RenewSession, ResumeOptions,
    ResumeSandbox, SandboxQuery, SandboxState, SetTimeout, WaitFor,
};

use super::{Api, WORK_LIMIT, seconds};
use crate::error::Result;
use crate::process::Envd;

/// The id and the token with which a client reaches a sandbox's agent.
#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub token: String,
}

impl From<api::Sandbox> for Sandbox {
    fn from(sandbox: api::Sandbox) -> Self {
        Self { id: sandbox.identity.sandbox_id, token: sandbox.access.envd_access_token }
    }
}

/// A session keeps a paused sandbox running for as long as a client works in it.
pub struct Session {
    pub sandbox: Sandbox,
    /// The session's id, or `None` if the sandbox is running independently of any session.
    pub id: Option<String>,
}

impl Api {
    /// Creates a sandbox. `template` may also be a snapshot's id or name.
    pub async fn create(&self, template: &str, timeout_seconds: u64) -> Result<Sandbox> {
        let (template_id, timeout) = (Some(template.to_owned()), Some(seconds(timeout_seconds)?));
        self.create_with(NewSandbox { template_id, timeout, ..NewSandbox::default() }).await
    }

    /// Creates a sandbox. The call has no time limit, because the node may have to convert an image first.
    pub async fn create_with(&self, body: NewSandbox) -> Result<Sandbox> {
        self.call_without_limit(CreateSandbox { body }).await.map(Sandbox::from)
    }

    /// Looks up a sandbox's access token. Unlike a connect, this does not change the sandbox's timeout.
    pub async fn get(&self, id: &str) -> Result<Sandbox> {
        let detail = self.call(GetSandbox { id: id.to_owned() }).await?;
        Ok(Sandbox { id: detail.listed.identity.sandbox_id, token: detail.access.envd_access_token })
    }

    pub async fn is_paused(&self, id: &str) -> Result<bool> {
        Ok(self.call(GetSandbox { id: id.to_owned() }).await?.listed.state == SandboxState::Paused)
    }

    pub async fn list(&self) -> Result<Vec<ListedSandbox>> {
        self.all_pages(|next_token| ListSandboxes { query: SandboxQuery { next_token, ..Default::default() } }).await
    }

    /// Lists the sandboxes that have failed, newest first.
    pub async fn failed(&self) -> Result<Vec<FailedSandbox>> {
        let page = |next_token| ListFailedSandboxes { query: FailedSandboxQuery { next_token, ..Default::default() } };
        self.all_pages(page).await
    }

    /// Returns the oldest entries from that Unix time on, up to [`MAX_LOG_ENTRIES`].
    pub async fn logs(&self, id: &str, from_ms: i64) -> Result<Vec<LogEntry>> {
        let query = LogQuery { cursor: Some(from_ms), limit: Some(MAX_LOG_ENTRIES), ..LogQuery::default() };
        Ok(self.call(GetLogs { id: id.to_owned(), query }).await?.logs)
    }

    pub async fn set_timeout(&self, id: &str, timeout_seconds: u64) -> Result<()> {
        self.call(SetTimeout { id: id.to_owned(), body: NewTimeout { timeout: seconds(timeout_seconds)? } }).await
    }

    /// Makes sure that a running sandbox lives at least this much longer. It resumes nothing.
    pub async fn refresh(&self, id: &str, timeout_seconds: u64) -> Result<()> {
        let body = RefreshOptions { duration: Some(seconds(timeout_seconds)?) };
        self.call_within(WORK_LIMIT, RefreshSandbox { id: id.to_owned(), body }).await
    }

    pub async fn kill(&self, id: &str) -> Result<()> {
        self.call(KillSandbox { id: id.to_owned() }).await
    }

    /// Pauses a sandbox. If `memory` is false, the node saves only the disk.
    pub async fn pause(&self, id: &str, memory: bool) -> Result<()> {
        self.pause_until(id, memory, WaitFor::Captured).await
    }

    pub async fn pause_until(&self, id: &str, memory: bool, wait_for: WaitFor) -> Result<()> {
        let body = PauseOptions { memory: Some(memory), wait_for: Some(wait_for), ..PauseOptions::default() };
        self.call_without_limit(PauseSandbox { id: id.to_owned(), body }).await
    }

    /// Resumes a paused sandbox, and fails for a running one. Without a timeout, the sandbox keeps the time that it had
    /// left. If `memory` is false, it boots from its disk.
    pub async fn resume(&self, id: &str, timeout_seconds: impl Into<Option<u64>>, memory: bool) -> Result<Sandbox> {
        let timeout = timeout_seconds.into().map(seconds).transpose()?;
        let body = ResumeOptions { timeout, memory: Some(memory), ..ResumeOptions::default() };
        self.call_within(WORK_LIMIT, ResumeSandbox { id: id.to_owned(), body }).await.map(Sandbox::from)
    }

    /// Resumes a paused sandbox until the client closes the session or fails to renew it for `timeout_seconds`.
    pub async fn open_session(&self, id: &str, timeout_seconds: u64) -> Result<Session> {
        let timeout = Some(seconds(timeout_seconds)?);
        let body = ResumeOptions { timeout, session: Some(true), ..ResumeOptions::default() };
        let mut sandbox = self.call_within(WORK_LIMIT, ConnectSandbox { id: id.to_owned(), body }).await?.sandbox;
        Ok(Session { id: sandbox.session_id.take(), sandbox: sandbox.into() })
    }

    pub async fn renew_session(&self, id: &str, session: &str, timeout_seconds: u64) -> Result<()> {
        let body = NewTimeout { timeout: seconds(timeout_seconds)? };
        self.call(RenewSession { id: id.to_owned(), session: session.to_owned(), body }).await
    }

    pub async fn close_session(&self, id: &str, session: &str) -> Result<()> {
        self.call(CloseSession { id: id.to_owned(), session: session.to_owned() }).await
    }

    pub async fn reclaim(&self, id: &str) -> Result<()> {
        self.call_within(WORK_LIMIT, Reclaim { id: id.to_owned() }).await
    }

    pub fn envd(&self, sandbox: &Sandbox) -> Envd {
        Envd::new(self.client.clone(), self.credentials.url.clone(), sandbox.clone()).on(self.clone())
    }
}
