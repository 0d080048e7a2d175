//! A client's stream of one process's events.

use futures_util::stream::{self, BoxStream, StreamExt};

use super::backlog::{Backlog, DISK_BYTES, Piece, UNREAD_BYTES};
use super::messages::{Event, Report, Source};
use crate::envd::connect::{self, Frames};
use crate::envd::error::ApiError;
use crate::error::Context;
use crate::receipts::Receipts;

const OVERTAKEN: ApiError = ApiError::Limit {
    limit: DISK_BYTES as usize,
    what: "bytes of output that waits for its clients, or of half the free disk,",
    remedy: "the command goes on, but output is lost; read faster, or send it to a file",
};

fn frames(event: Event) -> Frames {
    Frames::More(connect::message(&Report { event }))
}

/// `notices` is where the client is told of output that is gone.
pub fn open(pid: u32, backlog: &Backlog, notices: Source, receipts: Receipts) -> BoxStream<'static, Frames> {
    let (reader, dropped) = backlog.reader();
    let notice = (dropped > 0).then(|| {
        let kept = UNREAD_BYTES >> 20;
        let text = format!("aenv: about {dropped} bytes of output are lost; at most {kept} MiB wait for a client\r\n");
        frames(Event::data(notices, text.as_bytes()))
    });
    let rest = stream::unfold((reader, receipts), async |(mut reader, receipts)| {
        let next = match reader.next().await.context("read the command's output back from the disk") {
            Ok(Piece::Output(source, bytes, delivery)) => {
                receipts.on_arrival(|| delivery.confirm());
                frames(Event::data(source, &bytes))
            }
            Ok(Piece::Ending(ending)) => ending,
            Ok(Piece::Overtaken) => Frames::failure(&OVERTAKEN),
            Err(error) => Frames::failure(&error.into()),
        };
        Some((next, (reader, receipts)))
    });
    stream::iter([frames(Event::Start { pid })].into_iter().chain(notice)).chain(rest).boxed()
}
