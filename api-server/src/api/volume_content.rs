//! The files in a volume, under `/volumecontent`.

use std::sync::Arc;
use std::time::Duration;

use aenv_volumes::{Entry, Error, Kind, Ownership, Volume, VolumePath, Volumes};
use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::StreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use tokio_util::io::ReaderStream;

use super::strict::refuse_unused;
use super::volumes::blocking;
use super::wrong_method;
use crate::api::extract::{self, Id, Parameters};
use crate::error::ApiError;

const PIECE_BYTES: usize = 512 << 10;
/// An upload holds room in its volume, so one that has gone silent is ended.
const UPLOAD_IDLE_LIMIT: Duration = Duration::from_secs(300);
/// A client that is still sending when the connection closes sees a reset instead of our answer.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

pub fn router(volumes: Arc<Volumes>) -> Router {
    Router::new()
        .route("/volumecontent/{id}/file", get(download).put(upload))
        .route("/volumecontent/{id}/dir", get(list).post(make_directory))
        .route("/volumecontent/{id}/path", get(stat).patch(update).delete(remove))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| Failure(wrong_method(&method, &uri)))
        .route_layer(from_fn(async |request: Request, next: Next| refuse_unused(request, next).await.map_err(Failure)))
        .with_state(volumes)
}

/// In this part of E2B's API, an error's code is a string.
struct Failure(ApiError);

type Answer<T> = Result<T, Failure>;

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(ApiError { status, message, .. }) = self;
        (status, Json(json!({"code": status.as_str(), "message": message}))).into_response()
    }
}

#[derive(Deserialize)]
struct Query {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
    depth: Option<u32>,
}

/// What a request with the right token is about.
#[derive(Clone)]
struct Target {
    volume: Arc<Volume>,
    path: VolumePath,
    ownership: Ownership,
    force: bool,
    depth: u32,
    /// Whether the request means to make the path, rather than find it.
    creates: bool,
}

impl FromRequestParts<Arc<Volumes>> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, volumes: &Arc<Volumes>) -> Answer<Self> {
        let Id(id) = Id::<String>::from_request_parts(parts, volumes).await?;
        let offered = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = offered.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token);
        // Not 404 for a deleted volume, which SDKs would take to mean that only the path is missing.
        let volume = volumes.volume(&id).ok().filter(|volume| volume.info().accepts(token.as_bytes()));
        let volume = volume.ok_or_else(|| {
            let message = format!("volume {id} is gone, or this is not its bearer token; GET /volumes/{id} gives that");
            ApiError::new(StatusCode::UNAUTHORIZED, message)
        })?;
        let Parameters(Query { path, uid, gid, mode, force, depth }) =
            Parameters::from_request_parts(parts, volumes).await?;
        let path = VolumePath::parse(&path).map_err(ApiError::from)?;
        let creates = matches!(parts.method, Method::PUT | Method::POST);
        Ok(Self { volume, path, ownership: Ownership { uid, gid, mode }, force, depth: depth.unwrap_or(1), creates })
    }
}

impl Target {
    async fn run<T: Send + 'static>(&self, work: impl FnOnce(Self) -> Result<T, Error> + Send + 'static) -> Answer<T> {
        let target = self.clone();
        blocking(move || work(target)).await.map_err(|error| {
            // No path leads through a file, so `exists` must be able to say no.
            let missing = !self.creates && matches!(error, Error::NotDirectory);
            let remedy = if matches!(error, Error::Exists) && !self.force { "; pass force to go ahead" } else { "" };
            let ApiError { status, message, .. } = error.into();
            let status = if missing { StatusCode::NOT_FOUND } else { status };
            Failure(ApiError::new(status, format!("{}: {message}{remedy}", self.path)))
        })
    }
}

#[derive(Serialize)]
struct EntryView {
    name: String,
    r#type: &'static str,
    path: String,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: Timestamp,
    mtime: Timestamp,
    ctime: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

fn view(Entry { path, inode }: Entry) -> EntryView {
    let time = |nanoseconds: i64| Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default();
    EntryView {
        name: path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/").into(),
        r#type: match inode.kind {
            Kind::File => "file",
            Kind::Directory => "directory",
            Kind::Symlink => "symlink",
            Kind::Socket | Kind::Fifo => "unknown",
        },
        path,
        size: inode.size,
        mode: inode.mode,
        uid: inode.uid,
        gid: inode.gid,
        atime: time(inode.atime),
        mtime: time(inode.mtime),
        ctime: time(inode.ctime),
        target: inode.target.map(|target| String::from_utf8_lossy(&target).into()),
    }
}

async fn stat(target: Target) -> Answer<Json<EntryView>> {
    Ok(Json(view(target.run(|it| it.volume.stat(&it.path)).await?)))
}

async fn list(target: Target) -> Answer<Response> {
    let answer = |entries: Vec<Entry>| Json(entries.into_iter().map(view).collect::<Vec<_>>()).into_response();
    target.run(move |it| it.volume.list(&it.path, it.depth).map(answer)).await
}

async fn make_directory(target: Target) -> Answer<(StatusCode, Json<EntryView>)> {
    let made = target.run(|it| it.volume.make_directory(&it.path, it.ownership, it.force)).await?;
    Ok((StatusCode::CREATED, Json(view(made))))
}

#[derive(Deserialize)]
struct Update {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

async fn update(target: Target, body: Result<extract::Body<Update>, ApiError>) -> Answer<Json<EntryView>> {
    let Update { uid, gid, mode } = body?.0;
    Ok(Json(view(target.run(move |it| it.volume.set_ownership(&it.path, Ownership { uid, gid, mode })).await?)))
}

async fn remove(target: Target) -> Answer<StatusCode> {
    target.run(|it| it.volume.remove(&it.path)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// If a guest shortens the file meanwhile, the answer falls short of its stated length, which a client notices.
async fn download(target: Target) -> Answer<Response> {
    let (file, size) = target.run(|it| it.volume.read(&it.path)).await?;
    let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file).take(size), PIECE_BYTES);
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream".into()), (header::CONTENT_LENGTH, size.to_string())];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

async fn upload(target: Answer<Target>, request: Request) -> Answer<(StatusCode, Json<EntryView>)> {
    let encoded = request.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
    let expected = request.body().size_hint().lower();
    let mut body = request.into_body().into_data_stream();
    let received = match target {
        Ok(_) if encoded => {
            Err(ApiError::bad_request("Content-Encoding is not supported; send the plain bytes").into())
        }
        Ok(target) => receive(&target, &mut body, expected).await,
        Err(failure) => Err(failure),
    };
    if received.is_err() {
        let _ = timeout(DRAIN_LIMIT, async { while let Some(Ok(_)) = body.next().await {} }).await;
    }
    Ok((StatusCode::CREATED, Json(view(received?))))
}

async fn receive(target: &Target, body: &mut BodyDataStream, expected: u64) -> Answer<Entry> {
    let mut upload = target.run(move |it| it.volume.upload(it.path, it.ownership, it.force, expected)).await?;
    let silent = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the upload has sent nothing for 5 minutes");
    let mut piece = Vec::new();
    while let Some(data) = timeout(UPLOAD_IDLE_LIMIT, body.next()).await.map_err(silent)? {
        let data = data.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
        piece.extend_from_slice(&data);
        if piece.len() >= PIECE_BYTES {
            (upload, piece) = target.run(move |_| upload.append(&piece).map(|()| (upload, piece))).await?;
            piece.clear();
        }
    }
    target.run(move |_| upload.append(&piece).and_then(|()| upload.finish())).await
}
