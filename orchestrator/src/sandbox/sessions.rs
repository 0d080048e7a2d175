//! Resuming a paused sandbox only for as long as somebody works in it.
//!
//! Its countdown stays stopped meanwhile, and it is paused again when its last session is closed or runs out. A call
//! that gives it a timeout ends the sessions and leaves it running.

use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::actor::SandboxActor;
use super::{Resume, Sandbox};
use crate::model::{Error, Result, Sessions, later, random_id};

const MAX_SESSIONS: usize = 1024;

impl Sandbox {
    /// Returns the id of a session that lasts for the timeout, and whether the sandbox had to be resumed. One that runs
    /// without sessions gets none, and is left as it is.
    pub async fn open_session(&self, resume: Resume) -> Result<(Option<String>, bool)> {
        self.ask(move |owner| owner.open_session(resume).boxed()).await
    }

    /// Counts from now.
    pub async fn renew_session(&self, id: String, timeout: Duration) -> Result<()> {
        self.ask(move |owner| owner.set_session(id, Some(timeout)).boxed()).await
    }

    /// Pauses the sandbox if it was the last. Closing one that is over does nothing.
    pub async fn close_session(&self, id: String) -> Result<()> {
        self.ask(move |owner| owner.close_session(id).boxed()).await
    }
}

impl SandboxActor {
    async fn open_session(&mut self, resume: Resume) -> Result<(Option<String>, bool)> {
        let (id, info) = (random_id(), self.sandbox.info());
        match info.paused_with_memory() {
            // Only a drain has paused it, and it was to go on anyway.
            Some(_) if info.evicted.is_some() && info.sessions.is_none() => {
                return self.resume(resume).await.map(|()| (None, true));
            }
            Some(memory) => {
                let sessions = Sessions { ends: [(id.clone(), Timestamp::MIN)].into(), memory };
                self.resume_for(resume, Some(sessions)).await?;
            }
            None if info.sessions.is_some() => self.set_session(id.clone(), Some(resume.timeout)).await?,
            None => return Ok((None, false)),
        }
        Ok((Some(id), info.is_paused()))
    }

    /// Without a timeout it is removed.
    async fn set_session(&mut self, id: String, timeout: Option<Duration>) -> Result<()> {
        let (mut info, now) = (self.info(), Timestamp::now());
        let sessions = info.sessions.as_mut().ok_or(Error::NoSessions)?;
        sessions.ends.retain(|other, end| *other != id && *end > now);
        sessions.ends.extend(timeout.map(|timeout| (id, later(now, timeout))));
        if sessions.ends.len() > MAX_SESSIONS {
            return Err(Error::Invalid { what: "the number of a sandbox's sessions", rule: "at most 1,024" });
        }
        info.ends_at = sessions.last_end().max(later(now, info.time_left.unwrap_or_default()));
        self.commit(info).await
    }

    async fn close_session(&mut self, id: String) -> Result<()> {
        if self.sandbox.info().sessions.is_none() {
            return Ok(());
        }
        self.set_session(id, None).await?;
        match &self.sandbox.info().sessions {
            Some(Sessions { ends, memory }) if ends.is_empty() => self.pause_unasked(*memory).await,
            _ => Ok(()),
        }
    }
}
