//! The collector's side of the garbage collection protocol.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use crate::announcements::{Announcement, COLLECTIONS};
use crate::mark::Marks;
use crate::objects::Entry;
use crate::recipe::{PIECES, blob_of, piece_name};
use crate::{Error, Result, Store, random_name};

const COLLECTION_LIMIT: Duration = Duration::from_secs(12 * 3600);
const ANNOUNCEMENT_TTL: Duration = Duration::from_secs(48 * 3600);

#[derive(Clone, Debug, Default)]
pub struct Collection {
    /// Recipes and pieces that are younger than this are kept, and so are the pieces of those recipes.
    pub min_age: Duration,
    pub dry_run: bool,
    /// A dry run treats these records as expired.
    pub ignored_records: HashSet<String>,
    /// A dry run uses these blobs instead of this node's pins.
    pub own_pins: Option<HashSet<String>>,
}

/// What was deleted, or would be. Both byte counts cover pieces and recipes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub blobs: u64,
    pub pieces: u64,
    pub bytes: u64,
    pub kept_bytes: u64,
}

struct Garbage {
    recipes: Vec<Entry>,
    pieces: Vec<Entry>,
}

impl Garbage {
    /// Keeps what is marked as live. Objects whose names are not in the store's format are kept too.
    fn spare(&mut self, marks: &Marks) {
        self.recipes.retain(|entry| blob_of(&entry.name).is_some_and(|id| !marks.blobs.contains(id)));
        self.pieces.retain(|entry| piece_name(&entry.name).is_some_and(|name| !marks.pieces.contains(&name)));
    }

    fn announcement(&self) -> Announcement {
        Announcement {
            pieces: self.pieces.iter().filter_map(|entry| piece_name(&entry.name)).collect(),
            blobs: self.recipes.iter().filter_map(|entry| blob_of(&entry.name)).map(str::to_owned).collect(),
        }
    }

    fn bytes(&self) -> u64 {
        self.recipes.iter().chain(&self.pieces).map(|entry| entry.size).sum()
    }
}

impl Store {
    /// Deletes the blobs that no record or pin names, and the pieces that no other blob uses. It is safe to run during
    /// uploads and other collections on any node. It deletes nothing if it cannot read a record, a pin or a live
    /// recipe.
    pub async fn collect(&self, collection: Collection) -> Result<Collected> {
        if !collection.dry_run && (collection.own_pins.is_some() || !collection.ignored_records.is_empty()) {
            return Err(Error::Invalid("only a dry run can ignore records or pins".to_owned()));
        }
        let started = SystemTime::now();
        let (now, pieces) = tokio::try_join!(self.objects.now(), self.objects.list(PIECES))?;
        let mut marks = Marks::new(self, &collection, now);
        let mut garbage = Garbage { recipes: marks.pass().await?, pieces };
        let all_bytes = garbage.bytes();
        garbage.spare(&marks);
        // This step is not needed for safety. It only keeps uploads from having to start over.
        let oldest_upload = marks.oldest_upload();
        garbage.pieces.retain(|entry| {
            entry.age(now) >= collection.min_age && oldest_upload.is_none_or(|began| entry.modified < began)
        });

        if !collection.dry_run {
            if !garbage.recipes.is_empty() || !garbage.pieces.is_empty() {
                self.objects.put(&format!("{COLLECTIONS}/{}", random_name()), garbage.announcement().encode()).await?;
                marks.pass().await?;
                garbage.spare(&marks);
                self.delete_in_time(&garbage.recipes, started).await?;
                self.delete_in_time(&garbage.pieces, started).await?;
            }
            let announcements = self.objects.list(COLLECTIONS).await?.into_iter();
            let expired = announcements.filter(|entry| entry.age(now) > ANNOUNCEMENT_TTL).map(|entry| entry.name);
            let expired = Vec::from_iter(expired.chain(marks.expired_pins));
            self.objects.delete(&expired).await?;
            self.objects.sweep(now).await?;
        }
        Ok(Collected {
            blobs: garbage.announcement().blobs.len() as u64,
            pieces: garbage.pieces.len() as u64,
            bytes: garbage.bytes(),
            kept_bytes: all_bytes - garbage.bytes(),
        })
    }

    async fn delete_in_time(&self, entries: &[Entry], started: SystemTime) -> Result<()> {
        for batch in entries.chunks(1000) {
            // This uses the wall clock, because that also runs while the host is suspended.
            if started.elapsed().is_ok_and(|elapsed| elapsed > COLLECTION_LIMIT) {
                return Err(Error::Overdue { work: "a collection", hours: COLLECTION_LIMIT.as_secs() / 3600 });
            }
            self.objects.delete(&Vec::from_iter(batch.iter().map(|entry| entry.name.clone()))).await?;
        }
        Ok(())
    }
}
