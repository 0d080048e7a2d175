//! Encodes errors, and answers the requests that match no operation.

use aenv_api_types::{self as api, Access, Operation, Spec, VolumeErrorBody};
use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use crate::auth::Keys;
use crate::control::ApiError;

/// E2B has more routes for these resources than aenv does.
const RESOURCES: [&str; 5] = ["sandboxes", "templates", "snapshots", "volumes", "secrets"];

pub fn encode(spec: &Spec, error: ApiError) -> Response {
    if spec.access != Access::VolumeToken {
        return error.into_response();
    }
    let (status, headers) = (error.status, error.headers());
    (status, headers, Json(VolumeErrorBody { code: status.as_str().to_owned(), message: error.message }))
        .into_response()
}

/// `spec` is any operation at the request's path.
pub fn wrong_method(keys: &Keys, spec: &Spec, request: &Request) -> Response {
    let error = match keys.team_of(request.headers()) {
        Err(refusal) if matches!(spec.access, Access::Team | Access::Operator) => refusal,
        // E2B has other methods here, which aenv does not support.
        _ if [api::GetTemplate::SPEC.path, api::GetTemplateV1::SPEC.path].contains(&spec.path) => {
            unknown_route(keys, request)
        }
        _ => {
            let message = format!("{} does not take {}", request.uri().path(), request.method());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
        }
    };
    encode(spec, error)
}

/// SDKs read a 404 below a resource's path as "no such sandbox" or "no such template", which would be untrue.
pub fn unknown_route(keys: &Keys, request: &Request) -> ApiError {
    if let Err(refusal) = keys.team_of(request.headers()) {
        return refusal;
    }
    let (method, path) = (request.method(), request.uri().path());
    let resource = path.split('/').find(|part| !matches!(*part, "" | "v2" | "v3"));
    if !resource.is_some_and(|resource| RESOURCES.contains(&resource)) {
        ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {path}"))
    } else if path.ends_with('/') {
        ApiError::bad_request(format!("{path} ends with an empty id; give one, or leave the slash out"))
    } else {
        ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("{method} {path} is not supported by this node"))
    }
}
