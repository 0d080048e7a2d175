//! Forwarding requests for guests to their nodes: HTTP, WebSockets, and gRPC's commands and files.

use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::Key;
use aenv_cluster::wire::SandboxSummary;
use aenv_proto::connect::{Decoder, FrameDecoder};
use aenv_proto::guest::ENVD_PORT;
use aenv_proto::public::exec_request::Input;
use aenv_proto::public::{AttachRequest, Command, ExecRequest, File, UploadRequest};
use aenv_service::tasks::spawn_background;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::sync::oneshot;

use super::client::NodeClient;
use super::cluster::{Cluster, POLL};
use super::quotas::Quotas;
use super::reservation::Reservation;
use super::scheduler::Scheduler;
use super::view::owner_of;
use crate::auth::Keys;
use crate::control::{Answer, ApiError};
use crate::grpc::status;
use crate::proxy::route::{self, Target};
use crate::proxy::{OPEN_CORS, Sender, failed_resume, join, require_token, without_port};

const SERVICE: &str = "/aenv.v1.Sandboxes/";
/// A node has the same limit for a gRPC message.
const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// How long a resume for traffic keeps its reservations after its request has ended without the node's answer.
const WAKE_LIMIT: Duration = Duration::from_secs(30);

pub struct Traffic {
    pub cluster: Arc<Cluster>,
    pub scheduler: Scheduler,
    pub quotas: Quotas,
    pub keys: Arc<Keys>,
    pub domain: String,
}

/// Whether this is the path of a gRPC call that a guest's agent answers.
pub fn is_for_a_guest(path: &str) -> bool {
    matches!(path.strip_prefix(SERVICE), Some("Run" | "Exec" | "Attach" | "Upload" | "Download"))
}

/// The sandbox that the first message of such a call names.
fn sandbox_in(path: &str, message: &[u8]) -> Option<String> {
    match path.strip_prefix(SERVICE)? {
        "Run" => Some(Command::decode(message).ok()?.sandbox_id),
        "Attach" => Some(AttachRequest::decode(message).ok()?.sandbox_id),
        "Upload" => Some(UploadRequest::decode(message).ok()?.file?.sandbox_id),
        "Download" => Some(File::decode(message).ok()?.sandbox_id),
        _ => match ExecRequest::decode(message).ok()?.input? {
            Input::Start(command) => Some(command.sandbox_id),
            _ => None,
        },
    }
}

/// Reads a gRPC call only as far as its first message. Returns the sandbox that this names, and the whole body again.
async fn peek_sandbox(path: &str, body: Body) -> Answer<(Option<String>, Body)> {
    // gRPC frames its messages as Connect does.
    let (mut decoder, mut buffer) = (FrameDecoder::new(MAX_MESSAGE_BYTES), BytesMut::new());
    let (mut rest, mut first) = (body.into_data_stream().fuse(), Ok(None));
    while matches!(first, Ok(None))
        && let Some(bytes) = rest.next().await
    {
        buffer.extend_from_slice(&bytes.map_err(|error| ApiError::bad_request(error.to_string()))?);
        first = decoder.decode(&mut buffer);
    }
    let first = first.ok().flatten();
    let id = first.as_ref().and_then(|frame| sandbox_in(path, frame.payload()));
    let read = [first.map(|frame| frame.into_bytes()).unwrap_or_default(), buffer.freeze()];
    let read = Vec::from_iter(read.into_iter().filter(|bytes| !bytes.is_empty()).map(Ok));
    Ok((id, Body::from_stream(stream::iter(read).chain(rest))))
}

/// If the node's side fails, so does the body, and the client's connection is cut instead of ended.
async fn forward_to_node(node: NodeClient, mut request: Request) -> Answer<Response> {
    node.name_sandbox(request.headers_mut());
    if !request.headers().contains_key(header::UPGRADE) {
        return Ok(node.channel.send_traffic(request).await?.map(Body::new));
    }
    let client = hyper::upgrade::on(&mut request);
    let mut response = node.channel.send_upgrade(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        spawn_background("relay an upgraded connection", join(client, hyper::upgrade::on(&mut response)));
    }
    Ok(response.map(Body::new))
}

/// Runs `reserve` for as long as the request waits for the node's answer, however slow the resume is.
async fn until_answered(reserve: impl Future<Output = ()>, answer: oneshot::Receiver<()>) {
    let is_over = async {
        if answer.await.is_err() {
            tokio::time::sleep(WAKE_LIMIT).await;
        }
    };
    tokio::select! {
        () = reserve => {}
        () = is_over => {}
    }
}

impl Traffic {
    /// Finds the guest port that an HTTP request is for. Returns `None` for a request to the control API.
    pub fn target_of(&self, request: &Request) -> Option<Answer<Target>> {
        let by_signature = || {
            let (is_signed_by, view) = (route::signature(request)?, self.cluster.read());
            let mut sandboxes = view.directory.nodes().flat_map(|(_, node)| node.sandboxes());
            let signer = sandboxes.find(|sandbox| is_signed_by(&sandbox.access_token));
            let unknown = || ApiError::new(StatusCode::UNAUTHORIZED, "the signature is that of no sandbox");
            Some(signer.map(|sandbox| Target { id: sandbox.id.clone(), port: ENVD_PORT }).ok_or_else(unknown))
        };
        route::by_headers(request.headers())
            .or_else(|| route::by_host(request.headers(), without_port(&self.domain)).map(Ok))
            .or_else(by_signature)
    }

    pub async fn forward_http(&self, target: Answer<Target>, request: Request) -> Response {
        let exchange = async {
            let Target { id, port } = target?;
            let may_wake = |request: &Request, sandbox: &SandboxSummary| {
                let token = sandbox.traffic_token.as_ref();
                token.is_none_or(|token| require_token(request, port, &sandbox.access_token, token).is_ok())
            };
            self.forward(&id, request, may_wake).await
        };
        exchange.await.unwrap_or_else(|error| (OPEN_CORS, error).into_response())
    }

    /// A call whose first message names no sandbox goes to any node, which refuses it.
    pub async fn forward_grpc(&self, request: Request) -> Response {
        let exchange = async {
            let team = self.keys.team_of(request.headers())?;
            let (head, body) = request.into_parts();
            let (id, body) = peek_sandbox(head.uri.path(), body).await?;
            let may_wake = |_: &Request, sandbox: &SandboxSummary| team.sees(&owner_of(sandbox));
            self.forward(&id.unwrap_or_default(), Request::from_parts(head, body), may_wake).await
        };
        exchange
            .await
            .unwrap_or_else(|error: ApiError| status::of_http(error.status.as_u16(), &error.message).into_http())
    }

    /// A request that may not wake its sandbox takes no quota and moves nothing. The sandbox's node refuses it.
    async fn forward(
        &self,
        id: &str,
        request: Request,
        may_wake: impl Fn(&Request, &SandboxSummary) -> bool,
    ) -> Answer<Response> {
        let wakes = |request: &Request, sandbox: &SandboxSummary| {
            sandbox.is_paused && sandbox.wakes_on_traffic && may_wake(request, sandbox)
        };
        let mut lock = None;
        let (node, asleep, _guard) = loop {
            match self.cluster.locate_and_guard(id).await? {
                (_, Some(sandbox), guard) if wakes(&request, &sandbox) && lock.is_none() => {
                    drop(guard);
                    // Without the lock, two requests could wake the sandbox on two nodes, and the second would fail.
                    lock = Some(Reservation::lock(&self.cluster, Key::of(&["wake", id])).await?);
                }
                (node, sandbox, guard) => break (node, sandbox.filter(|sandbox| wakes(&request, sandbox)), guard),
            }
        };
        let Some(asleep) = asleep else {
            drop(lock);
            return forward_to_node(node, request).await;
        };
        let is_trusted = Sender::of(request.headers(), &self.keys).is_trusted(&owner_of(&asleep), &asleep.access_token);
        let admission = self.quotas.admit_resume(&asleep).await.map_err(|cause| failed_resume(cause, is_trusted))?;
        let start = self.scheduler.place_to_wake(&asleep, node).await;
        let node = start.node.clone().for_sandbox(id);
        // The node finishes the resume even if the client hangs up, so the reservations outlive this request.
        let (cluster, (answered, answer)) = (self.cluster.clone(), oneshot::channel());
        let reserve = async move {
            let _reservations = (lock, admission, start);
            while cluster.read().directory.find(&asleep.id).is_some_and(|(_, sandbox)| sandbox.is_paused) {
                tokio::time::sleep(POLL).await;
            }
        };
        spawn_background("wait for a sandbox to wake", until_answered(reserve, answer));
        // The node resumes the sandbox when the request arrives.
        forward_to_node(node, request).await.inspect(|_| answered.send(()).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use aenv_proto::connect;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_wake_keeps_its_reservations_until_the_answer_and_for_a_while_after_a_hang_up() {
        let wait = WAKE_LIMIT * 10;
        for (is_answered, expected) in [(true, wait), (false, wait + WAKE_LIMIT)] {
            let (began, (answered, answer)) = (tokio::time::Instant::now(), oneshot::channel());
            let request = async move {
                tokio::time::sleep(wait).await;
                is_answered.then(|| answered.send(()));
            };
            let reserved = async {
                until_answered(std::future::pending(), answer).await;
                began.elapsed()
            };
            assert_eq!(tokio::join!(request, reserved).1, expected);
        }
    }

    #[tokio::test]
    async fn a_call_is_forwarded_whole_whatever_its_first_message_is_and_however_it_is_cut() {
        let command = Command { sandbox_id: "s".to_owned(), ..Command::default() }.encode_to_vec();
        let valid = [&connect::encode(connect::MESSAGE, &command)[..], b"more"].concat();
        let (truncated, too_large) = (valid[..6].to_vec(), vec![0xff; 9]);
        for (sent, expected) in [(valid, Some("s")), (truncated, None), (too_large, None), (Vec::new(), None)] {
            for size in [1, 100] {
                let pieces = Vec::from_iter(sent.chunks(size).map(|piece| Ok::<_, std::io::Error>(piece.to_vec())));
                let body = Body::from_stream(stream::iter(pieces));
                let (id, body) = peek_sandbox(&format!("{SERVICE}Run"), body).await.unwrap();
                assert_eq!(id.as_deref(), expected);
                assert_eq!(axum::body::to_bytes(body, 100).await.unwrap(), sent);
            }
        }
    }
}
