//! The chunks that the server has been asked for. One want serves all reads that wait for its chunk.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::read_context::{Errand, Sleepers};
use super::{Blob, Key};

/// In chunks: what a lone miss asks for, and what that doubles up to while misses follow on from each other.
const FIRST_WINDOW: u32 = 4;
const LAST_WINDOW: u32 = 64;
const RECENT_WINDOWS: usize = 256;
/// With neither data nor a report for this long, a request counts as lost.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum Unfetched {
    #[error("chunk {0} cannot be fetched: {1}")]
    Failed(u32, String),
    #[error("chunk {0} was not fetched within the limit of {1:?} (--fetch-timeout): {2}")]
    Late(u32, Duration, String),
    #[error("its machine was destroyed")]
    GivenUp,
}

pub struct Want {
    pub key: Key,
    len: usize,
    outcome: OnceLock<Result<Box<[u8]>, String>>,
    sleepers: Sleepers,
}

impl Want {
    fn settle(&self, outcome: impl FnOnce() -> Result<Box<[u8]>, String>) {
        self.outcome.get_or_init(outcome);
        self.sleepers.wake();
    }

    fn fulfil(&self, data: &[u8]) {
        self.settle(|| if data.len() == self.len { Ok(data.into()) } else { Err("it came truncated".to_owned()) });
    }
}

struct Request {
    /// Absent until a read needs the chunk.
    want: Option<Weak<Want>>,
    /// When it was sent, or last reported on.
    heard: Instant,
    cause: Option<String>,
}

impl Request {
    fn want(&self) -> Option<Arc<Want>> {
        self.want.as_ref()?.upgrade()
    }

    /// One whose reads have all given up is not relied on again.
    fn is_under_way(&self) -> bool {
        self.want.as_ref().map_or_else(|| self.heard.elapsed() < SILENCE, |want| want.strong_count() > 0)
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
    /// Tells whether it has to be sent.
    fn open(&mut self, key: Key) -> bool {
        let is_new = !self.requests.get(&key).is_some_and(Request::is_under_way);
        if is_new {
            self.requests.insert(key, Request { want: None, heard: Instant::now(), cause: None });
        }
        is_new
    }

    /// Where read-ahead ends for a miss from `first` to before `end`.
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
            // The next stream starts with all that is due.
            let _ = server.send(keys);
        }
    }
}

#[derive(Default)]
pub struct Wants(Mutex<Table>);

impl Wants {
    /// Leaves out those of the ascending `numbers` that are cached by now. A miss asks for up to `most` chunks ahead.
    pub fn ask(&self, blob: Blob, numbers: &[u32], most: u32, is_cached: impl Fn(Key) -> bool) -> Vec<Arc<Want>> {
        let (mut table, mut wants, mut new) = (self.0.lock(), Vec::new(), Vec::new());
        for key in numbers.iter().map(|&number| blob.key(number)).filter(|key| !is_cached(*key)) {
            // Held from here on, or its last reader could let go of it in between.
            let shared = table.requests.get(&key).and_then(Request::want);
            new.extend(table.open(key).then_some(key));
            let len = blob.chunk_len(key.number);
            let want = shared
                .unwrap_or_else(|| Want { key, len, outcome: OnceLock::new(), sleepers: Sleepers::default() }.into());
            table.requests.entry(key).and_modify(|request| request.want = Some(Arc::downgrade(&want)));
            wants.push(want);
        }
        if let Some((&first, last)) = new.first().zip(numbers.last()) {
            let ahead = last + 1..table.window_end(first, last + 1, most).min(blob.chunks());
            new.extend(ahead.map(|number| blob.key(number)).filter(|key| !is_cached(*key) && table.open(*key)));
        }
        table.send(new);
        wants
    }

    pub fn foresee(&self, keys: impl Iterator<Item = Key>, is_cached: impl Fn(Key) -> bool) {
        let mut table = self.0.lock();
        let new = keys.filter(|key| !is_cached(*key) && table.open(*key)).collect();
        table.send(new);
    }

    /// Waits for one of `all` the chunks that a read which `began` then needs.
    pub fn wait<'a>(&self, want: &'a Want, all: &[Arc<Want>], began: Instant, limit: Duration) -> io::Result<&'a [u8]> {
        let (patience, number, mut silence) = (Errand::current_patience(), want.key.number, SILENCE.min(limit / 4));
        let wait = || loop {
            match want.outcome.get() {
                Some(Ok(data)) => return Ok(&**data),
                Some(Err(cause)) => return Err(Unfetched::Failed(number, cause.clone())),
                None if patience.has_ended() => return Err(Unfetched::GivenUp),
                None if began.elapsed() >= limit => return Err(Unfetched::Late(number, limit, self.cause(want.key))),
                // Ever more rarely, as the server may only be slow.
                None if self.repeat(all, silence) => silence *= 2,
                None => std::thread::park_timeout(silence.min(limit.saturating_sub(began.elapsed()))),
            }
        };
        patience.sleepers.among(|| want.sleepers.among(wait)).map_err(io::Error::other)
    }

    /// Tells whether any had to be asked for again.
    fn repeat(&self, wants: &[Arc<Want>], silence: Duration) -> bool {
        let (mut table, mut lost) = (self.0.lock(), Vec::new());
        for want in wants.iter().filter(|want| want.outcome.get().is_none()) {
            if let Some(request) =
                table.requests.get_mut(&want.key).filter(|request| request.heard.elapsed() >= silence)
            {
                request.heard = Instant::now();
                lost.push(want.key);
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
        table.requests.retain(|_, request| request.is_under_way());
        table.requests.values_mut().for_each(|request| request.heard = Instant::now());
        table.send(table.requests.keys().copied().collect());
        stream
    }

    /// The request stays, so that nobody asks again while the chunk is on its way to the disk.
    pub fn hand_over(&self, key: Key, data: &[u8]) {
        let want = self.0.lock().requests.get_mut(&key).and_then(|request| {
            request.heard = Instant::now();
            let want = request.want();
            request.want = None;
            want
        });
        want.inspect(|want| want.fulfil(data));
    }

    pub fn close(&self, key: Key, data: &[u8]) {
        let want = self.0.lock().requests.remove(&key).and_then(|request| request.want());
        want.inspect(|want| want.fulfil(data));
    }

    pub fn report(&self, key: Key, cause: &str, permanent: bool) {
        let requests = &mut self.0.lock().requests;
        if permanent {
            let want = requests.remove(&key).and_then(|request| request.want());
            want.inspect(|want| want.settle(|| Err(cause.to_owned())));
        } else if let Some(request) = requests.get_mut(&key) {
            (request.heard, request.cause) = (Instant::now(), Some(cause.to_owned()));
        }
    }

    pub fn prune(&self) {
        self.0.lock().requests.retain(|_, request| request.is_under_way());
    }
}
