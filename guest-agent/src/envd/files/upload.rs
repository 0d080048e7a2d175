//! `POST /files`.
//!
//! Files are written in place. A temporary file and a rename would break hard links and change what watchers see.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::State;
use axum::http::{HeaderMap, Uri, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Serialize;

use super::entry::base_name;
use super::metadata::{self, Labels};
use super::operations::make_folders;
use super::preallocate::PreallocatingFile;
use crate::accounts::User;
use crate::envd::caller::Caller;
use crate::envd::error::ApiError;
use crate::envd::{Envd, Shared};
use crate::error::{Context, OsError, blocking};

/// A file up to this size is one write, and so one event for a watcher.
const BATCH_BYTES: usize = 1 << 20;
/// However small a part is, it may hold on to a whole buffer of the connection's.
const MAX_BATCH_PARTS: usize = 32;
const MAX_FILES: usize = 100_000;
/// The multipart parser buffers until it finds a boundary or the end of a part's headers.
const MAX_UNPARSED_BYTES: usize = 8 << 20;

#[derive(Serialize)]
struct Written {
    name: String,
    path: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    metadata: Labels,
}

pub async fn upload(State(envd): Shared, uri: Uri, headers: HeaderMap, body: Body) -> Response {
    let mut body = body.into_data_stream();
    let written = receive(&envd, &uri, &headers, &mut body).await;
    // The agent reads the rest of the body, because a client that is still sending would get a reset instead of the
    // response.
    while let Some(Ok(_)) = body.next().await {}
    written.map_or_else(ApiError::into_plain, |written| Json(written).into_response())
}

async fn receive(
    envd: &Envd,
    uri: &Uri,
    headers: &HeaderMap,
    body: &mut BodyDataStream,
) -> Result<Vec<Written>, ApiError> {
    let (caller, path) = super::target(envd, uri)?;
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let gzip = match text(header::CONTENT_ENCODING).to_ascii_lowercase().as_str() {
        "" | "identity" => false,
        "gzip" => true,
        other => return Err(ApiError::malformed(format!("the Content-Encoding {other:?} is not gzip"))),
    };
    let upload = Upload { caller, labels: metadata::from_headers(headers)?, gzip };

    let content_type = text(header::CONTENT_TYPE);
    if content_type.starts_with("application/octet-stream") {
        let path = path.ok_or_else(|| ApiError::malformed("a raw upload needs ?path="))?;
        return Ok(vec![upload.store(path, body.map_err(ApiError::malformed)).await?]);
    }
    match multer::parse_boundary(content_type) {
        Ok(boundary) if !gzip => upload.store_parts(path, body, boundary).await,
        _ => Err(ApiError::malformed("send application/octet-stream, or multipart/form-data without gzip")),
    }
}

#[derive(Clone)]
struct Upload {
    caller: Caller,
    labels: Labels,
    gzip: bool,
}

impl Upload {
    async fn store_parts(
        &self,
        path: Option<String>,
        body: &mut BodyDataStream,
        boundary: String,
    ) -> Result<Vec<Written>, ApiError> {
        let unparsed = AtomicUsize::new(0);
        let bounded = body.map(|chunk| {
            let chunk = chunk.map_err(io::Error::other)?;
            match unparsed.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_UNPARSED_BYTES {
                true => Err(io::Error::other("a boundary or the end of a part's headers is missing")),
                false => Ok(chunk),
            }
        });
        let progress = || unparsed.store(0, Ordering::Relaxed);

        let mut parts = multer::Multipart::new(bounded, boundary);
        let mut written = Vec::new();
        while let Some(part) = parts.next_field().await.map_err(ApiError::malformed)? {
            progress();
            if part.name() != Some("file") {
                continue;
            }
            if written.len() == MAX_FILES {
                return Err(ApiError::Limit { limit: MAX_FILES, what: "files in an upload", remedy: "split it" });
            }
            if path.is_some() && !written.is_empty() {
                return Err(ApiError::malformed("?path= names one file, but the form holds several"));
            }
            let disposition = part.headers().get(header::CONTENT_DISPOSITION);
            let name = path.clone().or_else(|| file_name(str::from_utf8(disposition?.as_bytes()).ok()?));
            let name = name.ok_or_else(|| ApiError::malformed("a part has no filename, and there is no ?path="))?;
            written.push(self.store(name, part.inspect(|_| progress()).map_err(ApiError::malformed)).await?);
        }
        if written.is_empty() {
            return Err(ApiError::malformed("the form has no part named `file`"));
        }
        Ok(written)
    }

    async fn store(
        &self,
        name: String,
        content: impl Stream<Item = Result<Bytes, ApiError>>,
    ) -> Result<Written, ApiError> {
        let mut content = pin!(content);
        let (batch, last) = first_batch(&mut content).await?;
        let Self { caller, labels, gzip } = self.clone();
        let opened = caller.act(move |context| {
            let path = context.resolve(&name);
            let file = PreallocatingFile::new(create(&path, &context.user, &labels)?);
            let encoding = if gzip { Encoding::Gzip(Box::new(MultiGzDecoder::new(file))) } else { Encoding::Raw(file) };
            Ok(Sink { path, encoding }.write(&[batch.into()], last)?)
        });
        let (mut sink, mut done) = (opened.await?, last);
        while !done {
            let (batch, last) = next_batch(&mut content).await?;
            (sink, done) = (blocking(move || sink.write(&batch, last)).await?, last);
        }
        let path = sink.path.to_string_lossy().into_owned();
        Ok(Written { name: base_name(&sink.path), path, r#type: "file", metadata: self.labels.clone() })
    }
}

/// Reads the first batch, and returns with it whether the content has ended.
async fn first_batch(
    content: &mut (impl Stream<Item = Result<Bytes, ApiError>> + Unpin),
) -> Result<(Vec<u8>, bool), ApiError> {
    let mut batch = Vec::new();
    while batch.len() <= BATCH_BYTES {
        match content.try_next().await? {
            Some(chunk) => batch.extend_from_slice(&chunk),
            None => return Ok((batch, true)),
        }
    }
    Ok((batch, false))
}

/// Reads a later batch. It is larger and not copied, as each batch is handed to another thread.
async fn next_batch(
    content: &mut (impl Stream<Item = Result<Bytes, ApiError>> + Unpin),
) -> Result<(Vec<Bytes>, bool), ApiError> {
    let (mut parts, mut size) = (Vec::new(), 0);
    while size < 2 * BATCH_BYTES && parts.len() < MAX_BATCH_PARTS {
        let Some(part) = content.try_next().await? else { return Ok((parts, true)) };
        size += part.len();
        parts.push(part);
    }
    Ok((parts, false))
}

fn create(path: &Path, user: &User, labels: &Labels) -> Result<File, ApiError> {
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(ApiError::NotFile(path.into()));
    }
    make_folders(path.parent().unwrap_or(path), user)?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o644).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let file = options.open(path).context(format_args!("create {}", path.display()))?;
    fchown(&file, Some(user.uid), Some(user.gid)).context(format_args!("set the owner of {}", path.display()))?;
    metadata::replace(&file, labels).context(format_args!("store the metadata of {}", path.display()))?;
    Ok(file)
}

struct Sink {
    path: PathBuf,
    encoding: Encoding,
}

enum Encoding {
    Raw(PreallocatingFile),
    Gzip(Box<MultiGzDecoder<PreallocatingFile>>),
}

impl Sink {
    fn write(mut self, parts: &[Bytes], last: bool) -> Result<Self, OsError> {
        let write_to = |sink: &mut dyn Write| parts.iter().try_for_each(|part| sink.write_all(part));
        match &mut self.encoding {
            Encoding::Raw(file) => write_to(file),
            // Finishing checks the length and checksum, which is what catches a stream that was cut short.
            Encoding::Gzip(decoder) if last => write_to(decoder).and_then(|()| decoder.try_finish()),
            Encoding::Gzip(decoder) => write_to(decoder),
        }
        .context(format_args!("write {}", self.path.display()))?;
        Ok(self)
    }
}

/// Returns a part's whole path, not its last component. Clients send `"` as `%22`; Python doubles `\` and JavaScript
/// does not.
fn file_name(disposition: &str) -> Option<String> {
    let value = disposition.split_once("filename=")?.1;
    let Some(quoted) = value.strip_prefix('"') else {
        return value.split(';').next().map(|name| name.trim().to_owned());
    };
    let mut name = String::new();
    let mut letters = quoted.chars().peekable();
    loop {
        match letters.next()? {
            '"' => return Some(name.replace("%22", "\"")),
            '\\' => name.push(letters.next_if(|next| matches!(next, '\\' | '"')).unwrap_or('\\')),
            letter => name.push(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::file_name;

    #[test]
    fn file_names_survive_each_clients_quoting() {
        for (sent, meant) in [
            (r#""/a/ü; b.txt""#, "/a/ü; b.txt"),
            (r#""say %22hi%22""#, r#"say "hi""#),
            (r#""say \"hi\""; x=1"#, r#"say "hi""#),
            (r#""py\\thon""#, r"py\thon"),
            (r#""java\script""#, r"java\script"),
            ("bare; x=1", "bare"),
        ] {
            assert_eq!(file_name(&format!(r#"form-data; name="file"; filename={sent}"#)).unwrap(), meant);
        }
        assert_eq!(file_name(r#"form-data; name="file""#), None);
    }
}
