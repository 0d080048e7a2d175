//! Ends the stream of a command, a watch or a cell with the reason why its guest has gone.

use std::time::Duration;

use aenv_orchestrator::{Disconnect, GuestConnector};
use aenv_proto::connect::{self, Decoder, END_OF_STREAM, Frame, FrameDecoder};
use aenv_proto::guest::{ENVD_PORT, INTERPRETER_PORT};
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::Response;
use bytes::BytesMut;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;

use super::sender::describe;

/// The agent sends 32 KiB of output a frame. A guest may have replaced it.
const MAX_HELD_BYTES: usize = 1 << 20;
const CAUSE_LIMIT: Duration = Duration::from_secs(2);
/// A body that fails drops what it has not sent yet, so the failure waits this long.
const SEND_TIME: Duration = Duration::from_millis(100);

/// How a stream is divided, and how far it has got. The reason can follow only a whole part.
enum Format {
    /// Connect's frames, with the start of one that is not whole yet.
    Frames { held: BytesMut },
    /// The interpreter's lines of JSON.
    Lines { is_within_one: bool },
    /// Nothing can be added.
    Opaque,
}

impl Format {
    /// Takes the next chunk from the guest, and returns what can be passed on now.
    fn pass(&mut self, chunk: Bytes) -> Bytes {
        match self {
            Self::Frames { held } => {
                held.extend_from_slice(&chunk);
                let (mut whole, mut decoder) = (Vec::new(), FrameDecoder::new(MAX_HELD_BYTES));
                loop {
                    match decoder.decode(held) {
                        Ok(None) => return whole.into(),
                        Ok(Some(frame)) if !frame.is_end_of_stream() => whole.extend_from_slice(&frame.into_bytes()),
                        // No reason can follow the last frame, or a frame that is too large to hold.
                        last => {
                            let last = last.ok().flatten().map(Frame::into_bytes).unwrap_or_default();
                            let all = [&whole[..], &last, held].concat();
                            *self = Self::Opaque;
                            return all.into();
                        }
                    }
                }
            }
            Self::Lines { is_within_one } => {
                *is_within_one = chunk.last().map_or(*is_within_one, |byte| *byte != b'\n');
                chunk
            }
            Self::Opaque => chunk,
        }
    }

    fn ending(&self, reason: &Disconnect, message: &str) -> Option<Bytes> {
        match self {
            Self::Frames { .. } => {
                let error = json!({"code": "unavailable", "message": message});
                let end = json!({"error": error, "metadata": {"aenv-cut": [reason.name()]}}).to_string();
                Some(connect::encode(END_OF_STREAM, end.as_bytes()))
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
pub fn explained(response: Response<Incoming>, port: u16, connector: GuestConnector, is_trusted: bool) -> Response {
    let content_type = response.headers().get(header::CONTENT_TYPE).map(|name| name.as_bytes());
    let format = match (port, content_type) {
        _ if response.headers().contains_key(header::CONTENT_LENGTH) => return response.map(Body::new),
        (ENVD_PORT, Some(b"application/connect+json")) => Format::Frames { held: BytesMut::new() },
        (INTERPRETER_PORT, Some(b"application/x-ndjson")) => Format::Lines { is_within_one: false },
        _ => return response.map(Body::new),
    };
    enum Next<Reading> {
        Read(Reading),
        Fail(hyper::Error),
        End,
    }
    response.map(|body| {
        let first = Next::Read((body.into_data_stream(), format, connector));
        Body::from_stream(stream::unfold(first, move |next| async move {
            let (mut body, mut format, connector) = match next {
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
                    Ok(whole) => return Some((Ok(whole), Next::Read((body, format, connector)))),
                    Err(error) => break error,
                }
            };
            let reason = connector.disconnect_reason_within(CAUSE_LIMIT).await;
            Some(match reason.and_then(|reason| format.ending(&reason, &describe(&reason, is_trusted))) {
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
            let mut format = Format::Frames { held: BytesMut::new() };
            let passed =
                Vec::from_iter(all[..length].chunks(size).flat_map(|chunk| format.pass(chunk.to_vec().into())));
            let whole = [0, 8, 13, 20].into_iter().rfind(|end| *end <= length).unwrap();
            assert_eq!(passed, all[..whole]);
            assert_eq!(format.ending(&Disconnect::Paused, "").is_some(), length < all.len());
        }
    }

    #[test]
    fn a_frame_of_any_length_is_not_held() {
        let mut format = Format::Frames { held: BytesMut::new() };
        assert_eq!(format.pass(vec![0, 255, 255, 255, 255].into()).len(), connect::HEADER_BYTES);
        assert_eq!(format.pass(vec![0; MAX_HELD_BYTES].into()).len(), MAX_HELD_BYTES);
        assert_eq!(format.ending(&Disconnect::Paused, ""), None);
    }
}
