//! Announcements, in which garbage collectors list what they may delete.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;

use crate::envelope::{self, Digest};
use crate::recipe::Recipe;
use crate::{Error, Result, Store, concurrently};

pub const COLLECTIONS: &str = "collections";
const MAGIC: &[u8; 8] = b"aenvgone";

#[derive(Default)]
pub struct Announcement {
    pub pieces: HashSet<Digest>,
    pub blobs: HashSet<String>,
}

/// Announcements never change, so each is fetched once.
#[derive(Default)]
pub struct Cache(Mutex<HashMap<String, Arc<Announcement>>>);

/// All announcements that one listing showed.
pub struct Announced(Vec<Arc<Announcement>>);

impl Announcement {
    pub fn encode(&self) -> Bytes {
        let mut body = Vec::new();
        body.put_u64_le(self.pieces.len() as u64);
        body.extend(self.pieces.iter().flatten());
        body.extend(self.blobs.iter().flat_map(|id| id.bytes().chain([b'\n'])));
        envelope::seal(MAGIC, &body)
    }

    fn decode(object: &str, bytes: &[u8]) -> Result<Self> {
        let parse = |mut body: &[u8]| {
            let count = usize::try_from(body.try_get_u64_le().ok()?).ok()?;
            let (pieces, blobs) = body.split_at_checked(count.checked_mul(32)?)?;
            let blobs = str::from_utf8(blobs).ok()?.lines().map(str::to_owned).collect();
            Some(Self { pieces: pieces.as_chunks().0.iter().copied().collect(), blobs })
        };
        parse(envelope::unseal(MAGIC, object, bytes)?)
            .ok_or_else(|| Error::corrupt(object, "its lengths do not add up"))
    }
}

impl Announced {
    pub fn has_piece(&self, name: &Digest) -> bool {
        self.0.iter().any(|announcement| announcement.pieces.contains(name))
    }

    pub fn has_piece_of(&self, recipe: &Recipe) -> bool {
        recipe.pieces.iter().any(|piece| self.has_piece(&piece.name))
    }

    pub fn has_blob(&self, id: &str) -> bool {
        self.0.iter().any(|announcement| announcement.blobs.contains(id))
    }
}

impl Store {
    pub(crate) async fn announced(&self) -> Result<Announced> {
        let names: HashSet<_> = self.objects.list(COLLECTIONS).await?.into_iter().map(|entry| entry.name).collect();
        self.announcements.0.lock().retain(|name, _| names.contains(name));
        let announcements = concurrently(names.iter().map(|name| self.announcement(name))).await?;
        Ok(Announced(announcements.into_iter().flatten().collect()))
    }

    /// Fetches one announcement. Returns `None` if it has just expired.
    async fn announcement(&self, name: &str) -> Result<Option<Arc<Announcement>>> {
        if let Some(known) = self.announcements.0.lock().get(name) {
            return Ok(Some(known.clone()));
        }
        let Some(bytes) = self.objects.get(name).await? else { return Ok(None) };
        let announcement = Arc::new(Announcement::decode(name, &bytes)?);
        self.announcements.0.lock().insert(name.to_owned(), announcement.clone());
        Ok(Some(announcement))
    }
}
