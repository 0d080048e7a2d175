//! The mark phase, which finds what is live. A pass keeps what earlier passes found, and reads only what has changed.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::Timestamp;

use crate::envelope::{self, Digest};
use crate::keys::{self, RECORDS};
use crate::objects::Entry;
use crate::pins::{PIN_TTL, PINS, Pin};
use crate::recipe::{self, BLOBS, SPARES};
use crate::upload::UPLOAD_LIMIT;
use crate::{Collection, Error, Result, Store, concurrently};

const PIN_LISTINGS: usize = 50;
const RECORD_LISTINGS: usize = 4;

pub struct Marks<'a> {
    store: &'a Store,
    collection: &'a Collection,
    now: Timestamp,
    read: HashSet<Entry>,
    /// The start time of each blob's latest upload, according to the pins.
    uploads: HashMap<String, Timestamp>,
    pub blobs: HashSet<String>,
    pub pieces: HashSet<Digest>,
    pub expired_pins: BTreeSet<String>,
}

impl<'a> Marks<'a> {
    pub fn new(store: &'a Store, collection: &'a Collection, now: Timestamp) -> Self {
        Self {
            store,
            collection,
            now,
            read: HashSet::new(),
            uploads: HashMap::new(),
            blobs: collection.own_pins.clone().unwrap_or_default(),
            pieces: HashSet::new(),
            expired_pins: BTreeSet::new(),
        }
    }

    /// Runs one pass. Returns the recipes as they were listed before any pin or record was read.
    pub async fn pass(&mut self) -> Result<Vec<Entry>> {
        let store = self.store;
        let (mut recipes, spares) = tokio::try_join!(store.objects.list(BLOBS), store.objects.list(SPARES))?;
        recipes.extend(spares);

        // A blob's reference can move from a pin to a record and back. If the pins are the same before and after the
        // records are listed, the pass cannot have missed a blob.
        let mut pins = self.read_pins().await?;
        for _ in 0..RECORD_LISTINGS {
            self.read_records().await?;
            let before = std::mem::replace(&mut pins, self.read_pins().await?);
            if before == pins {
                break;
            }
        }

        let owned = Vec::from_iter(recipes.iter().filter_map(|entry| Some((recipe::blob_of(&entry.name)?, entry))));
        for &(id, entry) in &owned {
            if entry.age(self.now) < self.collection.min_age {
                self.blobs.insert(id.to_owned());
            }
            if self.uploads.get(id).is_some_and(|&began| began <= entry.modified) {
                self.uploads.remove(id);
            }
        }
        let mut unread = owned;
        unread.retain(|&(id, entry)| self.blobs.contains(id) && self.read.insert(entry.clone()));
        for batch in unread.chunks(256) {
            let names = concurrently(batch.iter().map(|&(id, entry)| async move {
                let pieces = store.fetch_recipe(&entry.name, id).await?.into_iter().flat_map(|recipe| recipe.pieces);
                Ok(Vec::from_iter(pieces.map(|piece| piece.name)))
            }));
            self.pieces.extend(names.await?.into_iter().flatten());
        }
        Ok(recipes)
    }

    /// Returns the start time of the oldest upload that has not yet written its recipe.
    pub fn oldest_upload(&self) -> Option<Timestamp> {
        self.uploads.values().min().copied()
    }

    async fn read_records(&mut self) -> Result<()> {
        let store = self.store;
        let mut entries = store.objects.list(RECORDS).await?;
        entries.retain(|entry| {
            let ignored = keys::key(&entry.name).is_some_and(|key| self.collection.ignored_records.contains(&key));
            !ignored && self.read.insert(entry.clone())
        });
        let named = concurrently(entries.iter().map(|entry| store.blobs_of(&entry.name))).await?;
        self.blobs.extend(named.into_iter().flatten());
        Ok(())
    }

    /// Reads the pins, and returns the names of all of them.
    async fn read_pins(&mut self) -> Result<BTreeSet<String>> {
        let store = self.store;
        let own = format!("{PINS}/{}/", store.node);
        for _ in 0..PIN_LISTINGS {
            let (mut names, mut unread) = (BTreeSet::new(), Vec::new());
            for entry in store.objects.list_steadily(PINS).await? {
                names.insert(entry.name.clone());
                let replaced = self.collection.own_pins.is_some()
                    && entry.name.starts_with(&own)
                    && !store.pins.is_marker(&entry.name);
                if entry.age(self.now) > PIN_TTL {
                    self.expired_pins.insert(entry.name);
                } else if !replaced && !self.read.contains(&entry) {
                    unread.push(entry);
                }
            }
            let contents = concurrently(unread.iter().map(|entry| store.objects.get(&entry.name))).await?;
            let vanished = contents.contains(&None);
            for (entry, bytes) in unread.into_iter().zip(contents) {
                if let Some(bytes) = bytes {
                    self.add_pin(envelope::from_json(&entry.name, &bytes)?, entry);
                }
            }
            if !vanished {
                return Ok(names);
            }
        }
        Err(Error::Busy { action: "list its pins".to_owned() })
    }

    fn add_pin(&mut self, pin: Pin, entry: Entry) {
        if pin.uploading && entry.age(self.now) < UPLOAD_LIMIT {
            for id in &pin.blobs {
                let began = self.uploads.entry(id.clone()).or_insert(entry.modified);
                *began = entry.modified.max(*began);
            }
        }
        self.blobs.extend(pin.blobs);
        self.read.insert(entry);
    }
}
