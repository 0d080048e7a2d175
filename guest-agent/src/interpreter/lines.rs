//! The lines of an `/execute` response.

use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use axum::body::Body;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::mpsc;

use super::jupyter::{Bundle, Failure};

const KEEPALIVE: Duration = Duration::from_secs(5);

const FORMATS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("text/latex", "latex"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Line {
    NumberOfExecutions {
        execution_count: u64,
    },
    Stdout {
        text: String,
        timestamp: Timestamp,
    },
    Stderr {
        text: String,
        timestamp: Timestamp,
    },
    Result {
        is_main_result: bool,
        #[serde(flatten)]
        formats: Bundle,
        extra: Bundle,
    },
    Error {
        name: String,
        value: String,
        traceback: String,
    },
    Keepalive,
    EndOfExecution,
}

impl Line {
    pub fn stream(is_stderr: bool, text: String) -> Self {
        let timestamp = Timestamp::now();
        if is_stderr { Self::Stderr { text, timestamp } } else { Self::Stdout { text, timestamp } }
    }

    pub fn result(is_main_result: bool, mut extra: Bundle) -> Self {
        let mut formats: Bundle = FORMATS
            .iter()
            .filter_map(|(media_type, key)| Some((key.to_string(), extra.remove(*media_type)?)))
            .collect();
        if let Some(text) = formats.get_mut("text")
            && let Some(bare) = unquote(text)
        {
            *text = bare;
        }
        Self::Result { is_main_result, formats, extra }
    }

    pub fn raised(failure: Failure) -> Self {
        Self::Error { name: failure.ename, value: failure.evalue, traceback: uncolour(&failure.traceback.join("\n")) }
    }

    /// A failure of the interpreter rather than of the cell's code.
    pub fn fault(name: &str, value: impl ToString) -> Self {
        Self::Error { name: name.into(), value: value.to_string(), traceback: String::new() }
    }

    /// Encodes the line as pure ASCII, because one SDK also ends lines at U+2028 and the other decodes each chunk on
    /// its own.
    fn encode(&self) -> String {
        let mut json = serde_json::to_string(self).expect("lines have only string keys");
        if !json.is_ascii() {
            let mut ascii = String::with_capacity(json.len() * 2);
            for unit in json.encode_utf16() {
                match u8::try_from(unit) {
                    Ok(byte) if byte.is_ascii() => ascii.push(byte.into()),
                    _ => _ = write!(ascii, "\\u{unit:04x}"),
                }
            }
            json = ascii;
        }
        json + "\n"
    }
}

/// Drops a terminal's control sequences, each of which ends at its first letter.
fn uncolour(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let first = pieces.next();
    let rest = pieces.map(|piece| piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or(piece, |(_, rest)| rest));
    first.into_iter().chain(rest).collect()
}

/// E2B shows a string result without the quotes of its `repr`.
fn unquote(text: &RawValue) -> Option<Box<RawValue>> {
    let text: String = serde_json::from_str(text.get()).ok()?;
    to_raw_value(['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))?).ok()
}

/// Clients treat any body that ends as a success, so this adds an error if the source goes away early.
pub fn body(source: mpsc::Receiver<Line>) -> Body {
    Body::from_stream(futures_util::stream::unfold(Some(source), async |source| {
        let mut source = source?;
        let (line, more) = match tokio::time::timeout(KEEPALIVE, source.recv()).await {
            Err(_) => (Line::Keepalive, true),
            Ok(Some(Line::EndOfExecution)) => (Line::EndOfExecution, false),
            Ok(Some(line)) => (line, true),
            Ok(None) => {
                (Line::fault("ExecutionAborted", "the context was restarted or removed before the cell ended"), false)
            }
        };
        Some((Ok::<_, Infallible>(line.encode()), more.then_some(source)))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_ascii_and_keeps_its_numbers() {
        let bundle = r#"{"text/plain": "'é😀'", "application/json": {"b":18446744073709551617,"a":1}, "x/y": 1}"#;
        assert_eq!(
            Line::result(true, serde_json::from_str(bundle).unwrap()).encode(),
            r#"{"type":"result","is_main_result":true,"json":{"b":18446744073709551617,"a":1},"#.to_owned()
                + r#""text":"\u00e9\ud83d\ude00","extra":{"x/y":1}}"#
                + "\n"
        );
    }

    #[tokio::test]
    async fn a_vanished_source_is_an_error() {
        let (_, source) = mpsc::channel(1);
        let text = axum::body::to_bytes(body(source), usize::MAX).await.unwrap();
        assert!(text.starts_with(br#"{"type":"error","name":"ExecutionAborted""#));
    }
}
