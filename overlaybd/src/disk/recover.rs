//! Opening a disk after a kill or a power cut.
//!
//! Everything is validated before anything is changed, so a damaged directory stays as it was found. Each change is
//! safe to repeat and the log's epoch moves last, so recovery may itself be interrupted.

use std::sync::Arc;

use super::Disk;
use super::log::{self, Log, Record};
use super::storage::Directory;
use super::top::{self, Health, Top};
use super::view::{View, Writable};
use crate::error::Named;
use crate::{Result, Stack, bounds};

impl Disk {
    pub(super) fn open_in(lower: Arc<Stack>, dir: Box<dyn Directory>) -> Result<Self> {
        let mut log = Log::open(&*dir)?;
        let size = log.disk_size;
        bounds::disk_size(size, lower.size())?;
        let rolled_back = !log.is_from(dir.epoch());

        let (mut seals, mut writable) = (Vec::new(), Writable::new(log.first_allocation()));
        log.replay(|record| match record {
            Record::Set(range, content) => writable.set(&range, content),
            Record::Allocate(range) => writable.allocation.allocate(&range),
            Record::Seal(seal) => {
                seals.push(seal);
                writable = Writable::new(log.first_allocation());
            }
        })?;

        let health = Health::new(&*dir);
        let mut view = View::new(writable);
        for (number, &seal) in seals.iter().enumerate() {
            let top = Top::open(&*dir, number, size, &health)?;
            view.seal(seal, Arc::new(top.load_sealed(seal)?));
            view.tops.push(top);
        }
        let top = if view.writable.contents.len() == 0 {
            // No record refers to this file, so it need not have reached storage.
            Top::create(&*dir, seals.len(), size, &health)?
        } else {
            let top = Top::open(&*dir, seals.len(), size, &health)?;
            top.unseal()?;
            top
        };
        if rolled_back {
            top.file.drop_cache().named(&top.name)?;
        }
        view.tops.push(top);

        for file in dir.list().named(dir.name())? {
            if file == log::NEXT_FILE || top::number_of(&file).is_some_and(|number| number > seals.len()) {
                dir.remove(&file).named(&dir.name_of(&file))?;
            }
        }
        log.adopt(dir.epoch())?;
        Ok(Self { rolled_back, ..Self::assemble(lower, dir, health, log, view) })
    }
}
