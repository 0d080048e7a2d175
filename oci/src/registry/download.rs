//! Downloads a blob or a range of one, and reconnects as often as that takes.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::{Method, Response, StatusCode, Url};

use super::http::Request;
use super::retry::Backoff;
use crate::error::{Error, Result, check_size};
use crate::{Digest, Repository};

/// If the server ignores `Range`, a range read discards at most this many bytes to reach its start.
const MAX_SKIPPED_BYTES: u64 = 8 << 20;
const MAX_LOCATIONS: usize = 1024;

pub struct Download<'a> {
    repository: &'a Repository,
    blob: &'a Digest,
    /// The range that has not been returned to the caller yet.
    rest: Range<u64>,
    /// Whether `rest` ends where the blob should.
    whole: bool,
    transfer: Option<Transfer>,
    backoff: Backoff,
}

struct Transfer {
    response: Response,
    /// The offset in the blob of the transfer's next byte.
    position: u64,
}

impl Repository {
    /// Reads exactly this range, or fails. A range cannot be checked against the blob's digest. Once the token and the
    /// blob's location are known, this takes one request on an open connection.
    pub async fn read_range(&self, blob: &Digest, range: Range<u64>) -> Result<Bytes> {
        if range.start > range.end {
            return Err(Error::format(format!("the range {range:?}"), "it ends before it starts"));
        }
        let mut download = Download::new(self, blob, range, false);
        let mut bytes = BytesMut::new();
        while let Some(chunk) = download.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.freeze())
    }
}

/// Parses the offset of the first byte, and the blob's size if the response states it.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let text = response.headers().get(CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?;
    let (range, size) = text.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}

impl<'a> Download<'a> {
    pub fn whole(repository: &'a Repository, blob: &'a Digest, size: u64) -> Self {
        Self::new(repository, blob, 0..size, true)
    }

    fn new(repository: &'a Repository, blob: &'a Digest, rest: Range<u64>, whole: bool) -> Self {
        Self { repository, blob, rest, whole, transfer: None, backoff: repository.client.retry_policy.backoff() }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.rest.is_empty() {
            match self.advance().await {
                Ok(chunk) => {
                    self.backoff = self.repository.client.retry_policy.backoff();
                    return Ok(Some(chunk));
                }
                Err(error) => self.backoff.after(error).await?,
            }
        }
        // Reading the body to its end frees the connection, and detects a blob that is longer than its stated size.
        if let Some(mut transfer) = self.transfer.take()
            && matches!(self.repository.chunk(&mut transfer.response).await, Ok(Some(_)))
            && self.whole
        {
            return Err(Error::Oversized { what: self.what(), size: self.rest.end });
        }
        Ok(None)
    }

    fn what(&self) -> String {
        let reference = &self.repository.reference;
        format!("the blob {} of {}/{}", self.blob, reference.registry(), reference.repository())
    }

    /// Returns at least one more byte. After an error, the next call makes a new request.
    async fn advance(&mut self) -> Result<Bytes> {
        let mut transfer = match self.transfer.take() {
            Some(transfer) => transfer,
            None => self.open().await?,
        };
        loop {
            let Some(chunk) = self.repository.chunk(&mut transfer.response).await? else {
                let cause = format!("{} stopped at byte {} of {}", self.blob, transfer.position, self.rest.end);
                return Err(Error::Broken { registry: self.repository.reference.registry().to_owned(), cause });
            };
            let start = transfer.position;
            transfer.position = start.saturating_add(chunk.len() as u64);
            if self.whole && transfer.position > self.rest.end {
                return Err(Error::Oversized { what: self.what(), size: self.rest.end });
            }
            if transfer.position > self.rest.start {
                let end = transfer.position.min(self.rest.end);
                let wanted = chunk.slice((self.rest.start - start) as usize..(end - start) as usize);
                self.rest.start = end;
                self.transfer = Some(transfer);
                return Ok(wanted);
            }
        }
    }

    async fn open(&self) -> Result<Transfer> {
        let repository = self.repository;
        let response = self.locate().await?;
        let truncated = || Error::Truncated { what: self.what(), size: self.rest.end };
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Err(truncated());
        }
        let response = repository.success(&self.what(), response).await?;
        let (position, size) = match response.status() {
            StatusCode::PARTIAL_CONTENT => content_range(&response)
                .filter(|(start, _)| *start <= self.rest.start)
                .ok_or_else(|| repository.protocol(format!("sent the wrong range of {}", self.blob)))?,
            _ => (0, response.content_length()),
        };
        match size {
            Some(size) if self.whole => check_size(self.what(), self.rest.end, size)?,
            Some(size) if size < self.rest.end => return Err(truncated()),
            _ => {}
        }
        if !self.whole && self.rest.start - position > MAX_SKIPPED_BYTES {
            return Err(repository.protocol("ignores range requests, so its blobs cannot be read on demand"));
        }
        Ok(Transfer { response, position })
    }

    /// Asks the blob's last known location. If that fails, as it does once a signed URL has expired, asks the registry.
    async fn locate(&self) -> Result<Response> {
        let repository = self.repository;
        let locations = &repository.session.locations;
        let known = locations.lock().get(self.blob).cloned();
        if let Some(url) = known {
            let outcome = repository.send(repository.reading_scope, &self.request(url)).await;
            if outcome.as_ref().is_ok_and(|response| response.status().is_success()) {
                return outcome;
            }
            locations.lock().remove(self.blob);
            // Back off from a host that is busy or down before the registry redirects to it again.
            if !outcome.as_ref().is_ok_and(|response| matches!(response.status().as_u16(), 400..=428 | 430..=499)) {
                return outcome;
            }
        }
        let request = self.request(repository.url(&format!("blobs/{}", self.blob)));
        let response = repository.send(repository.reading_scope, &request).await?;
        if response.status().is_success() && *response.url() != request.url {
            let mut locations = locations.lock();
            if locations.len() >= MAX_LOCATIONS {
                locations.clear();
            }
            locations.insert(self.blob.clone(), response.url().clone());
        }
        Ok(response)
    }

    fn request(&self, url: Url) -> Request {
        let request = Request::new(Method::GET, url);
        if self.whole && self.rest.start == 0 {
            return request;
        }
        request.header(RANGE, format!("bytes={}-{}", self.rest.start, self.rest.end - 1))
    }
}
