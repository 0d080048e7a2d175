//! The data file of one top: an LSMT header, and then sparse space for as many bytes as the disk has.
//!
//! [`allocation`](super::allocation) says where in that space a sector lies. Appending an index and a trailer makes the
//! file a sealed layer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::log::Seal;
use super::storage::{Directory, StoredFile};
use crate::error::{Named, damaged, require};
use crate::lsmt::{self, FRAME, Mapping};
use crate::{Error, Layer, Result, Source, Transfer, crc};

/// Whether a sync has failed. A disk shares this with the layers that it has sealed.
///
/// After a failed sync the kernel may forget the pages it could not write and serve holes in their place, and a second
/// sync reports success. The first failure therefore stops all I/O permanently.
pub(super) struct Health {
    disk_name: String,
    lost: AtomicBool,
}

impl Health {
    pub fn new(dir: &dyn Directory) -> Arc<Self> {
        Arc::new(Self { disk_name: dir.name().to_owned(), lost: AtomicBool::new(false) })
    }

    pub fn mark_lost(&self) {
        self.lost.store(true, Ordering::SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        if self.lost.load(Ordering::SeqCst) { Err(Error::WritesLost { name: self.disk_name.clone() }) } else { Ok(()) }
    }
}

pub(super) fn file_name(number: usize) -> String {
    format!("top-{number}.lsmt")
}

pub(super) fn number_of(file_name: &str) -> Option<usize> {
    file_name.strip_prefix("top-")?.strip_suffix(".lsmt")?.parse().ok()
}

pub(super) struct Top {
    pub file: Arc<dyn StoredFile>,
    pub name: String,
    disk_size: u64,
    health: Arc<Health>,
}

impl Top {
    pub fn create(dir: &dyn Directory, number: usize, disk_size: u64, health: &Arc<Health>) -> Result<Arc<Self>> {
        let name = dir.name_of(&file_name(number));
        let file = dir.create(&file_name(number)).named(&name)?;
        let top = Self { file, name, disk_size, health: Arc::clone(health) };
        top.file.write(&lsmt::writable_header(disk_size), 0).named(&top.name)?;
        top.unseal()?;
        Ok(Arc::new(top))
    }

    pub fn open(dir: &dyn Directory, number: usize, disk_size: u64, health: &Arc<Health>) -> Result<Arc<Self>> {
        let name = dir.name_of(&file_name(number));
        let missing =
            |error: io::Error| if error.kind() == io::ErrorKind::NotFound { damaged("it is missing") } else { error };
        let file = dir.open(&file_name(number)).map_err(missing).named(&name)?;
        let top = Self { file, name, disk_size, health: Arc::clone(health) };
        top.verify_header().named(&top.name)?;
        Ok(Arc::new(top))
    }

    fn verify_header(&self) -> io::Result<()> {
        require!(self.file.size()? >= self.data_end(), "it is cut short");
        let mut header = [0; FRAME as usize];
        self.file.read(&mut header, 0)?;
        require!(header == lsmt::writable_header(self.disk_size), "its header is not the one written");
        Ok(())
    }

    fn data_end(&self) -> u64 {
        FRAME + self.disk_size
    }

    pub fn read(&self, buf: &mut [u8], position: u64) -> Result<()> {
        self.file.read(buf, position).named(&self.name)
    }

    pub fn write(&self, data: &[u8], position: u64) -> Result<()> {
        self.file.write(data, position).named(&self.name)
    }

    pub fn transfer(&self, position: u64, transfer: impl Transfer) -> Result<()> {
        self.file.descriptor().and_then(|file| transfer(file, position)).named(&self.name)
    }

    pub fn release(&self, piece: &Mapping) -> Result<()> {
        self.file.release(piece.position(), piece.end - piece.start).named(&self.name)
    }

    /// Cuts off whatever an unfinished seal appended.
    pub fn unseal(&self) -> Result<()> {
        self.file.resize(self.data_end()).named(&self.name)
    }

    /// Appends the index and the trailer. The top stays usable as one until the log records the seal.
    pub fn seal(self: &Arc<Self>, mappings: Vec<Mapping>) -> Result<(Seal, Layer)> {
        let tail = lsmt::encode_tail(&mappings, self.data_end(), self.disk_size);
        let seal = Seal { len: tail.len() as u64, crc: crc::checksum(&tail) };
        self.file.write(&tail, self.data_end()).named(&self.name)?;
        // A failed attempt may have left a longer tail, and readers look for the trailer at the end.
        self.file.resize(self.data_end() + seal.len).named(&self.name)?;
        Ok((seal, Layer::from_parts(self.name.clone(), self.source(seal), self.disk_size, mappings)))
    }

    /// The layer that an earlier [`seal`](Self::seal) made.
    pub fn load_sealed(self: &Arc<Self>, seal: Seal) -> Result<Layer> {
        self.verify_tail(seal).named(&self.name)?;
        Layer::open(self.name.clone(), self.source(seal))
    }

    fn verify_tail(&self, seal: Seal) -> io::Result<()> {
        require!(self.file.size()?.checked_sub(self.data_end()) == Some(seal.len), "its length changed after sealing");
        let mut tail = vec![0; seal.len as usize];
        self.file.read(&mut tail, self.data_end())?;
        require!(crc::checksum(&tail) == seal.crc, "its index fails its checksum");
        Ok(())
    }

    fn source(self: &Arc<Self>, seal: Seal) -> Arc<dyn Source> {
        Arc::new(SealedFile { top: Arc::clone(self), size: self.data_end() + seal.len })
    }
}

struct SealedFile {
    top: Arc<Top>,
    size: u64,
}

impl Source for SealedFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.top.file.read(buf, offset)?;
        self.top.health.check().map_err(io::Error::other)
    }
}
