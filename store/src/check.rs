//! Checking that a blob is whole.

use std::sync::Arc;

use crate::recipe::{self, Recipe};
use crate::{Error, Result, Store, side_by_side};

const READ_BYTES: u64 = 16 << 20;

impl Store {
    /// Looks for the blob's recipe and each of its pieces, past all caches. `read_data` verifies every byte too.
    pub async fn check(&self, id: &str, read_data: bool) -> Result<()> {
        let object = recipe::object(id)?;
        let (main, spares) = tokio::try_join!(self.fetch_recipe(&object, id), self.spare_recipes(id))?;
        let mut outcome = Err(Error::Missing { object });
        for recipe in main.into_iter().chain(spares) {
            outcome = self.check_by(id, &recipe.into(), read_data).await;
            if !matches!(outcome, Err(Error::Missing { .. })) {
                break;
            }
        }
        outcome
    }

    async fn check_by(&self, id: &str, recipe: &Arc<Recipe>, read_data: bool) -> Result<()> {
        if read_data {
            for start in (0..recipe.size()).step_by(READ_BYTES as usize) {
                self.read_by(id, recipe, std::slice::from_ref(&(start..recipe.size().min(start + READ_BYTES)))).await?;
            }
            return Ok(());
        }
        let sizes = recipe.pieces.iter().map(|piece| (piece.object(), piece.stored_size()));
        let look = |(object, needed): (String, u64)| async move {
            match self.objects.head(&object).await? {
                None => Err(Error::Missing { object }),
                Some(entry) if entry.size < needed => Err(Error::Truncated { object, needed }),
                Some(_) => Ok(()),
            }
        };
        side_by_side(Vec::from_iter(sizes).into_iter().map(look)).await.map(drop)
    }
}
