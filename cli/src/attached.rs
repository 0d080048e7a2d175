//! A command whose output and input pass exactly once, however often its connections are cut.
//!
//! Both are counted, and after a cut the guest is told the offset to go on from. The command is named by a tag of its
//! own, since after a rollback or a reboot its pid may be another's.

use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::process::{Envd, Event, Launch, Process};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a node may be out of reach. A pause may last any time.
const RECONNECT_LIMIT: Duration = Duration::from_secs(120);
/// The guest sends a keepalive every 90 seconds.
const SILENCE_LIMIT: Duration = Duration::from_secs(200);
/// The guest keeps output until it is acknowledged. This much fits in its memory.
const ACKNOWLEDGE_EVERY: u64 = 2 << 20;
/// Less is not worth a call at the end.
const WORTH_FREEING: u64 = 64 << 10;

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
    /// `None` for a guest that does not count its input.
    sent: Option<u64>,
}

pub async fn start(envd: &Envd, launch: Launch) -> Result<(Output, Input)> {
    let tag =
        format!("aenv-{}-{}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    let (selector, to_terminal, ends_at_pause) = (json!({"tag": tag}), launch.terminal.is_some(), launch.ends_at_pause);
    let stream = envd.start_counted(launch, &tag).await?;
    let sent = stream.is_counted.then_some(0);
    let input = Input { envd: envd.clone(), selector: selector.clone(), to_terminal, sent };
    Ok((Output { envd: envd.clone(), selector, stream, ends_at_pause, received: 0, acknowledged: 0 }, input))
}

/// Whether the way to the guest has failed, and the guest has refused nothing.
fn is_cut(error: &Error) -> bool {
    matches!(error, Error::Lost | Error::Cut(_) | Error::Unreachable { .. } | Error::Refused { status: 502..=504, .. })
}

impl Output {
    pub fn pid(&self) -> u64 {
        self.stream.pid
    }

    pub async fn next(&mut self) -> Result<Event> {
        self.acknowledge(ACKNOWLEDGE_EVERY).await;
        let event = loop {
            let event = match self.stream.is_counted {
                true => timeout(SILENCE_LIMIT, self.stream.message()).await.unwrap_or(Err(Error::Lost)),
                false => self.stream.message().await,
            };
            match event.and_then(|event| Event::of(&event)) {
                Ok(Some(event)) => break event,
                Ok(None) => {}
                Err(cause) if is_cut(&cause) => self.stream = self.reconnect(cause).await?,
                Err(error) => return Err(error),
            }
        };
        match &event {
            Event::Stdout(data) | Event::Stderr(data) => self.received += data.len() as u64,
            Event::Exit(_) => self.acknowledge(WORTH_FREEING).await,
        }
        Ok(event)
    }

    /// If this fails, the guest merely keeps the output for longer.
    async fn acknowledge(&mut self, at_least: u64) {
        if self.stream.is_counted && self.received - self.acknowledged >= at_least {
            let call = self.envd.call("Acknowledge", json!({"process": self.selector}), Some(self.received));
            let _ = timeout(RECONNECT_LIMIT, call).await;
            self.acknowledged = self.received;
        }
    }

    async fn reconnect(&self, cause: Error) -> Result<Process> {
        if !self.stream.is_counted {
            return Err(Error::NotResumable { cause: cause.into(), pid: self.pid() });
        }
        let mut last_seen = Instant::now();
        loop {
            // Connecting would resume a sandbox that traffic resumes.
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
                Err(error) if is_cut(&error) && last_seen.elapsed() < RECONNECT_LIMIT => sleep(RETRY_INTERVAL).await,
                Err(error) => return Err(Error::NotResumed { cause: cause.into(), refusal: error.into() }),
            }
        }
    }
}

impl Input {
    /// Says whether the command still takes input.
    pub async fn send(&mut self, data: &[u8]) -> Result<bool> {
        let is_open = self.call("SendInput", Envd::input(&self.selector, self.to_terminal, data)).await?;
        self.sent = self.sent.map(|sent| sent + data.len() as u64);
        Ok(is_open)
    }

    pub async fn close(self) -> Result<()> {
        self.call("CloseStdin", json!({"process": self.selector})).await.map(drop)
    }

    /// It tries for as long as it is waited for, as it is the output that tells when the command is out of reach.
    async fn call(&self, method: &str, message: Value) -> Result<bool> {
        loop {
            match self.envd.call(method, message.clone(), self.sent).await {
                Err(error) if is_cut(&error) && self.sent.is_none() => return Err(error),
                Err(error) if is_cut(&error) => sleep(RETRY_INTERVAL).await,
                outcome => return Ok(outcome.is_ok()),
            }
        }
    }
}
