//! The files of a build. SDKs send them without the API key, to a link that they are given.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_orchestrator::Team;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Extension, Json};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio_util::io::StreamReader;

use super::extract::{Caller, Id};
use super::{Answer, Shared};
use crate::error::ApiError;
use crate::listener::Encrypted;

const VALID_FOR: Duration = Duration::from_secs(3600);

/// A team, and the template and the hash that it gave.
type Upload = (Team, String, String);

/// What each link is for, by its token.
#[derive(Default)]
pub struct Links(Mutex<HashMap<String, (Upload, Instant)>>);

impl Links {
    fn with<T>(&self, work: impl FnOnce(&mut HashMap<String, (Upload, Instant)>) -> T) -> T {
        work(&mut self.0.lock().expect("nothing panics while it holds this"))
    }

    fn give(&self, upload: Upload) -> String {
        let token = hex::encode(rand::random::<[u8; 20]>());
        self.with(|links| {
            if links.len() == links.capacity() {
                links.retain(|_, (_, given)| given.elapsed() < VALID_FOR);
            }
            links.insert(token.clone(), (upload, Instant::now()));
        });
        token
    }

    fn upload(&self, token: &str) -> Option<Upload> {
        self.with(|links| {
            links.get(token).filter(|(_, given)| given.elapsed() < VALID_FOR).map(|(upload, _)| upload.clone())
        })
    }
}

/// There is always a link, as a client may be told to upload again.
pub async fn link(
    State(api): Shared,
    Caller(team): Caller,
    Id((template, hash)): Id<(String, String)>,
    encrypted: Option<Extension<Encrypted>>,
    headers: HeaderMap,
) -> Answer<(StatusCode, Json<Value>)> {
    let present = api.node.library().files.has(&team, &template, &hash)?;
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let host = text(header::HOST.as_str()).ok_or_else(|| ApiError::bad_request("the Host header is missing"))?;
    let scheme = if encrypted.is_some() || text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let url = format!("{scheme}://{host}/uploads/{}", api.links.give((team, template, hash)));
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

pub async fn receive(State(api): Shared, Id(token): Id, body: Body) -> Answer<StatusCode> {
    let expired =
        || ApiError::new(StatusCode::FORBIDDEN, "the upload link is unknown or older than an hour; ask for a new one");
    let (team, template, hash) = api.links.upload(&token).ok_or_else(expired)?;
    api.node
        .library()
        .files
        .save(&team, &template, &hash, StreamReader::new(body.into_data_stream().map_err(io::Error::other)))
        .await?;
    Ok(StatusCode::OK)
}
