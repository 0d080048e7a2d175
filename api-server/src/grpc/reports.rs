//! The frames in which a guest's agent reports on a command.

use std::io;

use aenv_proto::connect::{FrameDecoder, FrameError};
use aenv_proto::public::Exit;
use aenv_proto::public::command_event::Event;
use axum::body::{Body, Bytes};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use tokio_util::codec::FramedRead;
use tokio_util::io::StreamReader;
use tonic::{Code, Status};

use super::guest::{cut, garbled};
use super::{Answer, status};

/// The agent sends 32 KiB of output a frame. A guest may have replaced it.
const MAX_FRAME_BYTES: usize = 4 << 20;

#[derive(Deserialize, Default)]
#[serde(default)]
struct Payload {
    event: Report,
    error: Option<Refusal>,
}

/// A keepalive has none of these.
#[derive(Deserialize, Default)]
struct Report {
    start: Option<Start>,
    data: Option<Data>,
    end: Option<End>,
}

#[derive(Deserialize)]
struct Start {
    pid: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Data {
    /// A terminal has one output, which callers receive as stdout.
    #[serde(alias = "pty")]
    Stdout(String),
    Stderr(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct End {
    exit_code: i32,
    error: Option<String>,
}

#[derive(Deserialize)]
struct Refusal {
    code: String,
    message: String,
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.code.as_str() {
            // The second is how the agent refuses an unknown user.
            "invalid_argument" | "unauthenticated" => Code::InvalidArgument,
            "resource_exhausted" => Code::ResourceExhausted,
            "deadline_exceeded" => Code::DeadlineExceeded,
            "data_loss" => Code::DataLoss,
            "not_found" => Code::NotFound,
            "aborted" => Code::Aborted,
            _ => Code::Internal,
        };
        status::bounded(code, &refusal.message)
    }
}

pub struct Reports(FramedRead<StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>, FrameDecoder>);

impl Reports {
    pub fn new(body: Body) -> Self {
        let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other).boxed());
        Self(FramedRead::new(bytes, FrameDecoder::new(MAX_FRAME_BYTES)))
    }

    /// Nothing is read after the exit, so any end of the stream is a failure.
    pub async fn next(&mut self) -> Answer<Event> {
        loop {
            let frame = match self.0.next().await {
                Some(Ok(frame)) => frame,
                Some(Err(error @ FrameError::TooLarge { .. })) => return Err(garbled(error)),
                Some(Err(error)) => return Err(cut(error)),
                None => return Err(cut("the stream ends before the command")),
            };
            let Payload { event, error } = serde_json::from_slice(frame.payload()).map_err(garbled)?;
            if frame.is_end_of_stream() {
                return Err(error.map_or_else(|| garbled("the stream ends before the command"), Status::from));
            }
            let decode = |text: String| BASE64_STANDARD.decode(text).map(Bytes::from).map_err(garbled);
            return Ok(match event {
                Report { start: Some(start), .. } => Event::Pid(start.pid),
                Report { data: Some(Data::Stdout(text)), .. } => Event::Stdout(decode(text)?),
                Report { data: Some(Data::Stderr(text)), .. } => Event::Stderr(decode(text)?),
                Report { end: Some(end), .. } => {
                    Event::Exit(Exit { code: Some(end.exit_code), cause: end.error.unwrap_or_default() })
                }
                _ => continue,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_proto::connect::{self, END_OF_STREAM};

    use super::*;

    fn frame(flags: u8, text: &str) -> Vec<u8> {
        connect::encode(flags, text.as_bytes()).into()
    }

    async fn first(bytes: &[u8]) -> Result<Event, Code> {
        Reports::new(bytes.to_vec().into()).next().await.map_err(|status| status.code())
    }

    #[tokio::test]
    async fn only_a_whole_and_sound_frame_is_an_event() {
        let output = [frame(0, r#"{"event":{"keepalive":{}}}"#), frame(0, r#"{"event":{"data":{"stdout":"aGk="}}}"#)];
        let output = output.concat();
        assert_eq!(first(&output).await, Ok(Event::Stdout("hi".into())));
        for length in 0..output.len() {
            assert_eq!(first(&output[..length]).await, Err(Code::Aborted));
        }
        for bad in [
            vec![0, 255, 255, 255, 255],
            frame(0, "["),
            frame(0, r#"{"event":{"data":{"stdout":"!"}}}"#),
            frame(0, r#"{"event":{"end":{}}}"#),
            frame(END_OF_STREAM, "{}"),
            frame(END_OF_STREAM, r#"{"error":{"code":"ok","message":""}}"#),
        ] {
            assert_eq!(first(&bad).await, Err(Code::Internal));
        }
    }
}
