//! The context of a thread's reads, which says what to do about a missing chunk and when to stop waiting for it.
//!
//! Layers and stacks are shared between VMs, so they cannot carry this. It is a thread-local value instead.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};

use parking_lot::Mutex;

use super::Blob;
use super::fetches::Fetch;

/// Threads that are parked until something happens.
#[derive(Default)]
pub(super) struct WaitQueue(Mutex<Vec<Thread>>);

impl WaitQueue {
    /// Until `work` returns, `wake` unparks this thread.
    pub fn while_registered<T>(&self, work: impl FnOnce() -> T) -> T {
        let this = thread::current();
        self.0.lock().push(this.clone());
        let outcome = work();
        self.0.lock().retain(|thread| thread.id() != this.id());
        outcome
    }

    pub fn wake(&self) {
        self.0.lock().iter().for_each(Thread::unpark);
    }
}

/// Once this is cancelled, the reads that depend on it fail instead of waiting.
#[derive(Default)]
pub struct Cancellation {
    cancelled: AtomicBool,
    pub(super) waiters: WaitQueue,
}

impl Cancellation {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        self.waiters.wake();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum OnMiss {
    #[default]
    Wait,
    /// Request the chunk and fail with `WouldBlock`. The context then holds the chunk, whether or not the cache keeps
    /// it.
    Fetch,
    /// Fail with `WouldBlock`, and request nothing.
    Fail,
}

#[derive(Default)]
pub struct ReadContext {
    cancellation: Arc<Cancellation>,
    on_miss: OnMiss,
    held: Vec<Arc<Fetch>>,
}

thread_local! {
    static CURRENT: RefCell<ReadContext> = RefCell::default();
}

impl ReadContext {
    pub fn new(cancellation: Arc<Cancellation>) -> Self {
        Self { cancellation, on_miss: OnMiss::Wait, held: Vec::new() }
    }

    /// Makes this the context of all reads in `work`.
    pub fn run<T>(&mut self, on_miss: OnMiss, work: impl FnOnce() -> T) -> T {
        struct Installed<'a>(&'a mut ReadContext);
        impl Drop for Installed<'_> {
            fn drop(&mut self) {
                CURRENT.with_borrow_mut(|current| std::mem::swap(current, self.0));
            }
        }
        self.on_miss = on_miss;
        CURRENT.with_borrow_mut(|current| std::mem::swap(current, self));
        let _installed = Installed(self);
        work()
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    pub(super) fn may_fetch() -> bool {
        CURRENT.with_borrow(|read_context| read_context.on_miss != OnMiss::Fail)
    }

    pub(super) fn current_cancellation() -> Arc<Cancellation> {
        CURRENT.with_borrow(|read_context| read_context.cancellation.clone())
    }

    /// Returns the fetches of these chunks if this thread is to wait for them, and `WouldBlock` otherwise.
    pub(super) fn obtain(
        blob: Blob,
        numbers: &[u32],
        ask: impl FnOnce(&[u32]) -> Vec<Arc<Fetch>>,
    ) -> io::Result<Vec<Arc<Fetch>>> {
        CURRENT.with_borrow_mut(|read_context| {
            if read_context.on_miss == OnMiss::Fail {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let held = |number: &u32| read_context.held.iter().find(|fetch| fetch.key == blob.key(*number));
            let mut fetches: Vec<_> = numbers.iter().filter_map(held).cloned().collect();
            let asked = ask(&numbers.iter().copied().filter(|number| held(number).is_none()).collect::<Vec<_>>());
            if read_context.on_miss == OnMiss::Fetch {
                read_context.held.extend(asked);
                return Err(io::ErrorKind::WouldBlock.into());
            }
            fetches.extend(asked);
            Ok(fetches)
        })
    }
}
