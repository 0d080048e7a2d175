//! An upload of a file, which arrives in parts and gets its name only when it is complete.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tempfile::NamedTempFile;

use crate::inode::{Caller, Inode, Kind};
use crate::names::Location;
use crate::tree::Tree;
use crate::{Entry, Error, Ownership, Result, Volume, VolumePath};

/// An unfinished upload. Dropping it leaves the volume as it was.
pub struct Upload {
    file: NamedTempFile,
    reservation: Reservation,
    path: VolumePath,
    ownership: Ownership,
    force: bool,
    /// The bytes that replacing the former file will free.
    credit: u64,
    size: u64,
}

/// Reserves bytes against the volume's limit, although no file has them yet.
struct Reservation {
    volume: Arc<Volume>,
    bytes: u64,
}

impl Reservation {
    fn release(&mut self) {
        self.volume.arriving.fetch_sub(std::mem::take(&mut self.bytes), Ordering::Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}

impl Volume {
    /// Starts an upload. With `force`, it replaces an existing file and makes missing directories. An upload that is
    /// sure to fail does so here, including one whose `expected` size does not fit.
    pub fn upload(
        self: Arc<Self>,
        path: VolumePath,
        ownership: Ownership,
        force: bool,
        expected: u64,
    ) -> Result<Upload> {
        ownership.check()?;
        let (file, credit) = self.with(|tree| {
            let former = match tree.place(&path, None) {
                Err(Error::NotFound) if force => None,
                place => replaceable(tree, place?, force)?,
            };
            let credit = former.filter(|former| former.links == 1).map_or(0, |former| former.size);
            tree.require_space(expected.saturating_sub(credit))?;
            Ok((NamedTempFile::new_in(self.uploads())?, credit))
        })?;
        Ok(Upload {
            file,
            reservation: Reservation { volume: self, bytes: 0 },
            path,
            ownership,
            force,
            credit,
            size: 0,
        })
    }
}

fn replaceable(tree: &Tree, place: Location, force: bool) -> Result<Option<Inode>> {
    match tree.lookup(&Caller::ROOT, place)? {
        Some(former) if former.is_directory() => Err(Error::IsDirectory),
        Some(_) if !force => Err(Error::Exists),
        former => Ok(former),
    }
}

impl Upload {
    pub fn append(&mut self, data: &[u8]) -> Result<()> {
        self.size += data.len() as u64;
        let more = self.size.saturating_sub(self.credit) - self.reservation.bytes;
        self.reservation.volume.with(|tree| {
            tree.require_space(more)?;
            tree.volume.arriving.fetch_add(more, Ordering::Relaxed);
            self.reservation.bytes += more;
            Ok(())
        })?;
        Ok(self.file.write_all(data)?)
    }

    pub fn finish(self) -> Result<Entry> {
        let Self { file, mut reservation, path, ownership, force, size, .. } = self;
        file.as_file().sync_all()?;
        let volume = reservation.volume.clone();
        volume.durably(&path, |tree| {
            reservation.release();
            let place = tree.place(&path, force.then_some(Ownership { mode: None, ..ownership }))?;
            let mut ownership = ownership;
            if let Some(former) = replaceable(tree, place, force)? {
                tree.remove(&Caller::ROOT, place, false)?;
                if former.kind == Kind::File {
                    ownership.uid.get_or_insert(former.uid);
                    ownership.gid.get_or_insert(former.gid);
                    ownership.mode.get_or_insert(former.mode);
                }
            }
            let inode = tree.create_owned(place, Inode { size, ..ownership.new_inode(Kind::File) }, ownership)?;
            file.persist(volume.data_path(inode.number)).map_err(|failure| failure.error)?;
            volume.sync_data_names()?;
            Ok(inode)
        })
    }
}
