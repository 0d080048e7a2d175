//! Lists the members of an uncompressed tar, and skips their contents.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use tar::EntryType;

use crate::Fetched;
use crate::span::Span;

pub struct Member {
    /// The name as the tar has it, which may lead anywhere.
    pub name: PathBuf,
    pub kind: MemberKind,
    pub mode: u32,
    /// The time since 1970.
    pub modified: Duration,
}

pub enum MemberKind {
    File(Fetched),
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
}

/// Counts what is read against a limit, but not what is skipped.
struct Headers<'a> {
    file: Take<&'a File>,
    limit: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.file.limit() == 0 {
            return Err(io::Error::other(format!("its headers exceed the limit of {} MiB", self.limit >> 20)));
        }
        self.file.read(buffer)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.get_mut().seek(position)
    }
}

impl Fetched {
    /// Lists the members of a tar that is a whole file, without its devices and pipes. `max_header_bytes` bounds their
    /// number and the length of their names, which are all held in memory.
    pub fn members(&self, max_header_bytes: u64) -> io::Result<Vec<Member>> {
        let (mut file, mut members) = (&*self.span.file, Vec::new());
        file.rewind()?;
        let mut tar = tar::Archive::new(Headers { file: file.take(max_header_bytes), limit: max_header_bytes });
        for entry in tar.entries_with_seek()? {
            let mut entry = entry?;
            let exact_time = exact_time(&mut entry);
            let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
            let target = PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));
            let (offset, size, header) = (entry.raw_file_position(), entry.size(), entry.header());
            let kind = match header.entry_type() {
                EntryType::Regular if offset.saturating_add(size) > self.span.size => {
                    return Err(io::Error::other(format!("it ends inside {}", name.display())));
                }
                EntryType::Regular => {
                    let span = Span { file: self.span.file.clone(), offset, size };
                    MemberKind::File(Self { span, name: name.display().to_string(), digest: None, diff_id: None })
                }
                EntryType::GNUSparse => {
                    return Err(io::Error::other(format!("{} is sparse; pack it without --sparse", name.display())));
                }
                EntryType::Directory => MemberKind::Folder,
                EntryType::Symlink => MemberKind::Symlink(target),
                EntryType::Link => MemberKind::HardLink(target),
                _ => continue,
            };
            let modified = exact_time.unwrap_or(Duration::from_secs(header.mtime().unwrap_or(0)));
            members.push(Member { name, kind, mode: header.mode().unwrap_or(0o644) & 0o7777, modified });
        }
        Ok(members)
    }
}

/// A plain header has only whole seconds.
fn exact_time(entry: &mut tar::Entry<impl Read>) -> Option<Duration> {
    let mut records = entry.pax_extensions().ok()??.map_while(Result::ok);
    let text = records.find(|record| record.key_bytes() == b"mtime")?.value().ok()?;
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Duration::new(seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}
