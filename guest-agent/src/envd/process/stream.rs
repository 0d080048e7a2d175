//! A client's stream of one process's events.

use futures_util::stream::{self, BoxStream, StreamExt};

use super::backlog::{DISK_BYTES, Piece, Reader, Skipped, UNREAD_BYTES};
use super::messages::{Event, Report, Source};
use crate::acks::AckTracker;
use crate::envd::connect::{self, Frames};
use crate::envd::error::ApiError;
use crate::error::Context;

const OVERTAKEN: ApiError = ApiError::Limit {
    limit: DISK_BYTES as usize,
    what: "bytes of output that waits for its clients, or of half the free disk,",
    remedy: "the command goes on, but output is lost; read faster, or send it to a file",
};

fn frames(event: Event) -> Frames {
    Frames::More(connect::message(&Report { event }))
}

impl Skipped {
    /// Returns the notice that a client gets when its stream does not start at the beginning of the output.
    fn notice(&self) -> Option<String> {
        let kept = UNREAD_BYTES >> 20;
        match self {
            Self { dropped: 0, sent: 0 } => None,
            Self { dropped: 0, .. } => {
                Some("aenv: earlier output went to another stream and is not repeated, so some may be missing".into())
            }
            Self { dropped, .. } => {
                Some(format!("aenv: about {dropped} bytes of output are lost; at most {kept} MiB wait for a client"))
            }
        }
    }
}

/// `notices` is where the client is told of output that it does not get.
pub fn open(
    pid: u32,
    (reader, skipped): (Reader, Skipped),
    notices: Source,
    acks: AckTracker,
) -> BoxStream<'static, Frames> {
    let end_of_line = if notices == Source::Pty { "\r\n" } else { "\n" };
    let notice = skipped.notice().map(|text| frames(Event::data(notices, (text + end_of_line).as_bytes())));
    let rest = stream::unfold((reader, acks), async |(mut reader, acks)| {
        let next = match reader.next().await.context("read the command's output back from the disk") {
            Ok(Piece::Output(source, bytes, delivery)) => {
                acks.on_ack(|| delivery.confirm());
                frames(Event::data(source, &bytes))
            }
            Ok(Piece::Ending(ending)) => ending,
            Ok(Piece::Overtaken) => Frames::failure(&OVERTAKEN),
            Err(error) => Frames::failure(&error.into()),
        };
        Some((next, (reader, acks)))
    });
    stream::iter([frames(Event::Start { pid })].into_iter().chain(notice)).chain(rest).boxed()
}
