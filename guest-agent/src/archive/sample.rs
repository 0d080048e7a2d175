//! Archives for tests, and what they unpack to.

use std::fs;
use std::path::Path;

use tar::{Builder, EntryType, Header};

pub const TIME: i64 = 1_600_000_000;

pub struct Tar(Builder<Vec<u8>>);

impl Tar {
    pub fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    pub fn entry(mut self, kind: EntryType, name: &str, data: &[u8], edit: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_ustar();
        // The name is written directly, because the builder refuses `..`.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        header.set_mode(0o755);
        header.set_uid(rustix::process::getuid().as_raw().into());
        header.set_gid(rustix::process::getgid().as_raw().into());
        header.set_mtime(TIME.cast_unsigned());
        edit(&mut header);
        header.set_cksum();
        self.0.append(&header, data).unwrap();
        self
    }

    pub fn file(self, name: &str, text: &str) -> Self {
        self.entry(EntryType::Regular, name, text.as_bytes(), |_| {})
    }

    pub fn folder(self, name: &str) -> Self {
        self.entry(EntryType::Directory, name, b"", |_| {})
    }

    pub fn link(self, kind: EntryType, name: &str, target: &str) -> Self {
        self.entry(kind, name, b"", |header| header.set_link_name(target).unwrap())
    }

    pub fn pax(mut self, key: &str, value: &[u8]) -> Self {
        self.0.append_pax_extensions([(key, value)]).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

pub fn tree(folder: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for child in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (name, kind) = (child.file_name().into_string().unwrap(), child.file_type().unwrap());
        if kind.is_dir() {
            lines.push(format!("{name}/"));
            lines.extend(tree(&child.path()).iter().map(|line| format!("{name}/{line}")));
        } else if kind.is_symlink() {
            lines.push(format!("{name}>{}", fs::read_link(child.path()).unwrap().display()));
        } else {
            lines.push(format!("{name}={}", fs::read_to_string(child.path()).unwrap()));
        }
    }
    lines.sort();
    lines
}
