//! Listings. Folders are walked here because object_store hides both unfinished files and files that vanish meanwhile.

use std::time::Duration;

use futures_util::TryStreamExt;
use jiff::Timestamp;

use crate::folder::Contents;
use crate::objects::{Entry, Objects, TEMPORARY, path};
use crate::{Error, Result};

const S3_PAGE: usize = 1000;
const LEFTOVER_AGE: Duration = Duration::from_secs(24 * 3600);

impl Objects {
    /// Lists the objects at any depth below `folder`. Objects that are written or deleted meanwhile may or may not
    /// appear.
    pub async fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        self.list_objects(folder, false).await
    }

    /// Like [`Self::list`], but if an object is replaced by a sibling with a greater name, shows at least one of the
    /// two. S3 does that by listing in order.
    pub async fn list_steadily(&self, folder: &str) -> Result<Vec<Entry>> {
        self.list_objects(folder, true).await
    }

    /// Deletes what interrupted writes left a day ago or more, and the empty folders of records and pins.
    pub async fn sweep(&self, now: Timestamp) -> Result<()> {
        let mut leftovers = self.list(TEMPORARY).await?;
        if self.folder().is_some() {
            for top in ["pieces", "blobs", "spares", "records", "pins", "collections"] {
                let Contents { files, folders } = self.walk(top, false).await?;
                leftovers.extend(files.into_iter().filter(is_unfinished));
                for entry in folders.into_iter().rev().filter(|entry| entry.age(now) >= LEFTOVER_AGE) {
                    self.in_folder(move |folder| folder.delete_if_empty(&entry.name)).await?;
                }
            }
        }
        leftovers.retain(|entry| entry.age(now) >= LEFTOVER_AGE);
        self.delete(&Vec::from_iter(leftovers.into_iter().map(|entry| entry.name))).await
    }

    async fn list_objects(&self, folder: &str, steady: bool) -> Result<Vec<Entry>> {
        self.count().await;
        if self.folder().is_some() {
            let mut files = self.walk(folder, steady).await?.files;
            files.retain(|entry| !is_unfinished(entry));
            return Ok(files);
        }
        let mut listing = self.client().list(Some(&path(folder)?));
        let mut entries = Vec::new();
        while let Some(meta) = self.in_time(listing.try_next()).await?.map_err(|error| self.failed(&error))? {
            entries.push(meta.into());
            if entries.len() % S3_PAGE == 0 {
                self.count().await;
            }
        }
        Ok(entries)
    }

    async fn walk(&self, top: &str, steady: bool) -> Result<Contents> {
        let mut all = Contents::default();
        let mut waiting = vec![top.to_owned()];
        while let Some(name) = waiting.pop() {
            let level = self
                .in_folder(move |folder| (0..100).find_map(|_| folder.read(&name, steady).transpose()).transpose())
                .await?;
            let level = level.flatten().ok_or_else(|| Error::Busy { action: format!("list v1/{top}") })?;
            waiting.extend(level.folders.iter().map(|entry| entry.name.clone()));
            all.files.extend(level.files);
            all.folders.extend(level.folders);
        }
        Ok(all)
    }
}

/// object_store writes to `name#1`, and then renames that file.
fn is_unfinished(entry: &Entry) -> bool {
    entry.name.rsplit_once('#').is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}
