//! The messages, constants and framing that aenv's processes use to talk to one another.

pub mod connect;
#[cfg(feature = "daemon")]
pub mod daemon;
pub mod fingerprint;
pub mod guest;
pub mod signals;
pub mod volume;

/// The gRPC API that a node serves to its users.
#[cfg(feature = "public")]
#[expect(clippy::large_enum_variant, reason = "generated, and the large variant is the usual one")]
pub mod public {
    pub use prost_types::Timestamp;

    tonic::include_proto!("aenv.v1");

    /// `aenv.proto` and its imports, for reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("aenv.v1");
}
