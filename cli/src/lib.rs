//! The internals of `aenv`. This is a library only so that the project's tests and benchmarks can use the same client
//! and the same measurements. It is not a public API.
#![doc(hidden)]

pub mod api;
pub mod attached;
pub mod bench;
pub mod credentials;
pub mod error;
pub mod files;
pub mod process;
pub mod table;
