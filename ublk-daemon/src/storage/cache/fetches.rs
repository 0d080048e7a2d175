//! The chunks that the server has been asked for. One fetch serves all reads that wait for its chunk.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::read_context::{ReadContext, WaitQueue};
use super::{Blob, Key};

/// The read-ahead window, in chunks. It starts at the first size, and doubles up to the last while misses are
/// sequential.
const FIRST_WINDOW: u32 = 4;
const LAST_WINDOW: u32 = 64;
const RECENT_WINDOWS: usize = 256;
/// With neither data nor a report for this long, a request counts as lost.
const RESEND_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("chunk {0} cannot be fetched: {1}")]
    Failed(u32, String),
    #[error("chunk {0} was not fetched within the limit of {1:?} (--fetch-timeout): {2}")]
    TimedOut(u32, Duration, String),
    #[error("its VM was destroyed")]
    Cancelled,
}

pub struct Fetch {
    pub key: Key,
    len: usize,
    outcome: OnceLock<Result<Box<[u8]>, String>>,
    waiters: WaitQueue,
}

impl Fetch {
    fn settle(&self, outcome: impl FnOnce() -> Result<Box<[u8]>, String>) {
        self.outcome.get_or_init(outcome);
        self.waiters.wake();
    }

    fn fulfil(&self, data: &[u8]) {
        self.settle(|| if data.len() == self.len { Ok(data.into()) } else { Err("it came truncated".to_owned()) });
    }
}

struct Request {
    /// This is absent for read-ahead, until a read needs the chunk.
    fetch: Option<Weak<Fetch>>,
    /// When the request was sent, or the server last reported on it.
    last_update: Instant,
    cause: Option<String>,
}

impl Request {
    fn fetch(&self) -> Option<Arc<Fetch>> {
        self.fetch.as_ref()?.upgrade()
    }

    /// A request whose reads have all been cancelled no longer counts as in flight.
    fn is_in_flight(&self) -> bool {
        self.fetch.as_ref().map_or_else(|| self.last_update.elapsed() < RESEND_AFTER, |fetch| fetch.strong_count() > 0)
    }
}

#[derive(Default)]
struct Table {
    requests: HashMap<Key, Request>,
    /// The chunk that follows each recent window of read-ahead, and that window's length.
    windows: VecDeque<(Key, u32)>,
    server: Option<UnboundedSender<Vec<Key>>>,
}

impl Table {
    /// Registers a request, and returns whether it has to be sent.
    fn open(&mut self, key: Key) -> bool {
        let is_new = !self.requests.get(&key).is_some_and(Request::is_in_flight);
        if is_new {
            self.requests.insert(key, Request { fetch: None, last_update: Instant::now(), cause: None });
        }
        is_new
    }

    /// Returns where read-ahead ends for a miss from `first` to before `end`.
    fn window_end(&mut self, first: Key, end: u32, most: u32) -> u32 {
        let leads_here = |(next, _): &(Key, u32)| next.blob == first.blob && first.number.wrapping_sub(next.number) < 2;
        let before = self.windows.iter().position(leads_here).and_then(|at| self.windows.remove(at));
        let len = before.map_or(FIRST_WINDOW, |(_, len)| len * 2).min(LAST_WINDOW).min(most).max(1);
        let end = end.max(first.number + len);
        self.windows.truncate(RECENT_WINDOWS - 1);
        self.windows.push_front((Key { number: end, ..first }, len));
        end
    }

    fn send(&self, keys: Vec<Key>) {
        if let Some(server) = self.server.as_ref().filter(|_| !keys.is_empty()) {
            // If this stream has closed, the next one starts with all pending requests.
            let _ = server.send(keys);
        }
    }
}

#[derive(Default)]
pub struct PendingFetches(Mutex<Table>);

impl PendingFetches {
    /// Requests those of the ascending `numbers` that are still not cached, and up to `most` chunks of read-ahead.
    pub fn ask(&self, blob: Blob, numbers: &[u32], most: u32, is_cached: impl Fn(Key) -> bool) -> Vec<Arc<Fetch>> {
        let (mut table, mut fetches, mut new) = (self.0.lock(), Vec::new(), Vec::new());
        for key in numbers.iter().map(|&number| blob.key(number)).filter(|key| !is_cached(*key)) {
            // The fetch is held from here on, so that its last reader cannot drop it in between.
            let shared = table.requests.get(&key).and_then(Request::fetch);
            new.extend(table.open(key).then_some(key));
            let len = blob.chunk_len(key.number);
            let fetch = shared
                .unwrap_or_else(|| Fetch { key, len, outcome: OnceLock::new(), waiters: WaitQueue::default() }.into());
            table.requests.entry(key).and_modify(|request| request.fetch = Some(Arc::downgrade(&fetch)));
            fetches.push(fetch);
        }
        if let Some((&first, last)) = new.first().zip(numbers.last()) {
            let ahead = last + 1..table.window_end(first, last + 1, most).min(blob.chunks());
            new.extend(ahead.map(|number| blob.key(number)).filter(|key| !is_cached(*key) && table.open(*key)));
        }
        table.send(new);
        fetches
    }

    pub fn prefetch(&self, keys: impl Iterator<Item = Key>, is_cached: impl Fn(Key) -> bool) {
        let mut table = self.0.lock();
        let new = keys.filter(|key| !is_cached(*key) && table.open(*key)).collect();
        table.send(new);
    }

    /// Waits for one chunk of a read. `all` are the chunks that the read needs, and `began` is when it started.
    pub fn wait<'a>(
        &self,
        fetch: &'a Fetch,
        all: &[Arc<Fetch>],
        began: Instant,
        limit: Duration,
    ) -> io::Result<&'a [u8]> {
        let (cancellation, number, mut resend_after) =
            (ReadContext::current_cancellation(), fetch.key.number, RESEND_AFTER.min(limit / 4));
        let wait = || loop {
            match fetch.outcome.get() {
                Some(Ok(data)) => return Ok(&**data),
                Some(Err(cause)) => return Err(FetchError::Failed(number, cause.clone())),
                None if cancellation.is_cancelled() => return Err(FetchError::Cancelled),
                None if began.elapsed() >= limit => {
                    return Err(FetchError::TimedOut(number, limit, self.cause(fetch.key)));
                }
                // The interval doubles each time, as the server may only be slow.
                None if self.resend(all, resend_after) => resend_after *= 2,
                None => std::thread::park_timeout(resend_after.min(limit.saturating_sub(began.elapsed()))),
            }
        };
        cancellation.waiters.while_registered(|| fetch.waiters.while_registered(wait)).map_err(io::Error::other)
    }

    /// Sends overdue requests again, and returns whether there were any.
    fn resend(&self, fetches: &[Arc<Fetch>], resend_after: Duration) -> bool {
        let (mut table, mut lost) = (self.0.lock(), Vec::new());
        for fetch in fetches.iter().filter(|fetch| fetch.outcome.get().is_none()) {
            if let Some(request) =
                table.requests.get_mut(&fetch.key).filter(|request| request.last_update.elapsed() >= resend_after)
            {
                request.last_update = Instant::now();
                lost.push(fetch.key);
            }
        }
        let any = !lost.is_empty();
        table.send(lost);
        any
    }

    fn cause(&self, key: Key) -> String {
        let table = self.0.lock();
        let unreported = match &table.server {
            Some(server) if !server.is_closed() => "aenv-server has had no answer from where it is kept",
            _ => "aenv-server is not connected",
        };
        table.requests.get(&key).and_then(|request| request.cause.clone()).unwrap_or_else(|| unreported.to_owned())
    }

    pub fn subscribe(&self) -> UnboundedReceiver<Vec<Key>> {
        let ((server, stream), mut table) = (mpsc::unbounded_channel(), self.0.lock());
        table.server = Some(server);
        table.requests.retain(|_, request| request.is_in_flight());
        table.requests.values_mut().for_each(|request| request.last_update = Instant::now());
        table.send(table.requests.keys().copied().collect());
        stream
    }

    /// Gives the data to the waiting reads. The request stays, so that nobody asks again while the chunk is being
    /// written.
    pub fn hand_over(&self, key: Key, data: &[u8]) {
        let fetch = self.0.lock().requests.get_mut(&key).and_then(|request| {
            request.last_update = Instant::now();
            let fetch = request.fetch();
            request.fetch = None;
            fetch
        });
        fetch.inspect(|fetch| fetch.fulfil(data));
    }

    pub fn close(&self, key: Key, data: &[u8]) {
        let fetch = self.0.lock().requests.remove(&key).and_then(|request| request.fetch());
        fetch.inspect(|fetch| fetch.fulfil(data));
    }

    pub fn report(&self, key: Key, cause: &str, permanent: bool) {
        let requests = &mut self.0.lock().requests;
        if permanent {
            let fetch = requests.remove(&key).and_then(|request| request.fetch());
            fetch.inspect(|fetch| fetch.settle(|| Err(cause.to_owned())));
        } else if let Some(request) = requests.get_mut(&key) {
            (request.last_update, request.cause) = (Instant::now(), Some(cause.to_owned()));
        }
    }

    pub fn prune(&self) {
        self.0.lock().requests.retain(|_, request| request.is_in_flight());
    }
}
