//! Guest memory: serving an image to the VMMs that restore it, and taking the pages that they change.

mod diff;
mod image;
mod mapped;
mod pages;
mod patch;
mod preload;

pub use diff::{PageHashes, write_layer};
pub use image::MemoryImage;
pub use mapped::Mapped;
pub use pages::Pages;
pub use patch::{ApplyPatch, Patch};
pub use preload::Preload;

const PAGE: u64 = 4096;
