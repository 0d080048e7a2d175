//! Runs a command whose output and input are delivered exactly once, however often its connections break.
//!
//! The client counts the bytes in both directions. After a disconnect, it tells the guest the offset to continue from.
//! It selects the command by a unique tag, since after a rollback or a reboot the pid may belong to another process.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::process::{Envd, Event, Launch, Process};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long the client keeps trying to reach the node. The time for which the sandbox is paused does not count.
const RECONNECT_LIMIT: Duration = Duration::from_secs(120);
/// The guest sends a keepalive every 90 seconds, so a silence of this length means that the connection is lost.
const SILENCE_LIMIT: Duration = Duration::from_secs(200);
/// The guest keeps output until the client acknowledges it. This many bytes fit in the guest's memory.
const ACKNOWLEDGE_EVERY: u64 = 2 << 20;
/// When the command exits, the client acknowledges the remaining output only if there is at least this much. Freeing
/// less is not worth a request.
const MIN_FINAL_ACK: u64 = 64 << 10;

pub struct Output {
    envd: Envd,
    selector: Value,
    stream: Process,
    ends_at_pause: bool,
    received: u64,
    acknowledged: u64,
}

pub struct Input {
    envd: Envd,
    selector: Value,
    to_terminal: bool,
    /// The bytes sent so far, or `None` if the guest does not support offsets.
    sent: Option<u64>,
}

pub async fn start(envd: &Envd, launch: Launch) -> Result<(Output, Input)> {
    let tag =
        format!("aenv-{}-{}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    let (selector, to_terminal, ends_at_pause) = (json!({"tag": tag}), launch.terminal.is_some(), launch.ends_at_pause);
    let stream = envd.start_resumable(launch, &tag).await?;
    let sent = stream.has_offsets.then_some(0);
    let input = Input { envd: envd.clone(), selector: selector.clone(), to_terminal, sent };
    Ok((Output { envd: envd.clone(), selector, stream, ends_at_pause, received: 0, acknowledged: 0 }, input))
}

/// Returns whether the connection to the guest failed, as opposed to the guest refusing the request.
fn is_disconnect(error: &Error) -> bool {
    matches!(error, Error::Lost | Error::Cut(_) | Error::Unreachable { .. } | Error::Refused { status: 502..=504, .. })
}

impl Output {
    pub fn pid(&self) -> u64 {
        self.stream.pid
    }

    pub async fn next(&mut self) -> Result<Event> {
        self.acknowledge(ACKNOWLEDGE_EVERY).await;
        let event = loop {
            let event = match self.stream.has_offsets {
                true => timeout(SILENCE_LIMIT, self.stream.message()).await.unwrap_or(Err(Error::Lost)),
                false => self.stream.message().await,
            };
            match event.and_then(|event| Event::of(&event)) {
                Ok(Some(event)) => break event,
                Ok(None) => {}
                Err(cause) if is_disconnect(&cause) => self.stream = self.reconnect(cause).await?,
                Err(error) => return Err(error),
            }
        };
        match &event {
            Event::Stdout(data) | Event::Stderr(data) => self.received += data.len() as u64,
            Event::Exit(_) => self.acknowledge(MIN_FINAL_ACK).await,
        }
        Ok(event)
    }

    /// Tells the guest that it may free the received output. A failure is ignored, because the guest then only keeps
    /// the output for longer.
    async fn acknowledge(&mut self, at_least: u64) {
        if self.stream.has_offsets && self.received - self.acknowledged >= at_least {
            let call = self.envd.call("Acknowledge", json!({"process": self.selector}), Some(self.received));
            let _ = timeout(RECONNECT_LIMIT, call).await;
            self.acknowledged = self.received;
        }
    }

    async fn reconnect(&self, cause: Error) -> Result<Process> {
        if !self.stream.has_offsets {
            return Err(Error::NotResumable { cause: cause.into(), pid: self.pid() });
        }
        let mut last_seen = Instant::now();
        loop {
            // The client checks for a pause first, because connecting would resume a sandbox that resumes on traffic.
            let attempt = match self.envd.is_paused().await {
                Ok(true) if self.ends_at_pause => return Err(cause),
                Ok(true) => {
                    last_seen = Instant::now();
                    Err(Error::Lost)
                }
                Ok(false) => self.envd.connect(&self.selector, self.received).await,
                Err(error) => Err(error),
            };
            match attempt {
                Ok(stream) => return Ok(stream),
                Err(error) if is_disconnect(&error) && last_seen.elapsed() < RECONNECT_LIMIT => {
                    sleep(RETRY_INTERVAL).await
                }
                Err(error) => return Err(Error::NotResumed { cause: cause.into(), refusal: error.into() }),
            }
        }
    }
}

impl Input {
    /// Sends input, and returns whether the command still accepts input.
    pub async fn send(&mut self, data: &[u8]) -> Result<bool> {
        let is_open = self.call("SendInput", Envd::input(&self.selector, self.to_terminal, data)).await?;
        self.sent = self.sent.map(|sent| sent + data.len() as u64);
        Ok(is_open)
    }

    pub async fn close(self) -> Result<()> {
        self.call("CloseStdin", json!({"process": self.selector})).await.map(drop)
    }

    /// Retries until the caller drops the future. It needs no time limit, because [`Output`] reports when the command
    /// is unreachable.
    async fn call(&self, method: &str, message: Value) -> Result<bool> {
        loop {
            match self.envd.call(method, message.clone(), self.sent).await {
                Err(error) if is_disconnect(&error) && self.sent.is_none() => return Err(error),
                Err(error) if is_disconnect(&error) => sleep(RETRY_INTERVAL).await,
                outcome => return Ok(outcome.is_ok()),
            }
        }
    }
}
