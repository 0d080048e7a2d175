//! The map from chunks to slots, with eviction by the CLOCK algorithm.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::hints::Hints;
use super::{BlobKey, Key};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heat {
    /// The chunk has been used since the clock hand last passed it.
    Hot,
    Cold,
}

/// A slot that is neither filled nor free belongs to the thread that took it.
pub struct Slots {
    capacity: u32,
    filled: Vec<Option<(Key, Heat)>>,
    places: HashMap<BlobKey, HashMap<u32, u32>>,
    free: BTreeSet<u32>,
    count: u32,
    hand: usize,
    /// A chunk loses its hint when it turns cold, so that its next read comes here and warms it.
    hints: Arc<Hints>,
}

impl Slots {
    /// `found` lists the chunk that each of the first slots holds.
    pub fn new(capacity: u32, found: Vec<Option<Key>>, hints: Arc<Hints>) -> Self {
        let (filled, places, free) = (vec![None; found.len()], HashMap::new(), BTreeSet::new());
        let mut slots = Self { capacity, filled, places, free, count: 0, hand: 0, hints };
        for (slot, key) in (0..).zip(found) {
            if !key.is_some_and(|key| slots.fill(slot, key, Heat::Cold)) {
                slots.release(slot);
            }
        }
        slots
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn blobs(&self) -> Vec<BlobKey> {
        self.places.keys().copied().collect()
    }

    pub fn find(&self, key: Key) -> Option<u32> {
        self.places.get(&key.blob)?.get(&key.number).copied()
    }

    pub fn touch(&mut self, key: Key) -> Option<u32> {
        let slot = self.find(key)?;
        self.filled[slot as usize] = Some((key, Heat::Hot));
        self.hints.set(key, slot);
        Some(slot)
    }

    /// Refuses a chunk that has a slot already.
    pub fn fill(&mut self, slot: u32, key: Key, heat: Heat) -> bool {
        let is_new = self.find(key).is_none();
        if is_new {
            self.places.entry(key.blob).or_default().insert(key.number, slot);
            self.filled[slot as usize] = Some((key, heat));
            self.count += 1;
        }
        is_new
    }

    pub fn release(&mut self, slot: u32) {
        self.free.insert(slot);
    }

    /// Takes a slot that has no space on the disk yet.
    pub fn take_free(&mut self) -> Option<u32> {
        self.free.pop_first().or_else(|| {
            let next = self.filled.len() as u32;
            (next < self.capacity).then(|| self.filled.push(None)).map(|()| next)
        })
    }

    pub fn take_coldest(&mut self) -> Option<u32> {
        let hints = self.hints.clone();
        self.sweep(2, |key, heat| {
            hints.clear(*key);
            std::mem::replace(heat, Heat::Cold) == Heat::Cold
        })
    }

    /// Takes the slot of a cold chunk that is not of the blob `spared`. No chunk becomes colder.
    pub fn take_cold(&mut self, spared: &BlobKey) -> Option<u32> {
        self.sweep(1, |key, heat| *heat == Heat::Cold && key.blob != *spared)
    }

    pub fn take_if_in(&mut self, key: Key, slot: u32) -> Option<u32> {
        (self.find(key) == Some(slot)).then(|| self.empty(slot))
    }

    pub fn take_all(&mut self, blob: &BlobKey) -> Vec<u32> {
        let slots: Vec<u32> = self.places.get(blob).into_iter().flat_map(HashMap::values).copied().collect();
        slots.into_iter().map(|slot| self.empty(slot)).collect()
    }

    fn sweep(&mut self, turns: usize, mut goes: impl FnMut(&Key, &mut Heat) -> bool) -> Option<u32> {
        let len = self.filled.len();
        let mut order = (self.hand..self.hand + turns * len).map(|step| step % len);
        let slot = order.find(|&slot| self.filled[slot].as_mut().is_some_and(|(key, heat)| goes(key, heat)))?;
        self.hand = slot + 1;
        Some(self.empty(slot as u32))
    }

    fn empty(&mut self, slot: u32) -> u32 {
        let (key, _) = self.filled[slot as usize].take().expect("only a filled slot is emptied");
        let places = self.places.get_mut(&key.blob).expect("a filled slot has a place");
        places.remove(&key.number);
        if places.is_empty() {
            self.places.remove(&key.blob);
        }
        self.hints.clear(key);
        self.count -= 1;
        slot
    }
}
