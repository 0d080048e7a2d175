//! The overlaybd layer formats, and disks made of them.
//!
//! A [`Layer`] is an immutable LSMT file, bare or inside ZFile compression and a tar wrapper, read through a
//! [`Source`]. A [`Stack`] flattens layers into one read-only image. A [`Disk`] puts a writable top over a stack
//! and seals it into a new layer on request. Offsets and lengths are bytes throughout.
//!
//! ```
//! use std::sync::Arc;
//! use overlaybd::{Disk, Stack};
//!
//! let dir = tempfile::tempdir()?;
//! let disk = Disk::create(Arc::new(Stack::new(Vec::new())?), dir.path(), 1 << 20)?;
//! disk.write_at(&[1; 512], 4096)?;
//! let snapshot = Stack::new(vec![disk.snapshot_runtime()?])?;
//! disk.write_at(&[2; 512], 4096)?;
//!
//! let mut sector = [0; 512];
//! snapshot.read_at(&mut sector, 4096)?;
//! assert_eq!(sector, [1; 512]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `docs/reference/layer-format.md` describes the formats and what survives a crash.

#![deny(unsafe_code)]

mod bounds;
mod checksum;
mod crc;
mod disk;
mod error;
mod fields;
mod index;
mod layer;
mod layer_writer;
mod lsmt;
mod runs;
mod source;
mod stack;
mod tar_wrapper;
mod zfile;

pub use checksum::{Checked, ChecksumWriter};
pub use disk::Disk;
pub use error::{Error, Result};
pub use layer::Layer;
pub use layer_writer::LayerWriter;
pub use source::{FileSource, Source, Transfer};
pub use stack::Stack;
pub use tar_wrapper::TarWriter;
pub use zfile::{Codec, ZFileWriter};

/// The unit of mapping, in bytes.
pub const SECTOR: u64 = 512;
