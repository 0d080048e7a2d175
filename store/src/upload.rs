//! The uploader's half of the collection protocol.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::cut::{Blob, Cut};
use crate::recipe::{self, Recipe, SPARES};
use crate::{BlobSource, Error, Result, Store, random_name, side_by_side};

/// Well short of an announcement's life, so that none comes and goes unseen.
pub const UPLOAD_LIMIT: Duration = Duration::from_secs(24 * 3600);
const ROUNDS: usize = 8;

impl Store {
    /// Pins `id`, then stores it. Safe to repeat; sends only pieces that the store lacks. Returns when the blob is
    /// whole and durable.
    pub async fn upload(&self, id: &str, source: Arc<dyn BlobSource>, cut: Cut) -> Result<()> {
        let object = recipe::object(id)?;
        let blob = Blob { id, source: &*source, cut };
        let started = SystemTime::now();
        let mut hold = self.pins.hold(&[id.to_owned()]);
        let earlier = async {
            match self.fetch_recipe(&object, id).await {
                Err(Error::Corrupt { .. }) => Ok((true, None)),
                result => result.map(|recipe| (recipe.is_some(), recipe)),
            }
        };
        let ((), mut announced, (mut replacing, earlier)) =
            tokio::try_join!(self.pin_upload(&mut hold), self.announced(), earlier)?;

        if let Some(recipe) = earlier {
            if recipe.size() != source.size() {
                let sizes = format!("{} bytes, not {}", recipe.size(), source.size());
                return Err(Error::Invalid(format!("blob {id} is in the store with {sizes}; use a new id")));
            }
            let present = side_by_side(recipe.pieces.iter().map(|piece| self.has_piece(piece))).await?;
            // Only a listing made after the pin shows every collector that can have missed it.
            announced = self.announced().await?;
            if !present.contains(&false) && !announced.has_blob(id) && !announced.has_piece_of(&recipe) {
                return self.objects.in_folder(move |folder| folder.sync_name(&object)).await.map(drop);
            }
        }

        let mut recipe = Recipe { pieces: self.send(blob, 0..source.size(), &announced).await? };
        for _ in 0..ROUNDS {
            // A main recipe that may be in use must not give way to an unchecked one, and an announced one may yet be
            // deleted. A spare has a name that no collector has condemned, and keeps the pieces alive just as well.
            let spare = replacing || announced.has_blob(id);
            let target = if spare { format!("{SPARES}/{id}/{}", random_name()) } else { object.clone() };
            let bytes = recipe.encode(id);
            self.objects.put(&target, bytes.clone()).await?;
            announced = self.announced().await?;
            if started.elapsed().is_ok_and(|elapsed| elapsed > UPLOAD_LIMIT) {
                return Err(Error::Overdue { work: "an upload", hours: UPLOAD_LIMIT.as_secs() / 3600 });
            }
            if !announced.has_piece_of(&recipe) && (spare || !announced.has_blob(id)) {
                if spare {
                    self.objects.put(&object, bytes).await?;
                }
                self.recipes.insert(id, Arc::new(recipe));
                return Ok(());
            }

            tracing::debug!(id, "a collection overtook this upload; sending its condemned pieces again");
            replacing = true;
            self.pin_upload(&mut hold).await?;
            for piece in std::mem::take(&mut recipe.pieces) {
                if announced.has_piece(&piece.name) {
                    recipe.pieces.extend(self.send(blob, piece.raw, &announced).await?);
                } else {
                    recipe.pieces.push(piece);
                }
            }
        }
        Err(Error::Busy { action: format!("take blob {id} between collections") })
    }
}
