//! What a node shows to the outside, and to guests, as TLS.

mod authority;

pub use authority::{Authority, with_defaults};
