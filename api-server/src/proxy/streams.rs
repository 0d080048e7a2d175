//! Ends the stream of a command, a watch or a cell with the reason why its guest has gone.

use std::time::Duration;

use aenv_orchestrator::{Disconnect, GuestConnector};
use aenv_proto::guest::{ENVD_PORT, INTERPRETER_PORT};
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;

use super::sender::describe;

/// A Connect frame begins with a byte of flags and four of its length.
const HEADER_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;
/// The agent sends 32 KiB of output a frame. A guest may have replaced it.
const MAX_HELD_BYTES: usize = 1 << 20;
const CAUSE_LIMIT: Duration = Duration::from_secs(2);
/// What is not yet sent when a body fails is dropped.
const SEND_TIME: Duration = Duration::from_millis(100);

/// How a stream is divided, and how far it has got. The reason can follow only a whole part.
enum Format {
    /// Connect's frames, with the start of one that is not whole yet.
    Frames { held: Vec<u8> },
    /// The interpreter's lines of JSON.
    Lines { is_within_one: bool },
    /// Nothing can be added.
    Opaque,
}

impl Format {
    /// What can be passed on, now that `chunk` has come.
    fn pass(&mut self, chunk: Bytes) -> Bytes {
        match self {
            Self::Frames { held } => {
                held.extend_from_slice(&chunk);
                let (mut rest, mut has_ended) = (&held[..], false);
                while let Some(([flags, length @ ..], after)) = rest.split_first_chunk::<HEADER_BYTES>()
                    && let Some(later) = after.get(u32::from_be_bytes(*length) as usize..)
                {
                    (rest, has_ended) = (later, has_ended || flags & END_OF_STREAM != 0);
                }
                if has_ended || rest.len() > MAX_HELD_BYTES {
                    let all = std::mem::take(held);
                    *self = Self::Opaque;
                    return all.into();
                }
                if rest.len() == held.len() {
                    return Bytes::new();
                }
                let rest = rest.to_vec();
                held.truncate(held.len() - rest.len());
                std::mem::replace(held, rest).into()
            }
            Self::Lines { is_within_one } => {
                *is_within_one = chunk.last().map_or(*is_within_one, |byte| *byte != b'\n');
                chunk
            }
            Self::Opaque => chunk,
        }
    }

    fn ending(&self, cut: &Disconnect, message: &str) -> Option<Bytes> {
        match self {
            Self::Frames { .. } => {
                let error = json!({"code": "unavailable", "message": message});
                let end = json!({"error": error, "metadata": {"aenv-cut": [cut.name()]}}).to_string();
                Some([&[END_OF_STREAM][..], &(end.len() as u32).to_be_bytes(), end.as_bytes()].concat().into())
            }
            Self::Lines { is_within_one: false } => {
                // The SDKs split or decode other characters wrongly.
                let value = message.replace(|letter: char| !letter.is_ascii(), "?");
                let line = json!({"type": "error", "name": "SandboxError", "value": value, "traceback": ""});
                Some(format!("{line}\n").into())
            }
            _ => None,
        }
    }
}

/// Passes on what the guest sends. If that fails and the protocol has no way to say so, this body fails too, and so the
/// client's connection is cut instead of ended.
pub fn explained(response: Response<Incoming>, port: u16, link: GuestConnector, is_trusted: bool) -> Response {
    let content_type = response.headers().get(header::CONTENT_TYPE).map(|name| name.as_bytes());
    let format = match (port, content_type) {
        _ if response.headers().contains_key(header::CONTENT_LENGTH) => return response.map(Body::new),
        (ENVD_PORT, Some(b"application/connect+json")) => Format::Frames { held: Vec::new() },
        (INTERPRETER_PORT, Some(b"application/x-ndjson")) => Format::Lines { is_within_one: false },
        _ => return response.map(Body::new),
    };
    enum Next<Reading> {
        Read(Reading),
        Fail(hyper::Error),
        End,
    }
    response.map(|body| {
        let first = Next::Read((body.into_data_stream(), format, link));
        Body::from_stream(stream::unfold(first, move |next| async move {
            let (mut body, mut format, link) = match next {
                Next::Read(reading) => reading,
                Next::Fail(error) => {
                    tokio::time::sleep(SEND_TIME).await;
                    return Some((Err(error), Next::End));
                }
                Next::End => return None,
            };
            let error = loop {
                match body.next().await?.map(|chunk| format.pass(chunk)) {
                    Ok(whole) if whole.is_empty() => {}
                    Ok(whole) => return Some((Ok(whole), Next::Read((body, format, link)))),
                    Err(error) => break error,
                }
            };
            let cut = link.disconnect_reason_within(CAUSE_LIMIT).await;
            Some(match cut.and_then(|cut| format.ending(&cut, &describe(&cut, is_trusted))) {
                // To the SDKs, a cell whose stream ends well has run to its end.
                Some(line) if matches!(format, Format::Lines { .. }) => (Ok(line), Next::Fail(error)),
                Some(frame) => (Ok(frame), Next::End),
                None => (Err(error), Next::End),
            })
        }))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wherever_a_stream_is_cut_only_whole_frames_come_before_the_reason() {
        let frames: [&[u8]; 3] =
            [&[0, 0, 0, 0, 3, 1, 2, 3], &[0, 0, 0, 0, 0], &[END_OF_STREAM, 0, 0, 0, 2, b'{', b'}']];
        let all = frames.concat();
        for (length, size) in (0..=all.len()).flat_map(|length| (1..=all.len()).map(move |size| (length, size))) {
            let mut format = Format::Frames { held: Vec::new() };
            let passed =
                Vec::from_iter(all[..length].chunks(size).flat_map(|chunk| format.pass(chunk.to_vec().into())));
            let whole = [0, 8, 13, 20].into_iter().rfind(|end| *end <= length).unwrap();
            assert_eq!(passed, all[..whole]);
            assert_eq!(format.ending(&Disconnect::Paused, "").is_some(), length < all.len());
        }
    }

    #[test]
    fn a_frame_of_any_length_is_not_held() {
        let mut format = Format::Frames { held: Vec::new() };
        assert!(format.pass(vec![0, 255, 255, 255, 255].into()).is_empty());
        assert_eq!(format.pass(vec![0; MAX_HELD_BYTES].into()).len(), HEADER_BYTES + MAX_HELD_BYTES);
        assert_eq!(format.ending(&Disconnect::Paused, ""), None);
    }
}
