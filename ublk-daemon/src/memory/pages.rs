//! The pages of a stopped guest that may have changed, and where to read them.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use rustix::process::Pid;

use super::PAGE;
use crate::error::{Context, Result};

/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const PAGEMAP_BATCH: u64 = 16 << 10;

pub struct Pages {
    pub(super) size: u64,
    /// Ascending offsets in the guest's memory.
    pub(super) offsets: Vec<u64>,
    source: Source,
}

enum Source {
    File(File),
    /// With the address of the guest's memory in it.
    Process(Pid, OwnedFd, u64),
}

impl Pages {
    /// Those that a sparse file has data for. It must be on a tmpfs without huge pages, where that is exact: a page of
    /// zeros that was never written would hide a good one in the layer below.
    pub fn in_file(file: File, size: u64) -> Result<Self> {
        let action = || "read the saved memory";
        let (mut offsets, mut end) = (Vec::new(), 0);
        loop {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                Ok(start) if start < size => start - start % PAGE,
                Ok(_) | Err(Errno::NXIO) => return Ok(Self { size, offsets, source: Source::File(file) }),
                Err(error) => return Err(error).context(action),
            };
            end = rustix::fs::seek(&file, SeekFrom::Hole(start)).context(action)?.max(start + 1).next_multiple_of(PAGE);
            offsets.extend((start..end.min(size)).step_by(PAGE as usize));
        }
    }

    /// Those that a process has copied, by writing to its private mapping of the file with this inode. Nothing makes
    /// such a page the file's again, as no balloon is inflated.
    pub fn private_to((pid, process): (Pid, OwnedFd), inode: u64, size: u64) -> Result<Self> {
        let action = || "find the pages that the guest has changed";
        let folder = format!("/proc/{}", pid.as_raw_nonzero());
        let maps = fs::read_to_string(format!("{folder}/maps")).context(action)?;
        let address =
            mapping_of(&maps, inode, size).ok_or(io::Error::other("its memory is not mapped")).context(action)?;

        let pagemap = File::open(format!("{folder}/pagemap")).context(action)?;
        let (mut offsets, mut entries) = (Vec::new(), vec![0; PAGEMAP_BATCH as usize * 8]);
        for first in (0..size / PAGE).step_by(PAGEMAP_BATCH as usize) {
            let entries = &mut entries[..PAGEMAP_BATCH.min(size / PAGE - first) as usize * 8];
            pagemap.read_exact_at(entries, (address / PAGE + first) * 8).context(action)?;
            for (entry, page) in entries.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).zip(first..) {
                if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 {
                    offsets.push(page * PAGE);
                }
            }
        }
        Ok(Self { size, offsets, source: Source::Process(pid, process, address) })
    }

    /// Fills `buffer` with the pages at up to 1,024 `offsets`.
    pub(super) fn read(&self, offsets: &[u64], mut buffer: &mut [u8]) -> io::Result<()> {
        let runs = offsets.chunk_by(|a, b| a + PAGE == *b).map(|run| (run[0], run.len() * PAGE as usize));
        match &self.source {
            Source::File(file) => runs.into_iter().try_for_each(|(offset, len)| {
                file.read_exact_at(buffer.split_off_mut(..len).expect("the buffer fits the pages"), offset)
            }),
            Source::Process(pid, process, address) => {
                let remote: Vec<_> =
                    runs.map(|(offset, len)| RemoteIoVec { base: (address + offset) as usize, len }).collect();
                let pid = nix::unistd::Pid::from_raw(pid.as_raw_nonzero().get());
                let read = process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote)?;
                // While it has not exited, its id cannot have been another's.
                let exited =
                    rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default()))?;
                if exited != 0 || read != buffer.len() { Err(io::Error::other("the VMM has exited")) } else { Ok(()) }
            }
        }
    }
}

/// The address at which the whole of a file is mapped, perhaps in several parts.
fn mapping_of(maps: &str, inode: u64, size: u64) -> Option<u64> {
    let part = |line: &str| {
        let fields: Vec<&str> = line.splitn(6, ' ').collect();
        let (start, end) = fields.get(4).filter(|text| text.parse() == Ok(inode)).and(fields[0].split_once('-'))?;
        let [start, end, offset] = [start, end, fields[2]].map(|hex| u64::from_str_radix(hex, 16).ok());
        Some((start?.checked_sub(offset?)?, end?.checked_sub(start?)?))
    };
    let parts: Vec<(u64, u64)> = maps.lines().filter_map(part).collect();
    let address = parts.first()?.0;
    let mapped: u64 = parts.iter().filter(|part| part.0 == address).map(|part| part.1).sum();
    (mapped == size).then_some(address)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rustix::mm::{MapFlags, ProtFlags};

    use super::*;

    #[test]
    fn of_a_private_mapping_only_the_written_pages_are_found() {
        let (size, file) = (64 * PAGE, tempfile::tempfile().unwrap());
        file.write_all_at(&vec![7; size as usize], 0).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, the mapping is never removed, and nothing else has the file.
        let memory: &mut [u8] = unsafe {
            let start = rustix::mm::mmap(std::ptr::null_mut(), size as usize, access, MapFlags::PRIVATE, &file, 0);
            std::slice::from_raw_parts_mut(start.unwrap().cast(), size as usize)
        };
        assert!(memory.iter().all(|byte| *byte == 7));
        for page in [3, 4, 63] {
            memory[page * PAGE as usize + 1] = page as u8;
        }

        let pid = rustix::process::getpid();
        let process = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).unwrap();
        let pages = Pages::private_to((pid, process), file.metadata().unwrap().ino(), size).unwrap();
        assert_eq!(pages.offsets, [3 * PAGE, 4 * PAGE, 63 * PAGE]);
        let mut buffer = [0; 3 * PAGE as usize];
        pages.read(&pages.offsets, &mut buffer).unwrap();
        assert_eq!(
            buffer.chunks(PAGE as usize).map(|page| [page[0], page[1]]).collect::<Vec<_>>(),
            [[7, 3], [7, 4], [7, 63]]
        );
    }
}
