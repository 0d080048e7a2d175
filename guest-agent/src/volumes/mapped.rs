//! Pages of files that are mapped for writing.
//!
//! The kernel writes a dirty page back whole, which would undo what another guest has written to its other bytes. So the
//! agent keeps each page as the kernel got it, and sends only the bytes that differ.

use std::collections::BTreeMap;

use aenv_proto::volume::{OpenFile, Request};
use rustix::io::Result;

use super::fuse::PAGE_BYTES;
use super::mount::{Asker, Mount};

/// That is 16 MiB. A page that finds no room is written back whole.
const MAX_PAGES: usize = 4096;

/// By inode and offset.
#[derive(Default)]
pub struct Originals(BTreeMap<(u64, u64), Box<[u8; PAGE_BYTES]>>);

impl Originals {
    /// The kernel now has `count` bytes from `offset` on: `data`, and zeros past its end.
    fn note(&mut self, inode: u64, offset: u64, count: usize, data: &[u8]) {
        let mut parts = data.chunks(PAGE_BYTES);
        for offset in (offset..offset + count as u64).step_by(PAGE_BYTES) {
            let part = parts.next().unwrap_or_default();
            if self.0.remove(&(inode, offset)).is_some() || self.0.len() < MAX_PAGES {
                let mut page = Box::new([0; PAGE_BYTES]);
                page[..part.len()].copy_from_slice(part);
                self.0.insert((inode, offset), page);
            }
        }
    }

    /// The data of a [`Request::Patch`].
    fn patch(&self, inode: u64, offset: u64, data: &[u8]) -> Vec<u8> {
        let mut patch = Vec::with_capacity(data.len() + data.len().div_ceil(8));
        patch.extend_from_slice(data);
        for (offset, page) in (offset..).step_by(PAGE_BYTES).zip(data.chunks(PAGE_BYTES)) {
            match self.0.get(&(inode, offset)) {
                Some(original) => patch.extend(page.chunks(8).zip(original.chunks(8)).map(differences)),
                None => patch.resize(patch.len() + page.len().div_ceil(8), u8::MAX),
            }
        }
        patch
    }

    pub fn forget(&mut self, inode: u64) {
        self.0.retain(|&(of, _), _| of != inode);
    }
}

/// A bit for each byte.
fn differences((new, old): (&[u8], &[u8])) -> u8 {
    new.iter().zip(old).rev().fold(0, |bits, (new, old)| bits << 1 | u8::from(new != old))
}

impl Mount {
    /// For a read into the page cache.
    pub fn note_pages(&self, inode: u64, offset: u64, count: u32, data: &[u8]) {
        let files = &mut self.state().files;
        files.note_pages(inode);
        if files.is_writable(inode) {
            files.originals.note(inode, offset, count as usize, data);
        }
    }

    pub fn write_back(&self, file: OpenFile, offset: u64, data: &[u8]) -> Result<()> {
        let (inode, count) = (file.inode, data.len() as u32);
        let patch = self.state().files.originals.patch(inode, offset, data);
        self.call_for(Asker { file: Some(file), writer: None }, Request::Patch { inode, offset, count }, &patch)?;
        self.note_pages(inode, offset, count, data);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_chooses_the_changed_bytes_and_all_of_an_unknown_page() {
        let (mut originals, mut data) = (Originals::default(), vec![7; PAGE_BYTES + 10]);
        originals.note(1, 0, PAGE_BYTES, &data[..20]);
        data[20..PAGE_BYTES].fill(0);
        (data[1], data[30]) = (8, 8);
        let chosen = originals.patch(1, 0, &data).split_off(data.len());
        assert_eq!(chosen, [&[0b10, 0, 0, 0b100_0000][..], &[0; 508], &[u8::MAX; 2]].concat());
    }
}
