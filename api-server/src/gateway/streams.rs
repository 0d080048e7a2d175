//! What passes through unread: traffic for guests, WebSockets, files, and gRPC's commands.

use aenv_cluster::Key;
use aenv_cluster::wire::SandboxSummary;
use aenv_proto::guest::ENVD_PORT;
use aenv_proto::public::exec_request::Input;
use aenv_proto::public::{AttachRequest, Command, ExecRequest, File, UploadRequest};
use aenv_service::tasks::spawn_background;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use prost::Message;

use super::Gateway;
use super::cluster::{NodeClient, POLL};
use crate::api::Answer;
use crate::error::ApiError;
use crate::grpc::status;
use crate::proxy::route::{self, Target};
use crate::proxy::{OPEN_CORS, join, without_port};

const SERVICE: &str = "/aenv.v1.Sandboxes/";
/// A flag and a length.
const PREFIX_BYTES: usize = 5;
/// As on a node.
const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub fn is_for_a_guest(path: &str) -> bool {
    matches!(path.strip_prefix(SERVICE), Some("Run" | "Exec" | "Attach" | "Upload" | "Download"))
}

fn sandbox_in(path: &str, message: &[u8]) -> Option<String> {
    match path.strip_prefix(SERVICE)? {
        "Run" => Some(Command::decode(message).ok()?.sandbox_id),
        "Attach" => Some(AttachRequest::decode(message).ok()?.sandbox_id),
        "Upload" => Some(UploadRequest::decode(message).ok()?.file?.sandbox_id),
        "Download" => Some(File::decode(message).ok()?.sandbox_id),
        _ => match ExecRequest::decode(message).ok()?.input? {
            Input::Start(command) => Some(command.sandbox_id),
            Input::Stdin(_) | Input::Resize(_) => None,
        },
    }
}

/// Where the first message ends, once that is known.
fn end_of_message(bytes: &[u8]) -> Option<usize> {
    Some(PREFIX_BYTES + u32::from_be_bytes(bytes.get(1..PREFIX_BYTES)?.try_into().ok()?) as usize)
}

impl Gateway {
    /// `None` for a request to the control API.
    pub fn guest_of(&self, request: &Request) -> Option<Answer<Target>> {
        let by_signature = || {
            let (is_by, view) = (route::signature(request)?, self.cluster.read());
            let signer =
                view.directory.nodes().flat_map(|(_, node)| node.sandboxes()).find(|entry| is_by(&entry.access_token));
            let unknown = || ApiError::new(StatusCode::UNAUTHORIZED, "the signature is that of no sandbox");
            Some(signer.map(|entry| Target { id: entry.id.clone(), port: ENVD_PORT }).ok_or_else(unknown))
        };
        route::by_headers(request.headers())
            .or_else(|| route::by_host(request.headers(), without_port(&self.site.domain)).map(Ok))
            .or_else(by_signature)
    }

    pub async fn to_guest(&self, target: Answer<Target>, request: Request) -> Response {
        let exchange = async { self.pass_to_sandbox(&target?.id, request).await };
        exchange.await.unwrap_or_else(|error| (OPEN_CORS, error).into_response())
    }

    async fn pass_to_sandbox(&self, id: &str, request: Request) -> Answer<Response> {
        let is_asleep = |entry: &SandboxSummary| entry.is_paused && entry.wakes_on_traffic;
        let mut turn = None;
        let (way, paused, _visit) = loop {
            match self.cluster.visit(id).await? {
                (_, Some(entry), visit) if is_asleep(&entry) && turn.is_none() => {
                    drop(visit);
                    // Or two requests could wake it on two nodes, and the one that came second would fail.
                    turn = Some(self.cluster.turn(Key::of(&["wake", id])).await?);
                }
                (way, entry, visit) => break (way, entry.filter(is_asleep), visit),
            }
        };
        let Some(paused) = paused else {
            drop(turn);
            return self.pass_on(way, request).await;
        };
        // The node resumes it, as only the node can tell whether this request may.
        let admitted = self.admit_paused(&paused).await?;
        let placed = self.cluster.place_to_wake(&paused, way).await;
        let way = NodeClient { sandbox: id.parse().ok(), ..placed.way.clone() };
        let until_it_runs = async {
            while self.cluster.read().directory.find(id).is_some_and(|(_, entry)| entry.is_paused) {
                tokio::time::sleep(POLL).await;
            }
            drop((turn, admitted, placed));
            std::future::pending().await
        };
        tokio::select! {
            response = self.pass_on(way, request) => response,
            never = until_it_runs => never,
        }
    }

    /// If the node's side fails, so does the body, and the client's connection is cut instead of ended.
    pub async fn pass_on(&self, way: NodeClient, request: Request) -> Answer<Response> {
        let mut request = way.labelled(request);
        if !request.headers().contains_key(header::UPGRADE) {
            return Ok(way.channel.send_traffic(request).await?.map(Body::new));
        }
        let client = hyper::upgrade::on(&mut request);
        let mut response = way.channel.send_upgrade(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            spawn_background("relay an upgraded connection", join(client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Body::new))
    }

    /// Reads only as far as the first message, which names the sandbox. Any node refuses one that does not.
    pub async fn to_agent(&self, request: Request) -> Response {
        let exchange = async {
            self.site.keys.team_of(request.headers())?;
            let ((head, body), mut first) = (request.into_parts(), Vec::new());
            let mut rest = body.into_data_stream().fuse();
            while end_of_message(&first).is_none_or(|end| first.len() < end && end <= PREFIX_BYTES + MAX_MESSAGE_BYTES)
                && let Some(bytes) = rest.next().await
            {
                first.extend_from_slice(&bytes.map_err(|error| ApiError::bad_request(error.to_string()))?);
            }
            let message = end_of_message(&first).and_then(|end| first.get(PREFIX_BYTES..end));
            let id = message.and_then(|message| sandbox_in(head.uri.path(), message)).unwrap_or_default();
            let body = Body::from_stream(stream::iter([Ok(Bytes::from(first))]).chain(rest));
            self.pass_to_sandbox(&id, Request::from_parts(head, body)).await
        };
        exchange
            .await
            .unwrap_or_else(|error: ApiError| status::of_http(error.status.as_u16(), &error.message).into_http())
    }
}
