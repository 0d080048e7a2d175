//! Tar archives that arrive as a request's body.

mod header;
pub mod place;
mod reader;
#[cfg(test)]
pub mod sample;
mod sparse;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use axum::body::{Body, BodyDataStream};
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use rustix::fs::{Dev, FileType, Timestamps};
use tokio::runtime::Handle;

pub use self::reader::Reader;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Symlink(OsString),
    HardLink(OsString),
    Node(FileType, Dev),
}

#[derive(Debug)]
pub struct Entry {
    pub name: OsString,
    pub kind: Kind,
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub times: Timestamps,
    pub xattrs: Vec<(OsString, Vec<u8>)>,
}

/// Where the content of an entry that is a file comes from.
pub trait Content {
    /// Writes it to an empty file.
    fn write_content(&mut self, file: &mut File) -> io::Result<()>;
}

/// Turns an entry's name or a hard link's target into a relative path free of `.` and `..`.
pub fn inside(name: &OsStr) -> io::Result<PathBuf> {
    let mut path = PathBuf::with_capacity(name.len());
    for component in Path::new(name).components() {
        match component {
            Component::Normal(part) => path.push(part),
            Component::ParentDir if !path.pop() => return Err(invalid(format!("{} escapes the root", name.display()))),
            _ => {}
        }
    }
    Ok(path)
}

pub fn invalid(reason: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

fn os_string(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).to_owned()
}

/// A request body that blocking code can read. It exposes the connection's own buffers, since copying is slow under
/// emulation.
pub struct Received {
    stream: BodyDataStream,
    chunk: Bytes,
    runtime: Handle,
}

impl Received {
    pub fn new(body: Body) -> Self {
        Self { stream: body.into_data_stream(), chunk: Bytes::new(), runtime: Handle::current() }
    }

    /// Reads the rest of the body, such as padding. This is needed after a failure too, because the host reads the
    /// error only once it has finished sending.
    pub fn drain(mut self) -> io::Result<()> {
        while !self.fill_buf()?.is_empty() {
            self.chunk.clear();
        }
        Ok(())
    }
}

impl BufRead for Received {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.chunk.is_empty()
            && let Some(chunk) = self.runtime.block_on(self.stream.next())
        {
            self.chunk = chunk.map_err(io::Error::other)?;
        }
        Ok(&self.chunk)
    }

    fn consume(&mut self, amount: usize) {
        self.chunk.advance(amount);
    }
}

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}
