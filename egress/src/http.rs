//! Finds where HTTP/1 messages begin and end, without changing them.
//!
//! A server that saw a request end elsewhere would take the next one unchecked, or take a secret for part of a body. So
//! only framing that has a single reading counts as readable.

use std::io;

use bytes::Buf;
use httparse::{EMPTY_HEADER, Header, Status};

use crate::relay::Pipe;

pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_HEADERS: usize = 256;
const FRAMING_HEADERS: [&str; 3] = ["host", "content-length", "transfer-encoding"];

/// Why a message has not been read.
pub enum Stop {
    /// The sender has closed the connection first.
    Ended,
    Unreadable,
    /// The receiver takes no more bytes.
    Failed(io::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(Clone, Copy)]
pub enum Body {
    Sized(u64),
    Chunked,
}

pub struct Request {
    pub method: String,
    pub target: String,
    minor_version: u8,
    headers: Vec<(String, Vec<u8>)>,
    pub body: Body,
}

impl Request {
    /// Takes a request's head out of the pipe.
    pub async fn read(pipe: &mut Pipe) -> Result<Self, Stop> {
        let (length, request) = peek(pipe, |bytes| {
            let mut headers = [EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            let Status::Complete(length) = head.parse(bytes).ok()? else { return Some(Status::Partial) };
            let request = Self {
                method: head.method?.to_owned(),
                target: head.path?.to_owned(),
                minor_version: head.version?,
                headers: head.headers.iter().map(|header| (header.name.to_owned(), header.value.to_vec())).collect(),
                body: stated_body(head.version?, head.headers)?.unwrap_or(Body::Sized(0)),
            };
            Some(Status::Complete((length, request)))
        })
        .await?;
        pipe.from.buffer.advance(length);
        Ok(request)
    }

    pub fn values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.headers.iter().filter(move |header| header.0.eq_ignore_ascii_case(name)).map(|header| &header.1[..])
    }

    /// Replaces all headers of this name. The caller has checked that the name and the value are valid.
    pub fn set(&mut self, name: &str, value: &[u8]) {
        self.headers.retain(|header| !header.0.eq_ignore_ascii_case(name));
        self.headers.push((name.to_owned(), value.to_vec()));
    }

    /// Serializes the head with CRLF line ends, whichever it came with.
    pub fn head(&self) -> Vec<u8> {
        let mut head = format!("{} {} HTTP/1.{}\r\n", self.method, self.target, self.minor_version).into_bytes();
        for (name, value) in &self.headers {
            head.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        head
    }
}

/// Passes a response's head. Returns its status, and the body that it states.
pub async fn pass_response_head(pipe: &mut Pipe) -> Result<(u16, Option<Body>), Stop> {
    let (length, status, body) = peek(pipe, |bytes| {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        let Status::Complete(length) = head.parse(bytes).ok()? else { return Some(Status::Partial) };
        Some(Status::Complete((length, head.code?, stated_body(head.version?, head.headers)?)))
    })
    .await?;
    pass(pipe, length as u64).await.map(|()| (status, body))
}

/// Passes a body. Bytes that are unreadable stay in the pipe.
pub async fn pass_body(pipe: &mut Pipe, body: Body) -> Result<(), Stop> {
    if let Body::Sized(length) = body {
        return pass(pipe, length).await;
    }
    while let size @ 1.. = pass_line(pipe, chunk_size).await? {
        pass(pipe, size).await?;
        pass_line(pipe, |line| line.is_empty().then_some(())).await?;
    }
    while pass_line(pipe, is_trailer).await? {}
    Ok(())
}

/// Returns how the body is framed. `None` means unreadable headers, and `Some(None)` headers that state nothing.
fn stated_body(minor_version: u8, headers: &[Header<'_>]) -> Option<Option<Body>> {
    let values = |name: &str| {
        Vec::from_iter(
            headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value),
        )
    };
    match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => Some(None),
        ([length, more @ ..], []) if more.iter().all(|other| other == length) => {
            Some(Some(Body::Sized(number(length, 10)?)))
        }
        ([], [coding]) if minor_version > 0 && coding.eq_ignore_ascii_case(b"chunked") => Some(Some(Body::Chunked)),
        _ => None,
    }
}

/// Parses a number that has only digits and is below 2⁶³, so that no server takes it for a negative one.
fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let text = str::from_utf8(digits).ok().filter(|text| text.chars().all(|digit| digit.is_digit(radix)))?;
    i64::from_str_radix(text, radix).ok().map(i64::unsigned_abs)
}

fn chunk_size(line: &[u8]) -> Option<u64> {
    number(line.split(|byte| *byte == b';').next()?, 16)
}

/// Returns `false` for the empty line that ends the trailers.
fn is_trailer(line: &[u8]) -> Option<bool> {
    let (section, mut headers) = ([line, b"\r\n\r\n"].concat(), [EMPTY_HEADER]);
    let Status::Complete((_, fields)) = httparse::parse_headers(&section, &mut headers).ok()? else { return None };
    let frames = |field: &Header<'_>| FRAMING_HEADERS.iter().any(|name| field.name.eq_ignore_ascii_case(name));
    (!fields.iter().any(frames)).then_some(!fields.is_empty())
}

/// Passes a line that ends in CRLF, has no other control character than a tab, and that `read` accepts.
async fn pass_line<T>(pipe: &mut Pipe, read: impl Fn(&[u8]) -> Option<T>) -> Result<T, Stop> {
    let (length, value) = peek(pipe, |bytes| {
        let end = bytes.iter().position(|byte| byte.is_ascii_control() && *byte != b'\t').unwrap_or(bytes.len());
        match bytes[end..] {
            [] | [b'\r'] => Some(Status::Partial),
            [b'\r', b'\n', ..] => Some(Status::Complete((end + 2, read(&bytes[..end])?))),
            _ => None,
        }
    })
    .await?;
    pass(pipe, length as u64).await.map(|()| value)
}

async fn pass(pipe: &mut Pipe, count: u64) -> Result<(), Stop> {
    if pipe.pass(count).await? { Ok(()) } else { Err(Stop::Ended) }
}

/// Reads until `parse` has enough. It gives `None` for what is unreadable.
async fn peek<T>(pipe: &mut Pipe, parse: impl Fn(&[u8]) -> Option<Status<T>>) -> Result<T, Stop> {
    loop {
        match parse(&pipe.from.buffer) {
            Some(Status::Complete(value)) => return Ok(value),
            Some(Status::Partial) if pipe.from.buffer.len() <= MAX_HEAD_BYTES => {}
            _ => return Err(Stop::Unreadable),
        }
        if !pipe.read_more().await? {
            return Err(Stop::Ended);
        }
    }
}
