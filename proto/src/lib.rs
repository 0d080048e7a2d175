//! What aenv's processes say to one another. Types and constants only.

#[cfg(feature = "daemon")]
pub mod daemon;
pub mod guest;
