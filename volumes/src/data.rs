//! The content of files. The database records each file's size. After a crash, the data file may be longer, and the
//! server truncates it before anybody reads it. A shorter data file has lost data, and a read of the missing part fails
//! instead of returning zeros.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use crate::inode::{Caller, Change, Inode, READ, WRITE};
use crate::tree::Tree;
use crate::{Error, Result};

impl Tree<'_> {
    /// Opens the data file, and makes it exactly as long as the inode says.
    pub fn open(&self, inode: &Inode) -> Result<File> {
        let path = self.volume.data_path(inode.number);
        let file = match File::options().read(true).write(true).create(inode.size == 0).truncate(false).open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::Damaged(path)),
            opened => opened?,
        };
        let length = file.metadata()?.len();
        if length < inode.size {
            return Err(Error::Damaged(path));
        }
        if length > inode.size {
            file.set_len(inode.size)?;
        }
        Ok(file)
    }

    pub fn read(&self, caller: &Caller, inode: &Inode, offset: u64, count: u32) -> Result<Vec<u8>> {
        caller.require_data(READ, inode)?;
        let mut data = vec![0; inode.size.saturating_sub(offset).min(count.into()) as usize];
        if !data.is_empty() {
            // Data that was synced stays readable, even if a power cut has lost the data after it.
            let path = self.volume.data_path(inode.number);
            match File::open(&path).and_then(|file| file.read_exact_at(&mut data, offset)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                    return Err(Error::Damaged(path));
                }
                read => read?,
            }
        }
        Ok(data)
    }

    pub fn write(&self, caller: &Caller, inode: &mut Inode, offset: u64, data: &[u8]) -> Result<()> {
        caller.require_data(WRITE, inode)?;
        if data.is_empty() {
            return Ok(());
        }
        let size = inode.size.max(offset.saturating_add(data.len() as u64));
        self.require_space(size - inode.size)?;
        self.open(inode)?.write_all_at(data, offset)?;
        self.volume.note_written(inode.number);
        inode.size = size;
        inode.mark_modified();
        if !caller.is_root() {
            inode.drop_privileges();
        }
        self.save(inode)
    }

    pub fn change(&self, caller: &Caller, inode: &mut Inode, change: &Change) -> Result<()> {
        caller.require_change(change, inode)?;
        if let Some(size) = change.size {
            if size > inode.size {
                self.require_space(size - inode.size)?;
                self.open(inode)?.set_len(size)?;
                self.volume.note_written(inode.number);
            } else if size < inode.size {
                self.free(inode.number)?;
            }
            inode.size = size;
            inode.mark_modified();
        }
        caller.apply(change, inode);
        self.save(inode)
    }
}
