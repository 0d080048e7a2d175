//! The proxy to ports in guests. It buffers nothing, limits no stream, and passes WebSockets and other upgrades on.

mod connector;
pub mod route;
mod sender;
mod streams;
mod unverified;

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{API_KEY_HEADER, PORT_PLACEHOLDER};
use aenv_orchestrator::{DaemonError, Error, Node, SandboxError, SandboxInfo};
use aenv_proto::guest::{ENVD_PORT, INTERPRETER_PORT, OFFSET_HEADER, Protocol};
use aenv_service::tasks::spawn_background;
use axum::Json;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, Request, StatusCode, Uri, Version};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use serde_json::json;
use subtle::ConstantTimeEq;

use self::connector::Connector;
use self::route::Target;
pub use self::route::without_port;
use self::sender::describe;
pub use self::sender::{Sender, failed_resume};
use crate::auth::Keys;
use crate::control::error::{ApiError, abridged};

const IDLE_LIMIT: Duration = Duration::from_secs(60);
const MAX_IDLE_PER_PORT: usize = 16;
const TRAFFIC_TOKEN_HEADER: &str = "e2b-traffic-access-token";
const HOP_BY_HOP: [&str; 6] = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];
/// Pages on other origins use the SDK, and must be able to read these errors too.
pub const OPEN_CORS: [(&str, &str); 3] = [
    ("access-control-allow-origin", "*"),
    ("access-control-allow-headers", "*"),
    ("access-control-allow-methods", "*"),
];

pub struct Proxy {
    node: Arc<Node>,
    keys: Arc<Keys>,
    /// The domain without its port, which a client may reach under another number.
    host_suffix: String,
    client: Client<Connector, Incoming>,
}

impl Proxy {
    pub fn new(node: Arc<Node>, keys: Arc<Keys>, domain: &str) -> Self {
        let client = Client::builder(TokioExecutor::new())
            // E2B's proxy spells header names like this, and a hand-written server in a guest may rely on that.
            .http1_title_case_headers(true)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_LIMIT)
            .pool_max_idle_per_host(MAX_IDLE_PER_PORT)
            .build(Connector(node.clone()));
        Self { node, keys, host_suffix: without_port(domain).to_owned(), client }
    }

    /// Finds the sandbox and port that a request is for. A request to the control API has none.
    pub fn route(&self, request: &Request<Incoming>) -> Option<Result<Target, ApiError>> {
        route::by_headers(request.headers())
            .or_else(|| route::by_host(request.headers(), &self.host_suffix).map(Ok))
            .or_else(|| route::by_signature(request, &self.node))
    }

    pub async fn forward(&self, target: Result<Target, ApiError>, request: Request<Incoming>) -> Response {
        let target = match target {
            Ok(target) => target,
            Err(error) => return (OPEN_CORS, error).into_response(),
        };
        let preflight = request.method() == Method::OPTIONS;
        match self.exchange(&target, request).await {
            Ok(response) => response,
            Err(_) if preflight => (StatusCode::NO_CONTENT, OPEN_CORS).into_response(),
            Err(failure) => {
                let mut body = json!(failure.body());
                (body["sandboxId"], body["port"]) = (json!(abridged(&target.id)), json!(target.port));
                (failure.status, failure.headers(), OPEN_CORS, Json(body)).into_response()
            }
        }
    }

    async fn exchange(&self, target: &Target, mut request: Request<Incoming>) -> Result<Response, ApiError> {
        let sender = Sender::of(request.headers(), &self.keys);
        let not_found = || bad_gateway(sender.not_found(&self.node, &target.id));
        let Ok(sandbox) = self.node.sandboxes.get(&target.id) else {
            return Err(bad_gateway(Box::pin(sender.not_found_anywhere(&self.node, &target.id)).await));
        };
        let info = sandbox.info();
        let is_trusted = sender.is_trusted(&info.team, &info.access_token);
        // This comes before a resume, which no stranger may cause.
        if info.ingress.needs_token {
            require_token(&request, target.port, &info.access_token, &info.traffic_token)?;
        }
        if target.port != ENVD_PORT {
            rewrite_headers(&info, target.port, request.headers_mut())?;
        }
        check_for_older_agents(&info, target.port, &request)?;
        let connector = sandbox.connector().await.map_err(|error| match error {
            Error::Sandbox(SandboxError::NotFound { .. }) => not_found(),
            Error::Sandbox(SandboxError::Paused(_)) => bad_gateway(error),
            _ => failed_resume(error.into(), is_trusted),
        })?;
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        // The authority only keys the pool of connections: the guest gets the client's own Host header.
        let uri = Uri::builder()
            .scheme("http")
            .authority(format!("{}.{}:{}", target.id, connector.name(), target.port))
            .path_and_query(path);
        *request.uri_mut() = uri.build().map_err(bad_gateway)?;
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().remove(API_KEY_HEADER);
        join_cookies(request.headers_mut());
        let upgrading = drop_hop_by_hop(request.headers_mut());
        let client_side = upgrading.then(|| hyper::upgrade::on(&mut request));

        let mut response = self.client.request(request).await.map_err(|error| {
            if let Some(reason) = connector.disconnect_reason() {
                return bad_gateway(describe(&reason, is_trusted));
            }
            let cause = error.source().unwrap_or(&error);
            match cause.downcast_ref::<Error>() {
                Some(Error::Sandbox(SandboxError::NotFound { .. })) => not_found(),
                _ if self.node.sandboxes.get(&target.id).is_err() => not_found(),
                // After a 502, `is_running()` would call a living sandbox dead.
                Some(away @ Error::Daemon(DaemonError::Unreachable(_))) => {
                    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, away.to_string())
                }
                Some(ours) => bad_gateway(ours.for_log()),
                None => bad_gateway(format!("port {} gave no HTTP answer: {cause}", target.port)),
            }
        })?;
        drop_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let client_side = client_side.ok_or_else(|| bad_gateway("the guest switched protocols unasked"))?;
            spawn_background("an upgraded connection", join(client_side, hyper::upgrade::on(&mut response)));
        }
        Ok(streams::explained(response, target.port, connector, is_trusted))
    }
}

/// Checks a request for a sandbox that is not public. The agent's port wants the access token, and any other port the
/// traffic token.
pub fn require_token<B>(
    request: &Request<B>,
    port: u16,
    access_token: &str,
    traffic_token: &str,
) -> Result<(), ApiError> {
    let (status, problem) = match request.headers().get(TRAFFIC_TOKEN_HEADER) {
        _ if port == ENVD_PORT && route::is_authorised(request, access_token) => return Ok(()),
        _ if port == ENVD_PORT => (StatusCode::UNAUTHORIZED, "wants its X-Access-Token".to_owned()),
        Some(offered) if offered.as_bytes().ct_eq(traffic_token.as_bytes()).into() => return Ok(()),
        Some(_) => (StatusCode::FORBIDDEN, format!("the header {TRAFFIC_TOKEN_HEADER} is invalid")),
        None => (StatusCode::FORBIDDEN, format!("the header {TRAFFIC_TOKEN_HEADER} is missing")),
    };
    Err(ApiError::new(status, format!("the sandbox is not public, and {problem}")))
}

/// Removes the traffic token, and masks the host.
fn rewrite_headers(info: &SandboxInfo, port: u16, headers: &mut HeaderMap) -> Result<(), ApiError> {
    headers.remove(TRAFFIC_TOKEN_HEADER);
    if let Some(mask) = &info.ingress.host_mask {
        let masked = HeaderValue::try_from(mask.replace(PORT_PLACEHOLDER, &port.to_string())).map_err(bad_gateway)?;
        if let Some(host) = headers.insert(header::HOST, masked) {
            headers.insert("x-forwarded-host", host);
        }
    }
    Ok(())
}

/// Refuses what the agent in an older snapshot would let pass unchecked.
fn check_for_older_agents<B>(info: &SandboxInfo, port: u16, request: &Request<B>) -> Result<(), ApiError> {
    let runs_code = port == INTERPRETER_PORT && request.uri().path() == "/execute";
    if runs_code && !info.ingress.open_interpreter && !route::is_authorised(request, &info.access_token) {
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, "running code needs the sandbox's X-Access-Token"));
    }
    let skips_bytes = port == ENVD_PORT && request.headers().get(OFFSET_HEADER).is_some_and(|offset| offset != "0");
    if skips_bytes && info.protocol == Protocol::RELEASED {
        return Err(ApiError::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("this guest is from an older snapshot, and lacks {OFFSET_HEADER}; start a sandbox from a template"),
        ));
    }
    Ok(())
}

/// HTTP/2 may split what HTTP/1.1 has as one header.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<&[u8]> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

fn bad_gateway(reason: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, reason.to_string())
}

/// Removes the headers that concern one connection only, except a wish to upgrade. Tells whether there is one.
fn drop_hop_by_hop(headers: &mut HeaderMap) -> bool {
    let upgrade = headers.get(header::UPGRADE).cloned();
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    let Some(protocol) = upgrade else { return false };
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
    true
}

pub async fn join(client: OnUpgrade, guest: OnUpgrade) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        // Either side failing is how such a connection often ends.
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(guest)).await;
    }
}
