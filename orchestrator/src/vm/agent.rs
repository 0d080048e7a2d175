//! The client of the guest agent's control port.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read};
use std::time::{Duration, Instant, SystemTime};

use aenv_proto::guest::{
    CONTROL_PORT, Clock, Edit, Identity, ImageSettings, Lag, LayerOutcome, LogLine, Protocol, Role, Run, RunEvent,
    Trust, Usage, VolumeMount, Wake,
};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::Method;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::connector::GuestConnector;
use super::http::{self, Body, Connection, Refusal};
use crate::model::{Error, Result, SandboxInfo, VmError};

const HOSTNAME: &str = "sandbox";
/// A guest's clock is behind by as long as the request that set it was under way.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);
/// Room for 16 KiB of output in which every byte is escaped.
const MAX_EVENT_BYTES: usize = 128 << 10;
const MAX_REPORT_BYTES: usize = 8 << 20;
const OUTDATED_POLL: Duration = Duration::from_secs(5);

pub struct Agent(Connection);

impl Agent {
    pub async fn connect(connector: &GuestConnector) -> Result<Self> {
        let connection = Connection::over(connector.connect(CONTROL_PORT).await?).await;
        connection.map(Self).map_err(|error| VmError::Agent { step: "connecting", cause: error.to_string() }.into())
    }

    /// Waits until a booting guest's agent answers. The caller bounds the wait.
    pub async fn after_boot(connector: &GuestConnector) -> Result<Self> {
        loop {
            // A new attempt beats TCP's growing pauses between its own.
            match tokio::time::timeout(Duration::from_secs(1), Self::connect(connector)).await {
                Ok(Ok(mut agent)) => return agent.check_health().await.map(|()| agent),
                Ok(Err(Error::Vm(VmError::PortClosed(_) | VmError::Connect { .. }))) | Err(_) => {}
                Ok(Err(error)) => return Err(error),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Resolves, to an error, only if a booting guest turns out to have the first release's agent, which is not where
    /// [`Self::after_boot`] looks for it.
    pub async fn outdated(connector: &GuestConnector) -> Error {
        loop {
            tokio::time::sleep(OUTDATED_POLL).await;
            let attempt = connector.connect_as(Protocol::RELEASED, CONTROL_PORT);
            if let Ok(Ok(_)) = tokio::time::timeout(OUTDATED_POLL, attempt).await {
                let cause = "it is that of an earlier release; put this release's vmlinux and initrd in guest_dir";
                return VmError::Agent { step: "connecting", cause: cause.to_owned() }.into();
            }
        }
    }

    /// A guest whose pages are not cached may take longer than one attempt waits. The caller bounds the wait.
    pub async fn after_restore(connector: &GuestConnector) -> Result<Self> {
        loop {
            match Self::connect(connector).await {
                Err(Error::Vm(VmError::Connect { source, .. })) if source.kind() == io::ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
        }
    }

    /// The agent's protocol level, which is known once it has answered a call.
    pub fn protocol(&self) -> Protocol {
        self.0.protocol
    }

    pub async fn prepare(&mut self, prepare: &ImageSettings) -> Result<()> {
        self.call(Method::POST, "/prepare", http::json(prepare)).await
    }

    pub async fn set_image(&mut self, image: &ImageSettings) -> Result<()> {
        self.call(Method::POST, "/image", http::json(image)).await
    }

    pub async fn check_health(&mut self) -> Result<()> {
        self.call(Method::GET, "/health", Body::default()).await
    }

    /// Gives a restored guest the time, randomness of its own, its token and its variables.
    pub async fn identify_as(&mut self, sandbox: &SandboxInfo) -> Result<()> {
        self.give_identity(&sandbox.access_token, sandbox.ingress.open_interpreter, sandbox.variables()).await
    }

    /// Prepares a restored guest in the same way when it belongs to no sandbox.
    pub async fn identify(&mut self, access_token: &str, env: BTreeMap<String, String>) -> Result<()> {
        self.give_identity(access_token, false, env).await
    }

    async fn give_identity(
        &mut self,
        access_token: &str,
        open_interpreter: bool,
        env: BTreeMap<String, String>,
    ) -> Result<()> {
        let identity = Identity {
            clock: now(),
            entropy: rand::random(),
            hostname: HOSTNAME.to_owned(),
            access_token: Some(access_token.to_owned()),
            open_interpreter,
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

    /// Sets the clock of a guest whose first request may be slow.
    pub async fn set_clock_surely(&mut self) -> Result<()> {
        self.greet("/clock", http::json(&now())).await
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

    pub async fn trim(&mut self) -> Result<()> {
        self.call(Method::POST, "/trim", Body::default()).await
    }

    pub async fn format(&mut self) -> Result<()> {
        self.call(Method::POST, "/format", Body::default()).await
    }

    pub async fn apply_layer(&mut self, tar: impl Read + Send + 'static) -> Result<LayerOutcome> {
        self.ask_with(Method::POST, "/layer", http::stream(tar)).await
    }

    /// The guest answers again once it has its role.
    pub async fn wake(mut self, role: Role) -> Result<()> {
        self.call(Method::POST, "/wake", http::json(&Wake { role, clock: now(), entropy: rand::random() })).await
    }

    pub async fn exercise(&mut self) -> Result<()> {
        self.call(Method::POST, "/exercise", Body::default()).await
    }

    /// Counts the guest's processes. Returns `None` for the first release's agent, which cannot.
    pub async fn count_programs(&mut self) -> Result<Option<u32>> {
        match self.ask(Method::GET, "/programs").await {
            Err(Error::Vm(VmError::Refused { .. })) => Ok(None),
            count => count.map(Some),
        }
    }

    pub async fn rehearse(&mut self) -> Result<()> {
        self.call(Method::POST, "/rehearse", Body::default()).await
    }

    /// Returns the exit code.
    pub async fn run(&mut self, run: &Run, mut output: impl FnMut(String)) -> Result<i32> {
        let exchange = async {
            let body = self.0.open(Method::POST, "/run", http::json(run)).await?.into_data_stream();
            let reader = StreamReader::new(body.map_err(io::Error::other));
            let (mut lines, mut exit) =
                (FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_EVENT_BYTES)), None);
            while let Some(line) = lines.next().await {
                match serde_json::from_str(&line.map_err(io::Error::other)?)? {
                    RunEvent::Output(text) => output(text),
                    RunEvent::Exit(code) => exit = Some(code),
                }
            }
            exit.ok_or_else(|| io::Error::other("the answer ended before the command did"))
        };
        exchange.await.map_err(failed("/run"))
    }

    pub async fn edit(&mut self, edit: &Edit, tar: impl Read + Send + 'static) -> Result<()> {
        let line = Cursor::new(serde_json::to_string(edit)? + "\n");
        self.call(Method::POST, "/edit", http::stream(line.chain(tar))).await
    }

    pub async fn add_account(&mut self, name: &str) -> Result<()> {
        self.call(Method::POST, "/account", http::json(&name)).await
    }

    pub async fn freeze(&mut self) -> Result<()> {
        self.call(Method::POST, "/freeze", Body::default()).await
    }

    /// Says whether the guest has volumes mounted.
    pub async fn hang_up(&mut self) -> Result<bool> {
        self.ask(Method::POST, "/hang-up").await
    }

    pub async fn trust(&mut self, certificate: &str) -> Result<()> {
        self.call(Method::POST, "/trust", http::json(&Trust { certificate: certificate.to_owned() })).await
    }

    pub async fn mount_volumes(&mut self, mounts: &[VolumeMount]) -> Result<()> {
        self.call(Method::POST, "/volumes", http::json(&mounts)).await
    }

    pub async fn usage(&mut self) -> Result<Usage> {
        self.ask(Method::GET, "/usage").await
    }

    pub async fn log(&mut self) -> Result<Vec<LogLine>> {
        self.ask(Method::GET, "/log").await
    }

    async fn ask<T: DeserializeOwned>(&mut self, method: Method, route: &'static str) -> Result<T> {
        self.ask_with(method, route, Body::default()).await
    }

    async fn ask_with<T: DeserializeOwned>(&mut self, method: Method, route: &'static str, body: Body) -> Result<T> {
        let exchange = async {
            let body = Limited::new(self.0.open(method, route, body).await?, MAX_REPORT_BYTES);
            Ok(serde_json::from_slice(&body.collect().await.map_err(io::Error::other)?.to_bytes())?)
        };
        exchange.await.map_err(failed(route))
    }

    async fn call(&mut self, method: Method, step: &'static str, body: Body) -> Result<()> {
        self.0.call(method, step, body).await.map_err(failed(step))
    }
}

fn failed(step: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |error| match error.downcast() {
        Ok(Refusal(cause)) => VmError::Refused { step, cause }.into(),
        Err(error) => VmError::Agent { step, cause: error.to_string() }.into(),
    }
}

fn now() -> Clock {
    Clock { unix_nanos: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64 }
}
