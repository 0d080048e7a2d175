//! On whose behalf a thread reads, and what it does about a chunk that is missing.
//!
//! Layers and stacks are shared between machines, so neither can know. It is set for the thread instead.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, Thread};

use parking_lot::Mutex;

use super::Blob;
use super::fetches::Want;

/// Threads that are parked until something happens.
#[derive(Default)]
pub(super) struct Sleepers(Mutex<Vec<Thread>>);

impl Sleepers {
    /// Until `work` returns, `wake` unparks this thread.
    pub fn among<T>(&self, work: impl FnOnce() -> T) -> T {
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

/// Once it has ended, the reads that depend on it fail instead of waiting.
#[derive(Default)]
pub struct Patience {
    ended: AtomicBool,
    pub(super) sleepers: Sleepers,
}

impl Patience {
    pub fn end(&self) {
        self.ended.store(true, Ordering::SeqCst);
        self.sleepers.wake();
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::SeqCst)
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Wait,
    /// Send for it, and fail with `WouldBlock`. It is then held for this errand, whether or not the cache keeps it.
    Ask,
    /// Only fail with `WouldBlock`.
    Local,
}

#[derive(Default)]
pub struct Errand {
    patience: Arc<Patience>,
    mode: Mode,
    held: Vec<Arc<Want>>,
}

thread_local! {
    static CURRENT: RefCell<Errand> = RefCell::default();
}

impl Errand {
    pub fn new(patience: Arc<Patience>) -> Self {
        Self { patience, mode: Mode::Wait, held: Vec::new() }
    }

    /// Makes this the errand of all reads in `work`.
    pub fn run<T>(&mut self, mode: Mode, work: impl FnOnce() -> T) -> T {
        struct Lent<'a>(&'a mut Errand);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                CURRENT.with_borrow_mut(|current| std::mem::swap(current, self.0));
            }
        }
        self.mode = mode;
        CURRENT.with_borrow_mut(|current| std::mem::swap(current, self));
        let _lent = Lent(self);
        work()
    }

    pub fn is_given_up(&self) -> bool {
        self.patience.has_ended()
    }

    pub(super) fn may_ask() -> bool {
        CURRENT.with_borrow(|errand| errand.mode != Mode::Local)
    }

    pub(super) fn current_patience() -> Arc<Patience> {
        CURRENT.with_borrow(|errand| errand.patience.clone())
    }

    /// The wants for these chunks, if this thread is to wait for them.
    pub(super) fn obtain(
        blob: Blob,
        numbers: &[u32],
        ask: impl FnOnce(&[u32]) -> Vec<Arc<Want>>,
    ) -> io::Result<Vec<Arc<Want>>> {
        CURRENT.with_borrow_mut(|errand| {
            if errand.mode == Mode::Local {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let held = |number: &u32| errand.held.iter().find(|want| want.key == blob.key(*number));
            let mut wants: Vec<_> = numbers.iter().filter_map(held).cloned().collect();
            let asked = ask(&numbers.iter().copied().filter(|number| held(number).is_none()).collect::<Vec<_>>());
            if errand.mode == Mode::Ask {
                errand.held.extend(asked);
                return Err(io::ErrorKind::WouldBlock.into());
            }
            wants.extend(asked);
            Ok(wants)
        })
    }
}
