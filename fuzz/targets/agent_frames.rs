//! What the server reads from an agent that runs a command. The server is a program, so its module is included.
#![no_main]

#[rustfmt::skip]
#[path = "../../api-server/src/grpc/reports.rs"]
mod reports;

use aenv_fuzz::{Damage, damaged};
use futures_util::FutureExt;

type Answer<T> = Result<T, tonic::Status>;

mod guest {
    pub use self::cut as garbled;

    pub fn cut(cause: impl std::fmt::Display) -> tonic::Status {
        tonic::Status::aborted(cause.to_string())
    }
}

mod status {
    pub fn bounded(code: tonic::Code, message: &str) -> tonic::Status {
        tonic::Status::new(code, message)
    }
}

const FRAMES: [(u8, &str); 5] = [
    (0, r#"{"event":{"start":{"pid":7}}}"#),
    (0, r#"{"event":{"data":{"stdout":"aGk="}}}"#),
    (0, r#"{"event":{"keepalive":{}}}"#),
    (0, r#"{"event":{"end":{"exitCode":1,"error":"why"}}}"#),
    (2, r#"{"error":{"code":"data_loss","message":"why"}}"#),
];

libfuzzer_sys::fuzz_target!(|input: ([Damage; 5], Damage)| {
    let frame = |((flags, text), damage): (&(u8, &str), &Damage)| {
        let text = damaged(text.as_bytes(), damage);
        [&[*flags][..], &(text.len() as u32).to_be_bytes(), &text].concat()
    };
    let stream: Vec<u8> = FRAMES.iter().zip(&input.0).flat_map(frame).collect();
    let mut reports = reports::Reports::new(damaged(&stream, &input.1).into());
    while reports.next().now_or_never().expect("all of the stream is there").is_ok() {}
});
