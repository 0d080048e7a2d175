//! HTTP to a guest's agent. A guest may have replaced it, so what it answers is bounded.

use std::fmt::Display;
use std::sync::Arc;

use aenv_orchestrator::{GuestConnector, Node, Sandbox, Team};
use aenv_proto::guest::{ENVD_PORT, Protocol};
use aenv_service::tasks::spawn_background;
use axum::body::{Body, Bytes};
use axum::http::request::Builder;
use axum::http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tonic::{Code, Status};

use super::fields::required;
use super::{Answer, status};

const MAX_ANSWER_BYTES: usize = 64 << 10;

/// One VM of a sandbox. After a pause or a rollback, a pid means something else.
pub struct Guest {
    sandbox: Arc<Sandbox>,
    link: GuestConnector,
    connection: Option<SendRequest<Body>>,
}

/// Not `Unavailable`, which invites a retry: part of the work may have been done.
pub fn cut(cause: impl Display) -> Status {
    status::bounded(Code::Aborted, &format!("the connection to the guest was cut: {cause}"))
}

pub fn garbled(cause: impl Display) -> Status {
    status::bounded(Code::Internal, &format!("the guest's agent broke its protocol: {cause}"))
}

pub async fn whole(answer: Incoming) -> Answer<Bytes> {
    match Limited::new(answer, MAX_ANSWER_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) if error.is::<hyper::Error>() => Err(cut(error)),
        Err(error) => Err(garbled(error)),
    }
}

impl Guest {
    /// Resumes a sandbox that traffic resumes.
    pub async fn find(node: &Arc<Node>, team: &Team, sandbox_id: &str) -> Answer<Self> {
        let sandbox = node
            .cluster
            .find_sandbox_of(team, &required("sandbox_id", sandbox_id.to_owned())?)
            .await
            .map_err(status::of_node)?;
        let link = sandbox.connector().await.map_err(status::of_node)?;
        Ok(Self { sandbox, link, connection: None })
    }

    /// Makes the error of a call that was cut say what became of the sandbox.
    pub fn explainer(&self) -> impl Fn(Status) -> Status + use<> {
        let link = self.link.clone();
        move |status| link.disconnect_reason().filter(|_| status.code() == Code::Aborted).map_or(status, cut)
    }

    /// Returns the same VM, over a connection of its own.
    pub fn another(&self) -> Self {
        Self { sandbox: self.sandbox.clone(), link: self.link.clone(), connection: None }
    }

    pub fn protocol(&self) -> Protocol {
        self.sandbox.info().protocol
    }

    pub fn request(&self, method: Method, path: &str) -> Builder {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        request.header("x-access-token", &self.sandbox.info().access_token)
    }

    /// The previous answer must have been read to its end.
    pub async fn send(&mut self, request: Builder, body: Body) -> Answer<Incoming> {
        let request = request.body(body).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let mut kept = self.connection.take();
        if let Some(connection) = &mut kept
            && connection.ready().await.is_err()
        {
            kept = None;
        }
        let connection = match kept {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let (head, answer) = self.connection.insert(connection).send_request(request).await.map_err(cut)?.into_parts();
        if head.status == StatusCode::OK {
            return Ok(answer);
        }
        #[derive(Deserialize)]
        struct Refusal {
            message: String,
        }
        let Refusal { message } = serde_json::from_slice(&whole(answer).await?).map_err(garbled)?;
        // That is how the agent refuses an unknown user. The caller's key is not at fault.
        let code = if head.status == StatusCode::UNAUTHORIZED { StatusCode::BAD_REQUEST } else { head.status };
        Err(status::of_http(code.as_u16(), &message))
    }

    async fn connect(&self) -> Answer<SendRequest<Body>> {
        let gone = || cut("its VM is gone");
        // Cleaning up after a call must not resume the sandbox.
        if self.sandbox.info().is_paused() {
            return Err(gone());
        }
        let stream = self.sandbox.connect(ENVD_PORT).await;
        let is_same = |link: GuestConnector| link.name() == self.link.name();
        if self.sandbox.info().is_paused() || !self.sandbox.connector().await.is_ok_and(is_same) {
            return Err(gone());
        }
        let (connection, driver) =
            http1::handshake(TokioIo::new(stream.map_err(status::of_node)?)).await.map_err(cut)?;
        // It ends when the connection and its answer are dropped.
        spawn_background("drive a connection to a guest", driver);
        Ok(connection)
    }
}
