//! Refuses a query parameter or a body that a route does not take, as ignoring it would do something other than what was
//! asked. The OpenAPI description says what each route takes. The fields of a body are checked where it is parsed.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use axum::body::Body;
use axum::extract::{MatchedPath, Query, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;

use super::extract::{self, unsupported};
use super::{Answer, OPENAPI};
use crate::error::ApiError;

struct Operation {
    query: HashSet<String>,
    has_body: bool,
}

#[derive(Deserialize)]
struct NoFields {}

static OPERATIONS: LazyLock<HashMap<String, Operation>> = LazyLock::new(|| {
    let document: Value = serde_json::from_str(OPENAPI).expect("the description was compiled with this program");
    let in_query = |parameter: &Value| {
        let shared = parameter["$ref"].as_str().and_then(|link| document.pointer(link.strip_prefix('#')?));
        let parameter = shared.unwrap_or(parameter);
        parameter["name"].as_str().filter(|_| parameter["in"] == "query").map(str::to_owned)
    };
    let mut operations = HashMap::new();
    for (path, item) in document["paths"].as_object().into_iter().flatten() {
        for (method, described) in item.as_object().into_iter().flatten().filter(|(_, entry)| entry.is_object()) {
            let parameters = [item, described].into_iter().filter_map(|part| part["parameters"].as_array()).flatten();
            let (query, has_body) = (parameters.filter_map(in_query).collect(), described["requestBody"].is_object());
            operations.insert(operation_key(method, path), Operation { query, has_body });
        }
    }
    operations
});

/// The router and the description may give the parts of a path different names.
fn operation_key(method: &str, path: &str) -> String {
    let parts = Vec::from_iter(path.split('/').map(|part| if part.starts_with('{') { "{}" } else { part }));
    format!("{} {}", method.to_ascii_lowercase(), parts.join("/"))
}

/// For the body of a route that takes none.
pub fn refuse_fields(body: &[u8]) -> Answer<()> {
    extract::parse::<NoFields>(extract::object(body)?).map(drop)
}

pub async fn refuse_unused(mut request: Request, next: Next) -> Answer<Response> {
    let method = if request.method() == Method::HEAD { "get" } else { request.method().as_str() };
    let route = request.extensions().get::<MatchedPath>();
    if let Some(operation) = route.and_then(|route| OPERATIONS.get(&operation_key(method, route.as_str()))) {
        let Query(given) = Query::<Vec<(String, String)>>::try_from_uri(request.uri())
            .map_err(|error| ApiError::bad_request(error.body_text()))?;
        if let Some((name, _)) = given.iter().find(|(name, value)| !value.is_empty() && !operation.query.contains(name))
        {
            return Err(unsupported(&format!("the query parameter {name}")));
        }
        if !operation.has_body {
            refuse_fields(&extract::whole(std::mem::replace(request.body_mut(), Body::empty())).await?)?;
        }
    }
    Ok(next.run(request).await)
}
