//! Guest memory: serving an image to the VMMs that restore it, and taking the pages that they change.

mod diff;
mod image;
mod pages;

pub use diff::{PageHashes, write_layer};
pub use image::MemoryImage;
pub use pages::Pages;

const PAGE: u64 = 4096;
