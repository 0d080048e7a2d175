//! The uploader's side of the garbage collection protocol.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::announcements::Announced;
use crate::cut::{Blob, Cut};
use crate::recipe::{self, Recipe, SPARES};
use crate::{BlobSource, Error, Result, Store, concurrently, random_name};

/// This limit is well below an announcement's lifetime, so that no announcement can appear and expire unseen during an
/// upload.
pub const UPLOAD_LIMIT: Duration = Duration::from_secs(24 * 3600);
const ROUNDS: usize = 8;

/// One of several blobs that are stored together.
pub struct Upload {
    pub id: String,
    pub source: Arc<dyn BlobSource>,
    pub cut: Cut,
}

/// A blob that no listing has yet shown to be safe from all collectors.
struct Pending<'a> {
    blob: Blob<'a>,
    /// The name of the blob's main recipe.
    object: String,
    /// The main recipe that an earlier upload has left.
    earlier: Option<Recipe>,
    /// Whether there is a main recipe that may be in use.
    replacing: bool,
    /// The recipe that this upload last wrote, and whether it wrote that as a spare recipe.
    written: Option<(Recipe, bool)>,
}

impl Store {
    /// Pins the blob `id` and then stores it. The call is safe to repeat, and sends only the pieces that the store
    /// lacks. It returns when the blob is complete and durable.
    pub async fn upload(&self, id: &str, source: Arc<dyn BlobSource>, cut: Cut) -> Result<()> {
        self.upload_all(&[Upload { id: id.to_owned(), source, cut }]).await
    }

    /// Like [`Store::upload`] for each in turn, but with one pin and one pair of listings for all.
    pub async fn upload_all(&self, uploads: &[Upload]) -> Result<()> {
        if uploads.is_empty() {
            return Ok(());
        }
        let objects = uploads.iter().map(|upload| recipe::object(&upload.id)).collect::<Result<Vec<_>>>()?;
        let started = SystemTime::now();
        let mut hold = self.pins.hold(&Vec::from_iter(uploads.iter().map(|upload| upload.id.clone())));
        let looks = concurrently(uploads.iter().zip(objects).map(|(upload, object)| self.look_for(upload, object)));
        let ((), mut announced, found) = tokio::try_join!(self.pin_upload(&mut hold), self.announced(), looks)?;

        let mut pending = self.without_finished(found, &mut announced).await?;
        for round in 0..ROUNDS {
            if pending.is_empty() {
                break;
            }
            if round > 0 {
                tracing::debug!("a collection overtook this upload; sending its condemned pieces again");
                self.pin_upload(&mut hold).await?;
            }
            for blob in &mut pending {
                self.write(blob, &announced).await?;
            }
            announced = self.announced().await?;
            if started.elapsed().is_ok_and(|elapsed| elapsed > UPLOAD_LIMIT) {
                return Err(Error::Overdue { work: "an upload", hours: UPLOAD_LIMIT.as_secs() / 3600 });
            }
            for blob in std::mem::take(&mut pending) {
                pending.extend(self.conclude(blob, &announced).await?);
            }
        }
        match pending.first() {
            Some(Pending { blob, .. }) => {
                Err(Error::Busy { action: format!("take blob {} between collections", blob.id) })
            }
            None => Ok(()),
        }
    }

    async fn look_for<'a>(&self, Upload { id, source, cut }: &'a Upload, object: String) -> Result<Pending<'a>> {
        let (replacing, earlier) = match self.fetch_recipe(&object, id).await {
            Err(Error::Corrupt { .. }) => (true, None),
            result => result.map(|recipe| (recipe.is_some(), recipe))?,
        };
        if let Some(recipe) = earlier.as_ref().filter(|recipe| recipe.size() != source.size()) {
            let sizes = format!("{} bytes, not {}", recipe.size(), source.size());
            return Err(Error::Invalid(format!("blob {id} is in the store with {sizes}; use a new id")));
        }
        Ok(Pending { blob: Blob { id, source: &**source, cut: *cut }, object, earlier, replacing, written: None })
    }

    /// Leaves out the blobs that an earlier upload has finished. The caller must already have pinned them.
    async fn without_finished<'a>(&self, all: Vec<Pending<'a>>, announced: &mut Announced) -> Result<Vec<Pending<'a>>> {
        let (mut pending, mut whole) = (Vec::new(), Vec::new());
        for mut blob in all {
            match blob.earlier.take() {
                Some(recipe) if self.has_pieces_of(&recipe).await? => whole.push((blob, recipe)),
                _ => pending.push(blob),
            }
        }
        if !whole.is_empty() {
            // Only a listing that is made after the pin shows every collector that may have missed the pin.
            *announced = self.announced().await?;
        }
        for (blob, recipe) in whole {
            if announced.has_blob(blob.blob.id) || announced.has_piece_of(&recipe) {
                pending.push(blob);
            } else {
                self.objects.in_folder(move |folder| folder.sync_name(&blob.object)).await?;
            }
        }
        Ok(pending)
    }

    async fn has_pieces_of(&self, recipe: &Recipe) -> Result<bool> {
        Ok(!concurrently(recipe.pieces.iter().map(|piece| self.has_piece(piece))).await?.contains(&false))
    }

    /// Stores the blob's pieces and then a recipe. On a later round, it stores only the pieces that a collector has
    /// announced since.
    async fn write(&self, pending: &mut Pending<'_>, announced: &Announced) -> Result<()> {
        let (blob, mut pieces) = (pending.blob, Vec::new());
        match pending.written.take() {
            None => pieces = self.send(blob, 0..blob.source.size(), announced).await?,
            Some((former, _)) => {
                for piece in former.pieces {
                    if announced.has_piece(&piece.name) {
                        pieces.extend(self.send(blob, piece.raw, announced).await?);
                    } else {
                        pieces.push(piece);
                    }
                }
            }
        }
        // An unchecked recipe must not replace a main recipe that may be in use, and an announced one may yet be
        // deleted. A spare recipe has a name that no collector has announced, and keeps the pieces alive just as well.
        let (recipe, spare) = (Recipe { pieces }, pending.replacing || announced.has_blob(blob.id));
        let target = if spare { format!("{SPARES}/{}/{}", blob.id, random_name()) } else { pending.object.clone() };
        self.objects.put(&target, recipe.encode(blob.id)).await?;
        (pending.replacing, pending.written) = (true, Some((recipe, spare)));
        Ok(())
    }

    /// Returns the blob again if a collector may delete part of it. `announced` was listed after its recipe was
    /// written.
    async fn conclude<'a>(&self, mut pending: Pending<'a>, announced: &Announced) -> Result<Option<Pending<'a>>> {
        let id = pending.blob.id;
        let is_safe = |(recipe, spare): &mut (Recipe, bool)| {
            !announced.has_piece_of(recipe) && (*spare || !announced.has_blob(id))
        };
        let Some((recipe, spare)) = pending.written.take_if(is_safe) else { return Ok(Some(pending)) };
        if spare {
            self.objects.put(&pending.object, recipe.encode(id)).await?;
        }
        self.recipes.insert(id, Arc::new(recipe));
        Ok(None)
    }
}
