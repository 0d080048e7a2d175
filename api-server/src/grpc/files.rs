//! Uploads and downloads. Each chunk is passed on before the next is read.

use std::future::ready;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, ready};

use aenv_orchestrator::{Node, Team};
use aenv_proto::public::{Chunk, File, UploadRequest, UploadResponse};
use axum::body::Body;
use axum::http::{Method, header};
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use serde::Deserialize;
use tonic::{Status, Streaming};

use super::guest::{self, Guest, cut, garbled};
use super::rest::{required, with_query};
use super::{Answer, Feed};

fn address(file: &File) -> Answer<String> {
    Ok(with_query("/files", &[("path", required("path", &file.path)?), ("username", &file.user)]))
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
    let mut chunks = stream::once(ready(Ok(data))).chain(later);
    // The file's size once the caller has sent it all, or how the caller failed.
    let sent = Arc::new(OnceLock::<Answer<u64>>::new());
    let (outcome, mut size) = (sent.clone(), 0);
    let body = stream::poll_fn(move |context| {
        let chunk = ready!(chunks.poll_next_unpin(context));
        match &chunk {
            Some(Ok(data)) => size += data.len() as u64,
            Some(Err(status)) => _ = outcome.set(Err(status.clone())),
            None => _ = outcome.set(Ok(size)),
        }
        Poll::Ready(chunk)
    });
    let request = guest.request(Method::POST, &address).header(header::CONTENT_TYPE, "application/octet-stream");
    let answer = guest.send(request, Body::from_stream(body)).await.map_err(guest.explainer());
    let (size, answer) = (sent.get().cloned().transpose()?, answer?);

    #[derive(Deserialize)]
    struct Written {
        path: String,
    }
    let [Written { path }] = serde_json::from_slice::<[Written; 1]>(&guest::whole(answer).await?).map_err(garbled)?;
    Ok(UploadResponse { path, size: size.ok_or_else(|| garbled("it answered before the file's end"))? })
}

/// A chunk is at most hyper's read buffer, which is far below the 4 MiB that clients take.
pub async fn download(node: &Arc<Node>, team: &Team, file: File) -> Answer<Feed<Chunk>> {
    let address = address(&file)?;
    let mut guest = Guest::find(node, team, &file.sandbox_id).await?;
    let answer = guest.send(guest.request(Method::GET, &address), Body::empty()).await.map_err(guest.explainer())?;
    Ok(answer.into_data_stream().map_ok(|data| Chunk { data }).map_err(cut).map_err(guest.explainer()).boxed())
}
