//! The RPC service `filesystem.Filesystem`, and `/files`.
//!
//! All of it runs as root. The acting user decides where relative paths start and who owns new files, never access.

mod download;
mod entry;
mod metadata;
mod operations;
mod preallocate;
mod upload;
mod watch;
mod watched_tree;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::download::download;
pub use self::upload::upload;
pub use self::watch::Watchers;
use super::caller::Caller;
use super::connect::{self, Call};
use super::error::ApiError;
use super::{Envd, Shared};
use crate::execution::ExecContext;
use crate::fields;

pub async fn call(State(envd): Shared, Path(method): Path<String>, headers: HeaderMap, body: Body) -> Response {
    let call = Call::new(headers, body);
    match method.as_str() {
        "Stat" => connect::unary(act(&envd, call, operations::stat).await),
        "MakeDir" => connect::unary(act(&envd, call, operations::make_dir).await),
        "Move" => connect::unary(act(&envd, call, operations::rename).await),
        "ListDir" => connect::unary(act(&envd, call, operations::list_dir).await),
        "Remove" => connect::unary(act(&envd, call, operations::remove).await),
        "WatchDir" => connect::stream(watch::stream(&envd, call).await),
        "CreateWatcher" => connect::unary(watch::create(&envd, call).await),
        "GetWatcherEvents" => connect::unary(watch::poll(&envd, call).await),
        "RemoveWatcher" => connect::unary(watch::remove(&envd, call).await),
        _ => ApiError::Unimplemented(format!("filesystem.Filesystem/{method}")).into_unary(),
    }
}

async fn act<Request: DeserializeOwned + Send + 'static, Reply: Serialize + Send + 'static>(
    envd: &Envd,
    mut call: Call,
    operation: fn(&ExecContext, Request) -> Result<Reply, ApiError>,
) -> Result<Reply, ApiError> {
    let request = call.read_unary().await?;
    Caller::from_headers(&envd.sandbox, &call.headers)?.act(move |context| operation(&context, request)).await
}

/// The acting user and the path in a `/files` URL.
fn target(envd: &Envd, uri: &Uri) -> Result<(Caller, Option<String>), ApiError> {
    #[derive(Deserialize)]
    struct Target {
        path: Option<String>,
        username: Option<String>,
    }
    let Query(given) = Query::<Vec<(String, String)>>::try_from_uri(uri).map_err(ApiError::malformed)?;
    let known = ["path", "username", "signature", "signature_expiration"];
    if let Some((name, _)) = given.iter().find(|(name, value)| !value.is_empty() && !known.contains(&name.as_str())) {
        return Err(ApiError::malformed(fields::unsupported(name)));
    }
    let Query(Target { path, username }) = Query::try_from_uri(uri).map_err(ApiError::malformed)?;
    Ok((Caller::new(&envd.sandbox, username), path.filter(|path| !path.is_empty())))
}
