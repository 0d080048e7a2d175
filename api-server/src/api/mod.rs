//! The control API: E2B's routes, with rollback, images, `/lineage`, `/node` and `/store`.

mod builds;
pub mod extract;
mod images;
mod lineage;
mod listing;
mod logs;
mod metrics;
mod monitoring;
mod network;
mod node;
pub mod paging;
mod pausing;
mod sandboxes;
mod secrets;
mod snapshots;
mod strict;
mod templates;
mod uploads;
pub mod views;
mod volume_content;
mod volumes;

use std::sync::Arc;

use aenv_orchestrator::Node;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};

pub use self::listing::Only;
pub use self::monitoring::take_bearer_as_key;
pub use self::network::PORT_PLACEHOLDER;
pub use self::sandboxes::{Fork, children};
pub use self::strict::refuse_fields;
use crate::Site;
use crate::arguments::Arguments;
use crate::error::ApiError;
use crate::key::Keys;
use crate::member::Member;
use crate::telemetry::{self, Meters};

pub const OPENAPI: &str = include_str!("../../openapi.json");

struct Api {
    node: Arc<Node>,
    keys: Arc<Keys>,
    domain: String,
    min_paused_retention: u32,
    image_metadata_key: String,
    /// The generated CA's certificate.
    authority: Option<String>,
    links: uploads::Links,
    metrics: metrics::Metrics,
    meters: Meters,
    member: Option<Arc<Member>>,
}

type Shared = State<Arc<Api>>;
pub type Answer<T> = Result<T, ApiError>;

pub fn router(
    node: Arc<Node>,
    Site { keys, domain, authority }: Site,
    meters: Meters,
    member: Option<Arc<Member>>,
    arguments: &Arguments,
) -> Router {
    let volume_content = volume_content::router(node.volumes().clone());
    let api = Arc::new(Api {
        node,
        keys,
        domain,
        min_paused_retention: arguments.min_paused_retention,
        image_metadata_key: arguments.image_metadata_key.clone(),
        authority,
        links: Default::default(),
        metrics: Default::default(),
        meters: meters.clone(),
        member,
    });
    let without_key = Router::new()
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/ready", get(monitoring::ready))
        .route("/ca.pem", get(node::authority))
        .route("/openapi.json", get(async || ([("content-type", "application/json")], OPENAPI)))
        .route("/uploads/{token}", put(uploads::receive))
        .route_layer(middleware::from_fn(strict::refuse_unused));
    Router::new()
        .route("/sandboxes", post(sandboxes::create_v1).get(listing::list_v1))
        .route("/v2/sandboxes", post(sandboxes::create_v2).get(listing::list_v2))
        .route("/sandboxes/{id}", get(sandboxes::detail).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(pausing::connect_v1))
        .route("/v2/sandboxes/{id}/connect", post(pausing::connect_v2))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/failed", get(listing::failed))
        .route("/sandboxes/metrics", get(metrics::of_several))
        .route("/sandboxes/{id}/metrics", get(metrics::of_one))
        .route("/sandboxes/{id}/logs", get(logs::v1))
        .route("/v2/sandboxes/{id}/logs", get(logs::v2))
        .route("/sandboxes/{id}/pause", post(pausing::pause))
        .route("/sandboxes/{id}/resume", post(pausing::resume))
        .route("/sandboxes/{id}/sessions/{session}", put(pausing::renew_session).delete(pausing::close_session))
        .route("/sandboxes/{id}/paused-retention", put(pausing::set_retention))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/reclaim", post(pausing::reclaim))
        .route("/sandboxes/{id}/rollback", post(snapshots::rollback))
        .route("/snapshots", get(snapshots::list))
        .route("/snapshots/{id}", get(snapshots::detail))
        .route("/templates", get(templates::list_v1))
        .route("/v2/templates", get(templates::list_v2))
        .route("/v3/templates", post(builds::request))
        .route("/templates/{id}", get(templates::detail).delete(templates::delete).fallback(unknown_route))
        .route("/v2/templates/{id}", get(templates::detail).fallback(unknown_route))
        .route("/templates/aliases/{name}", get(templates::exists))
        .route("/templates/tags", post(templates::assign_tags).delete(templates::remove_tags))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/templates/{id}/files/{hash}", get(uploads::link))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/push", post(templates::push))
        .route("/templates/{id}/warm", post(templates::warm))
        .route("/secrets", post(secrets::create).get(secrets::list))
        .route("/secrets/{id}", get(secrets::detail).post(secrets::update).delete(secrets::delete))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{id}", get(volumes::detail).delete(volumes::delete))
        .route("/store/gc", post(node::collect))
        .route("/lineage", get(lineage::show))
        .route("/node", get(node::describe))
        .route("/node/load", get(monitoring::load))
        .route("/metrics", get(monitoring::metrics))
        .route("/node/drain", post(node::drain).delete(node::reopen))
        .route("/node/fsck", post(node::fsck))
        .route("/node/size", post(sandboxes::size))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| wrong_method(&method, &uri))
        .fallback(unknown_route)
        .layer(middleware::from_fn(strict::refuse_unused))
        .layer(middleware::from_fn_with_state(api.clone(), require_key))
        .merge(without_key)
        .with_state(api)
        .merge(volume_content)
        .merge(crate::console::router())
        .layer(middleware::from_fn_with_state(meters, telemetry::observe))
}

/// Leaves the request its team.
async fn require_key(State(api): Shared, mut request: Request, next: Next) -> Answer<Response> {
    monitoring::take_bearer_as_key(&mut request);
    let team = api.keys.team_of(request.headers())?;
    request.extensions_mut().insert(team);
    Ok(next.run(request).await)
}

fn wrong_method(method: &Method, uri: &Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

/// SDKs read a 404 below these paths as "no such sandbox" or "no such template", which would be untrue.
async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let area = path.split('/').find(|part| !matches!(*part, "" | "v2" | "v3"));
    match area {
        Some("sandboxes" | "templates" | "snapshots" | "volumes" | "secrets") if path.ends_with('/') => {
            ApiError::bad_request(format!("{path} ends with an empty id; give one, or leave the slash out"))
        }
        Some("sandboxes" | "templates" | "snapshots" | "volumes" | "secrets") => {
            ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{method} {path} is not supported by this node"))
        }
        _ => ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {path}")),
    }
}
