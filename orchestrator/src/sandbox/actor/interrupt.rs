//! The one signal that overtakes a sandbox's commands, and aborts the operation under way.

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    Killed,
    /// Another node has the sandbox now. This wins over a kill, which then has not ended the sandbox.
    Taken,
}

pub struct Interrupt {
    token: CancellationToken,
    reason: Mutex<Option<Interruption>>,
}

impl Interrupt {
    /// `token` must be one that aborts the sandbox's present VM, if it has one.
    pub fn new(token: CancellationToken) -> Self {
        Self { token, reason: Mutex::default() }
    }

    /// Returns whether this was the first interruption.
    pub fn raise(&self, reason: Interruption) -> bool {
        let mut present = self.reason.lock();
        let is_first = present.is_none();
        if is_first || reason == Interruption::Taken {
            *present = Some(reason);
        }
        self.token.cancel();
        is_first
    }

    pub fn reason(&self) -> Option<Interruption> {
        *self.reason.lock()
    }

    pub fn token(&self) -> &CancellationToken {
        &self.token
    }
}
