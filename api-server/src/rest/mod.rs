//! The REST API. It decodes a request, calls the [`ControlPlane`] and encodes the answer, for a node or a gateway alike.
//!
//! The routes come from the table of operations in `aenv_api_types`.

pub mod console;
mod failures;
pub mod request;
mod transfers;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use aenv_api_types::{self as api, Operation, RawResponse, Spec};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter};

use crate::auth::Keys;
use crate::control::{Answer, ControlPlane, ENDPOINTS};
use crate::telemetry::{Meters, observe};

static OPENAPI: LazyLock<String> = LazyLock::new(api::openapi::document);

struct Rest {
    plane: Arc<dyn ControlPlane>,
    keys: Arc<Keys>,
}

/// The routes so far, by path, with the first operation at each path.
#[derive(Default)]
struct Routes(BTreeMap<&'static str, (&'static Spec, MethodRouter<Arc<Rest>>)>);

impl Routes {
    fn add<F, Fut>(&mut self, spec: &'static Spec, handler: F)
    where
        F: Fn(Arc<Rest>, Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Answer<Response>> + Send + 'static,
    {
        let method = MethodFilter::try_from(spec.method.clone()).expect("the table has only standard methods");
        let handler = move |State(rest): State<Arc<Rest>>, request: Request| async move {
            handler(rest, request).await.unwrap_or_else(|error| failures::encode(spec, error))
        };
        let (first, methods) = self.0.remove(spec.path).unwrap_or((spec, MethodRouter::new()));
        self.0.insert(spec.path, (first, methods.on(method, handler)));
    }
}

fn send(response: RawResponse) -> Response {
    response.map(Body::from)
}

pub fn router(plane: Arc<dyn ControlPlane>, keys: Arc<Keys>, meters: Meters) -> Router {
    let mut routes = Routes::default();
    for endpoint in ENDPOINTS {
        routes.add(endpoint.spec, move |rest, request| async move {
            let (caller, raw) = request::read(&rest.keys, endpoint.spec, request).await?;
            (endpoint.call)(&*rest.plane, &caller, raw).await.map(send)
        });
    }
    routes.add(api::UploadFiles::SPEC, transfers::upload_files);
    routes.add(api::ReadVolumeFile::SPEC, transfers::read_volume_file);
    routes.add(api::WriteVolumeFile::SPEC, transfers::write_volume_file);
    routes.add(api::CheckHealth::SPEC, check_health);
    routes.add(api::GetOpenApi::SPEC, get_open_api);

    let mut router = Router::new();
    for (path, (spec, methods)) in routes.0 {
        let wrong_method = move |State(rest): State<Arc<Rest>>, request: Request| async move {
            failures::wrong_method(&rest.keys, spec, &request)
        };
        router = router.route(path, methods.fallback(wrong_method));
    }
    router
        .fallback(async |State(rest): State<Arc<Rest>>, request: Request| failures::unknown_route(&rest.keys, &request))
        .with_state(Arc::new(Rest { plane, keys }))
        .merge(console::router())
        .layer(from_fn_with_state(meters, observe))
}

async fn check_health(rest: Arc<Rest>, request: Request) -> Answer<Response> {
    request::decode::<api::CheckHealth>(&rest.keys, request).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn get_open_api(rest: Arc<Rest>, request: Request) -> Answer<Response> {
    request::decode::<api::GetOpenApi>(&rest.keys, request).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], OPENAPI.as_str()).into_response())
}
