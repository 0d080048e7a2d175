use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// A part of a file. It reads by offset, so clones do not disturb each other.
#[derive(Debug, Clone)]
pub struct Span {
    pub file: Arc<File>,
    pub offset: u64,
    pub size: u64,
}

impl Span {
    pub fn whole(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), offset: 0, file: Arc::new(file) })
    }
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file was truncated while it was in use"));
        }
        self.offset += count as u64;
        self.size -= count as u64;
        Ok(count)
    }
}
