//! Lets SDKs that run in a browser call the agent.

use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

/// Any origin may call, because no credential is a cookie.
pub async fn allow_any(request: Request, next: Next) -> Response {
    let any = || HeaderValue::from_static("*");
    let mut response = if request.method() == Method::OPTIONS {
        // A wildcard would not cover `Authorization`.
        let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned().unwrap_or_else(any);
        let allowed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, any()),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted),
            (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("7200")),
        ];
        (StatusCode::NO_CONTENT, allowed).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, any());
    response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, any());
    response
}
