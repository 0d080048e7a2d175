//! `GET /files`.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use rustix::buffer::spare_capacity;
use serde_json::json;

use crate::envd::Shared;
use crate::envd::error::ApiError;
use crate::error::{Context, blocking};
use crate::execution::ExecContext;

const CHUNK_BYTES: u64 = 1 << 20;
/// Files in /proc and /sys misstate their size, as 0 or as one page. Small files are therefore read before answering.
const SMALL_FILE_BYTES: u64 = 1 << 20;

pub async fn download(State(envd): Shared, uri: Uri, headers: HeaderMap) -> Response {
    let answer = async {
        let (caller, path) = super::target(&envd, &uri)?;
        // No validator is ever sent, so no `If-Range` can match.
        let range = headers.get(header::RANGE).filter(|_| !headers.contains_key(header::IF_RANGE));
        let range = range.and_then(|range| range.to_str().ok()).map(str::to_owned);
        caller
            .act(move |context| respond(&context, &context.resolve(&path.unwrap_or_default()), range.as_deref()))
            .await
    };
    answer.await.unwrap_or_else(ApiError::into_plain)
}

fn respond(context: &ExecContext, path: &Path, range: Option<&str>) -> Result<Response, ApiError> {
    let action = format!("read {}", path.display());
    // Opening a FIFO would otherwise wait for a writer.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut file = context.open(path, OpenOptions::new().read(true).custom_flags(flags)).context(&action)?;
    let found = file.metadata().context(&action)?;
    if !found.is_file() {
        return Err(ApiError::NotFile(path.into()));
    }
    let size = found.len();
    let common = [(header::CONTENT_TYPE, "application/octet-stream"), (header::ACCEPT_RANGES, "bytes")];

    Ok(match range.and_then(|range| parse_range(range, size)) {
        Some(range) if range.is_empty() => {
            let error = json!({"code": 416, "message": format!("the range is outside the file's {size} bytes")});
            let extent = [(header::CONTENT_RANGE, format!("bytes */{size}"))];
            (StatusCode::RANGE_NOT_SATISFIABLE, extent, Json(error)).into_response()
        }
        Some(Range { start, end }) => {
            file.seek(SeekFrom::Start(start)).context(&action)?;
            let extent = [(header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))];
            (StatusCode::PARTIAL_CONTENT, common, extent, exactly(file, end - start)).into_response()
        }
        None if size >= SMALL_FILE_BYTES => (common, exactly(file, size)).into_response(),
        None => {
            let mut start = Vec::with_capacity(size as usize + 1);
            if (&file).take(SMALL_FILE_BYTES).read_to_end(&mut start).context(&action)? < SMALL_FILE_BYTES as usize {
                return Ok((common, start).into_response());
            }
            (common, Body::from_stream(stream::iter([Ok(start)]).chain(chunks(file, u64::MAX)))).into_response()
        }
    })
}

/// The response declares its length, so a file that shrinks meanwhile breaks the connection instead of arriving
/// truncated.
fn exactly(file: File, length: u64) -> impl IntoResponse {
    ([(header::CONTENT_LENGTH, length.to_string())], Body::from_stream(chunks(file, length)))
}

/// This avoids tokio's file type, which would copy each byte once more and so cost a third of the speed.
fn chunks(file: File, most: u64) -> impl Stream<Item = io::Result<Vec<u8>>> {
    stream::try_unfold((file, most), |(file, left)| {
        let size = left.min(CHUNK_BYTES) as usize;
        let mut chunk = Vec::with_capacity(size);
        blocking(move || {
            let read = rustix::io::read(&file, spare_capacity(&mut chunk))?.min(size);
            chunk.truncate(read);
            Ok((read != 0).then_some((chunk, (file, left - read as u64))))
        })
    })
}

/// Parses a `Range` header. `None` means that the caller ignores it, which HTTP allows for several ranges or a
/// malformed one. An empty result means that the range cannot be satisfied.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => Some(first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size)),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_range;

    #[test]
    fn ranges_are_clamped_to_the_file() {
        for (header, expected) in [("2-4", 2..5), ("2-", 2..10), ("-3", 7..10), ("-30", 0..10), ("8-99", 8..10)] {
            assert_eq!(parse_range(&format!("bytes={header}"), 10), Some(expected));
        }
        assert!(parse_range("bytes=10-", 10).unwrap().is_empty());
        assert_eq!([parse_range("bytes=0-1,3-4", 10), parse_range("lines=1-2", 10)], [None, None]);
    }
}
