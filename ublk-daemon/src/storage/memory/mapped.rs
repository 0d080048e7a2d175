//! A view as one VMM has mapped it, privately: that VMM's own copy of its guest's memory.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Pid;

use super::PAGE;
use crate::error::{Context, Result};
use crate::isolation::cgroup::Cgroup;

/// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const PAGEMAP_BATCH: u64 = 16 << 10;

pub struct Mapped {
    pid: Pid,
    process: OwnedFd,
    /// The ranges that make up the whole file, in ascending order, each with the address of its start.
    parts: Vec<(Range<u64>, u64)>,
}

impl Mapped {
    pub fn find(vmm: &Cgroup, inode: u64, size: u64) -> Result<Self> {
        let process = vmm.process().ok_or_else(exited);
        process.and_then(|process| Self::in_process(process, inode, size)).context(|| "find a guest's memory")
    }

    fn in_process((pid, process): (Pid, OwnedFd), inode: u64, size: u64) -> io::Result<Self> {
        let part = |line: &str| {
            let fields: Vec<&str> = line.splitn(6, ' ').collect();
            let (start, end) = fields.get(4).filter(|text| text.parse() == Ok(inode)).and(fields[0].split_once('-'))?;
            let [start, end, offset] = [start, end, fields[2]].map(|hex| u64::from_str_radix(hex, 16).ok());
            Some((offset?..offset?.checked_add(end? - start?)?, start?))
        };
        let mut mapped = Self { pid, process, parts: Vec::new() };
        mapped.parts = fs::read_to_string(mapped.file("maps"))?.lines().filter_map(part).collect();
        mapped.parts.sort_by_key(|(range, _)| range.start);
        match mapped.parts.iter().try_fold(0, |end, (range, _)| (range.start == end).then_some(range.end)) {
            Some(end) if end == size => Ok(mapped),
            _ => Err(io::Error::other("the VMM has not mapped all of it exactly once")),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.parts.last().map_or(0, |(range, _)| range.end)
    }

    /// Returns the ascending offsets of the pages that the VMM has copied on write.
    pub(super) fn private_pages(&self) -> io::Result<Vec<u64>> {
        let pagemap = File::open(self.file("pagemap"))?;
        let (mut offsets, mut entries) = (Vec::new(), vec![0; PAGEMAP_BATCH as usize * 8]);
        for (range, address) in &self.parts {
            for first in range.clone().step_by((PAGEMAP_BATCH * PAGE) as usize) {
                let entries = &mut entries[..PAGEMAP_BATCH.min((range.end - first) / PAGE) as usize * 8];
                pagemap.read_exact_at(entries, (address + first - range.start) / PAGE * 8)?;
                for (index, entry) in entries.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)).enumerate() {
                    if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0 {
                        offsets.push(first + index as u64 * PAGE);
                    }
                }
            }
        }
        self.check_alive().map(|()| offsets)
    }

    /// Fills `buffer` from these offsets and lengths. They must be private, or the daemon could wait for itself.
    pub(super) fn read(&self, runs: impl Iterator<Item = (u64, usize)>, buffer: &mut [u8]) -> io::Result<()> {
        let places = runs.flat_map(|(offset, len)| self.places(offset, len));
        let remote: Vec<_> = places.map(|(address, len)| RemoteIoVec { base: address as usize, len }).collect();
        let pid = nix::unistd::Pid::from_raw(self.pid.as_raw_nonzero().get());
        let read = process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &remote)?;
        if read == buffer.len() { self.check_alive() } else { Err(exited()) }
    }

    /// Returns a function that writes data at an offset. Only a helper may use it, as the kernel first reads each page
    /// from the view.
    pub(super) fn writer(&self) -> io::Result<impl Fn(u64, &[u8]) -> io::Result<()>> {
        // Unlike the process's id, this file cannot come to mean another process.
        let memory = File::options().write(true).open(self.file("mem"))?;
        self.check_alive()?;
        Ok(move |offset, mut data: &[u8]| {
            for (address, len) in self.places(offset, data.len()) {
                memory.write_all_at(data.split_off(..len).expect("the places are as long as the data"), address)?;
            }
            if data.is_empty() { Ok(()) } else { Err(io::Error::other("a page lies outside it")) }
        })
    }

    /// Returns the addresses and lengths at which a range of the file is mapped.
    fn places(&self, offset: u64, len: usize) -> impl Iterator<Item = (u64, usize)> {
        self.parts.iter().filter_map(move |(range, address)| {
            let (start, end) = (range.start.max(offset), range.end.min(offset + len as u64));
            (start < end).then(|| (address + start - range.start, (end - start) as usize))
        })
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.pid.as_raw_nonzero())
    }

    /// Fails if the process has exited. Until then, its pid cannot have been reused.
    fn check_alive(&self) -> io::Result<()> {
        match rustix::event::poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(&Timespec::default()))? {
            0 => Ok(()),
            _ => Err(exited()),
        }
    }
}

fn exited() -> io::Error {
    io::Error::other("the VMM has exited")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use rustix::mm::{MapFlags, ProtFlags};
    use rustix::process::{PidfdFlags, getpid, pidfd_open};

    use super::*;

    /// The file is mapped in two parts, as Firecracker does with more than 3 GiB.
    #[test]
    fn written_pages_and_no_others_are_private() {
        const PART: u64 = 32 * PAGE;
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 2 * PART as usize], 0).unwrap();
        let find = || {
            let process = (getpid(), pidfd_open(getpid(), PidfdFlags::empty()).unwrap());
            Mapped::in_process(process, file.metadata().unwrap().ino(), 2 * PART)
        };
        for offset in [0, PART] {
            assert!(find().is_err());
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks the address, and nothing here refers to the mapping.
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), PART as usize, access, MapFlags::PRIVATE, &file, offset) }
                .unwrap();
        }
        let mapped = find().unwrap();
        let write = mapped.writer().unwrap();
        write(3 * PAGE, &[1]).unwrap();
        write(PART - 1, &[2, 3]).unwrap();
        assert!(write(2 * PART, &[4]).is_err());

        let mut bytes = [0; 5];
        mapped.read([(0, 1), (3 * PAGE, 2), (PART - 1, 2)].into_iter(), &mut bytes).unwrap();
        assert_eq!(bytes, [7, 1, 7, 2, 3]);
        assert_eq!(mapped.private_pages().unwrap(), [3 * PAGE, PART - PAGE, PART]);
    }
}
