//! Small tools for work that several tasks share.

mod keyed_locks;
mod pin;
mod single_flight;

pub use self::keyed_locks::{KeyGuard, KeyedLocks};
pub use self::pin::{Pinnable, Pinned};
pub use self::single_flight::SingleFlight;
