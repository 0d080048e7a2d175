//! The client of the guest agent's control port.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use aenv_proto::guest::{CONTROL_PORT, Clock, Identity, Lag, Prepare};
use hyper::Method;

use crate::error::{Error, Result};
use crate::http::{self, Body, Connection};
use crate::link::Link;

const HOSTNAME: &str = "sandbox";
/// A guest's clock is behind by as long as the request that set it was under way.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);

pub struct Agent(Connection);

impl Agent {
    pub async fn connect(link: &Link) -> Result<Self> {
        let connection = Connection::over(link.connect(CONTROL_PORT).await?).await;
        connection.map(Self).map_err(|error| Error::Agent { step: "connecting", cause: error.to_string() })
    }

    /// Waits until a booting guest's agent answers. The caller bounds the wait.
    pub async fn after_boot(link: &Link) -> Result<Self> {
        loop {
            // A new attempt beats TCP's growing pauses between its own.
            match tokio::time::timeout(Duration::from_secs(1), Self::connect(link)).await {
                Ok(Ok(mut agent)) => return agent.check_health().await.map(|()| agent),
                Ok(Err(Error::PortClosed(_) | Error::Connect { .. })) | Err(_) => {}
                Ok(Err(error)) => return Err(error),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn prepare(&mut self, prepare: &Prepare) -> Result<()> {
        self.call(Method::POST, "/prepare", http::json(prepare)).await
    }

    pub async fn set_image(&mut self, image: &Prepare) -> Result<()> {
        self.call(Method::POST, "/image", http::json(image)).await
    }

    pub async fn check_health(&mut self) -> Result<()> {
        self.call(Method::GET, "/health", Body::default()).await
    }

    /// Gives a restored guest the time, randomness of its own, its token and its variables.
    pub async fn identify(&mut self, access_token: &str, env: BTreeMap<String, String>) -> Result<()> {
        let identity = Identity {
            clock: now(),
            entropy: rand::random(),
            hostname: HOSTNAME.to_owned(),
            access_token: Some(access_token.to_owned()),
            env,
        };
        self.greet("/identity", http::json(&identity)).await
    }

    /// Gives a restored guest the time alone.
    pub async fn resume(&mut self) -> Result<()> {
        self.greet("/resume", http::json(&now())).await
    }

    async fn greet(&mut self, route: &'static str, with_clock: Body) -> Result<()> {
        let sent = Instant::now();
        self.call(Method::POST, route, with_clock).await?;
        // The first request after a restore is the slow one.
        if sent.elapsed() > CLOCK_TOLERANCE {
            self.set_clock().await?;
        }
        Ok(())
    }

    pub async fn set_clock(&mut self) -> Result<()> {
        self.call(Method::POST, "/clock", http::json(&now())).await
    }

    pub async fn catch_up(&mut self, lag: Duration) -> Result<()> {
        self.call(Method::POST, "/catch-up", http::json(&Lag { nanos: lag.as_nanos() as u64 })).await
    }

    pub async fn sync(&mut self) -> Result<()> {
        self.call(Method::POST, "/sync", Body::default()).await
    }

    pub async fn format(&mut self) -> Result<()> {
        self.call(Method::POST, "/format", Body::default()).await
    }

    pub async fn apply_layer(&mut self, tar: Body) -> Result<()> {
        self.call(Method::POST, "/layer", tar).await
    }

    async fn call(&mut self, method: Method, step: &'static str, body: Body) -> Result<()> {
        self.0.call(method, step, body).await.map_err(|error| Error::Agent { step, cause: error.to_string() })
    }
}

fn now() -> Clock {
    Clock { unix_nanos: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 }
}
