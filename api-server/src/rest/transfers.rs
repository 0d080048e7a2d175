//! The routes whose bodies are files, which are streamed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::{Operation, ReadVolumeFile, ResponseBody, UploadFiles, WriteVolumeFile};
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::{Rest, request, send};
use crate::control::{Answer, ApiError, Caller, Download, Upload};

/// A client that is still sending when the connection closes sees a reset instead of our answer.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn upload_files(rest: Arc<Rest>, request: Request) -> Answer<Response> {
    let plane = &rest.plane;
    receive(&rest, request, |caller, request: UploadFiles, upload| async move {
        plane.upload_files(&caller, request, upload).await
    })
    .await
}

pub(super) async fn write_volume_file(rest: Arc<Rest>, request: Request) -> Answer<Response> {
    let plane = &rest.plane;
    receive(&rest, request, |caller, request: WriteVolumeFile, upload| async move {
        if caller.headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(ApiError::bad_request("Content-Encoding is not supported; send the plain bytes"));
        }
        plane.write_volume_file(&caller, request, upload).await
    })
    .await
}

pub(super) async fn read_volume_file(rest: Arc<Rest>, request: Request) -> Answer<Response> {
    let (caller, request) = request::decode::<ReadVolumeFile>(&rest.keys, request).await?;
    let Download { size, content } = rest.plane.read_volume_file(&caller, request).await?;
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream".into()), (header::CONTENT_LENGTH, size.to_string())];
    Ok((headers, Body::from_stream(content)).into_response())
}

/// Hands the body to `store`. If that fails, the rest of the body is read for a while, so that the client gets the error.
async fn receive<O: Operation, Stored: Future<Output = Answer<O::Response>>>(
    rest: &Rest,
    request: Request,
    store: impl FnOnce(Caller, O, Upload) -> Stored,
) -> Answer<Response> {
    let (head, body) = request.into_parts();
    let expected_bytes = body.size_hint().lower();
    let body = Arc::new(Mutex::new(body.into_data_stream().map_err(io::Error::other).fuse()));
    let reader = || {
        let body = body.clone();
        stream::poll_fn(move |context| body.lock().poll_next_unpin(context)).boxed()
    };
    let (content, mut unread) = (reader(), reader());
    let stored = async {
        let (caller, raw) = request::read_head(&rest.keys, O::SPEC, head).await?;
        store(caller, O::decode(raw)?, Upload { expected_bytes, content }).await
    };
    let error = match stored.await {
        Ok(response) => return Ok(send(response.encode(O::SPEC.status))),
        Err(error) => error,
    };
    let _ = tokio::time::timeout(DRAIN_LIMIT, async { while let Some(Ok(_)) = unread.next().await {} }).await;
    Err(error)
}
