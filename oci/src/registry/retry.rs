//! The policy for retrying requests.

use std::time::{Duration, SystemTime};

use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use crate::error::{Error, Result};

const ATTEMPTS: u32 = 6;
/// The number of attempts at a registry that refuses the connection or stops answering.
const ATTEMPTS_IF_UNREACHABLE: u32 = 3;
/// A registry that asks for a longer wait is not tried again.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct RetryPolicy {
    /// How long a transfer may go without a byte moving.
    pub stall: Duration,
    /// The pause before the first retry. Each later pause is twice as long.
    pub first_pause: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { stall: Duration::from_secs(30), first_pause: Duration::from_millis(200) }
    }
}

pub struct Backoff {
    first_pause: Duration,
    failures: u32,
}

impl RetryPolicy {
    pub fn backoff(self) -> Backoff {
        Backoff { first_pause: self.first_pause, failures: 0 }
    }

    pub async fn retry<T, F: Future<Output = Result<T>>>(self, attempt: impl Fn() -> F) -> Result<T> {
        let mut backoff = self.backoff();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => backoff.after(error).await?,
            }
        }
    }
}

impl Backoff {
    /// Waits for the next attempt, or returns the error if no attempt is left.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        let (attempts, asked) = match &error {
            Error::Unreachable { .. } => (ATTEMPTS_IF_UNREACHABLE, Duration::ZERO),
            Error::Broken { .. } => (ATTEMPTS, Duration::ZERO),
            Error::Busy { retry_after, .. } => (ATTEMPTS, retry_after.unwrap_or_default()),
            _ => return Err(error),
        };
        self.failures += 1;
        if self.failures >= attempts || asked > MAX_RETRY_AFTER {
            return Err(error);
        }
        // Jitter keeps layers that failed together from all being retried together.
        let pause = asked + (self.first_pause * (1 << (self.failures - 1))).mul_f64(rand::random_range(0.5..1.0));
        tracing::debug!(%error, ?pause, "trying the registry again");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

/// A date is measured against the server's own clock, which may differ from ours.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    match text(RETRY_AFTER)?.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok(),
    }
}
