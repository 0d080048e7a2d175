//! Whether and when a sandbox may start: limits, quotas, the host's memory, the start queue and the warm pool.
//!
//! Nothing here knows of a running sandbox.

mod admission;
mod memory;
mod pool;
mod quota;
mod start_queue;

pub use self::admission::{Admission, Permit};
pub(crate) use self::memory::MemoryGauge;
pub use self::memory::MemoryPressure;
pub use self::pool::PoolStatus;
pub(crate) use self::pool::{PooledVm, WarmPool};
pub(crate) use self::quota::QuotaReservation;
pub use self::start_queue::StartQueue;
