use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Advice, fadvise};

use crate::bounds;

/// A callback that has the kernel transfer all of a request's bytes to or from a position in a file. It must keep no
/// reference to that file.
pub trait Transfer: FnOnce(BorrowedFd<'_>, u64) -> io::Result<()> {}

impl<F: FnOnce(BorrowedFd<'_>, u64) -> io::Result<()>> Transfer for F {}

/// Immutable bytes that can be read at any offset, from many threads.
pub trait Source: Send + Sync {
    /// The length in bytes, which never changes.
    fn size(&self) -> u64;

    /// Fills `buf` from `offset`. After an error the contents of `buf` are unspecified.
    ///
    /// A source that has started to fetch the bytes and will not wait for them fails with
    /// [`io::ErrorKind::WouldBlock`].
    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;

    /// Says that all of this range, which lies inside the source, is about to be read.
    fn prefetch(&self, _range: Range<u64>) {}

    /// Whether this range, which lies inside the source, can be read without fetching anything.
    fn is_local(&self, _range: Range<u64>) -> bool {
        true
    }

    /// Tells the source that bytes which it returned were damaged, so that it drops any copies that it keeps.
    fn distrust(&self) {}

    /// The file that has the source's bytes at the same offsets, if reading the source is only a read of that file.
    fn plain_file(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

impl<S: Source + ?Sized> Source for Arc<S> {
    fn size(&self) -> u64 {
        (**self).size()
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        (**self).read_exact_at(buf, offset)
    }

    fn prefetch(&self, range: Range<u64>) {
        (**self).prefetch(range);
    }

    fn is_local(&self, range: Range<u64>) -> bool {
        (**self).is_local(range)
    }

    fn distrust(&self) {
        (**self).distrust();
    }

    fn plain_file(&self) -> Option<BorrowedFd<'_>> {
        (**self).plain_file()
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = bounds::source_bytes(offset, buf.len(), self.size())?;
        buf.copy_from_slice(&self[range.start as usize..range.end as usize]);
        Ok(())
    }
}

/// A local file that nobody changes while it is open.
#[derive(Debug)]
pub struct FileSource {
    file: File,
    size: u64,
    uncached: bool,
}

impl FileSource {
    /// Opens a file for reading through the host's page cache.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let size = file.seek(SeekFrom::End(0))?;
        Ok(Self { file, size, uncached: false })
    }

    /// Opens a file whose reads leave nothing in the host's page cache, for data that is cached further up.
    pub fn open_uncached(path: &Path) -> io::Result<Self> {
        let source = Self { uncached: true, ..Self::open(path)? };
        fadvise(&source.file, 0, None, Advice::Random)?;
        // Whoever wrote the file may have left large folios, which dropping a small range would not free.
        fadvise(&source.file, 0, None, Advice::DontNeed)?;
        Ok(source)
    }
}

impl Source for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let range = bounds::source_bytes(offset, buf.len(), self.size)?;
        self.file.read_exact_at(buf, offset)?;
        if self.uncached && !range.is_empty() {
            // The kernel keeps any page that the range covers only in part.
            let page = rustix::param::page_size() as u64;
            let start = range.start - range.start % page;
            let len = NonZeroU64::new(range.end.next_multiple_of(page) - start);
            // If the kernel refuses the advice, the pages only stay cached, so the read still succeeds.
            let _ = fadvise(&self.file, start, len, Advice::DontNeed);
        }
        Ok(())
    }

    fn plain_file(&self) -> Option<BorrowedFd<'_>> {
        (!self.uncached).then(|| self.file.as_fd())
    }
}
