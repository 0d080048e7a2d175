//! Uploads and downloads of a guest's files. Each chunk is passed on before the next is read.

use std::sync::Arc;

use aenv_orchestrator::{Node, Team};
use aenv_proto::public::{Chunk, File, UploadRequest, UploadResponse};
use axum::body::Body;
use axum::http::{Method, header};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tonic::{Status, Streaming};

use super::fields::missing;
use super::guest::{self, Guest, cut, garbled};
use super::{Answer, MessageStream, uploads};

fn address(file: &File) -> Answer<String> {
    let [path, user] = [&file.path, &file.user].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string());
    match (path.as_str(), user.as_str()) {
        ("", _) => Err(missing("path")),
        (_, "") => Ok(format!("/files?path={path}")),
        _ => Ok(format!("/files?path={path}&username={user}")),
    }
}

pub async fn upload(node: &Arc<Node>, team: &Team, mut requests: Streaming<UploadRequest>) -> Answer<UploadResponse> {
    let Some(UploadRequest { file: Some(file), data }) = requests.message().await? else {
        return Err(Status::invalid_argument("the first message must have `file`"));
    };
    let address = address(&file)?;
    let mut guest = Guest::find(node, team, &file.sandbox_id).await?;

    let later = requests.map(|request| match request? {
        UploadRequest { file: None, data } => Ok(data),
        _ => Err(Status::invalid_argument("only the first message may have `file`")),
    });
    let (upload, sent) = uploads::upload(data, later);
    let request = guest.request(Method::POST, &address).header(header::CONTENT_TYPE, "application/octet-stream");
    let answer = guest.send(request, Body::from_stream(upload.content)).await.map_err(guest.explainer());
    let (size, answer) = (sent.size()?, answer?);

    #[derive(Deserialize)]
    struct Written {
        path: String,
    }
    let [Written { path }] = serde_json::from_slice::<[Written; 1]>(&guest::whole(answer).await?).map_err(garbled)?;
    Ok(UploadResponse { path, size: size.ok_or_else(|| garbled("it answered before the file's end"))? })
}

/// A chunk is at most hyper's read buffer, which is far below the 4 MiB that clients take.
pub async fn download(node: &Arc<Node>, team: &Team, file: File) -> Answer<MessageStream<Chunk>> {
    let address = address(&file)?;
    let mut guest = Guest::find(node, team, &file.sandbox_id).await?;
    let answer = guest.send(guest.request(Method::GET, &address), Body::empty()).await.map_err(guest.explainer())?;
    Ok(answer.into_data_stream().map_ok(|data| Chunk { data }).map_err(cut).map_err(guest.explainer()).boxed())
}
