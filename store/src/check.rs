//! Checks that a blob is complete, and that the store honours conditional writes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;

use crate::objects::TEMPORARY;
use crate::recipe::{self, Recipe};
use crate::{Error, Result, Store, concurrently, random_name};

const READ_BYTES: u64 = 16 << 20;
const RACES: usize = 4;
/// The writers in each race. SeaweedFS makes each further writer wait for another two seconds.
const WRITERS: u8 = 2;

impl Store {
    /// Looks for the blob's recipe and each of its pieces, bypassing all caches. `read_data` verifies every byte too.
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

    /// Fails if this node could not share the store with others. A store that is down, or has not answered within
    /// `limit`, passes for now. That is safe, because [`Store::create_record`] runs the check before it relies on the
    /// store.
    pub async fn check_shareable(&self, limit: Duration) -> Result<()> {
        let store = self.clone();
        let check = tokio::spawn(async move { store.check_conditional_writes().await });
        match tokio::time::timeout(limit, check).await {
            Ok(Ok(Err(unfit @ (Error::Unconditional { .. } | Error::OtherOwner { .. })))) => Err(unfit),
            _ => Ok(()),
        }
    }

    /// Checks that the store honours conditional writes. Once the check has passed, this costs nothing.
    pub async fn check_conditional_writes(&self) -> Result<()> {
        let races = || concurrently((0..RACES).map(|_| self.race())).map_ok(drop);
        self.conditional.get_or_try_init(races).await.copied()
    }

    /// Has several writers create one object at once, and one more afterwards. All must get the same bytes back.
    async fn race(&self) -> Result<()> {
        let name = format!("{TEMPORARY}/race-{}", random_name());
        let create = |writer: u8| self.objects.create(&name, Bytes::from(vec![writer]));
        let mut shown = concurrently((0..WRITERS).map(create)).await?;
        shown.extend([create(WRITERS).await?, self.objects.get(&name).await?.unwrap_or_default()]);
        let deleted = self.objects.delete(&[name]).await;
        shown.dedup();
        if shown.len() == 1 { deleted } else { Err(Error::Unconditional { location: self.location().to_owned() }) }
    }

    async fn check_by(&self, id: &str, recipe: &Arc<Recipe>, read_data: bool) -> Result<()> {
        if read_data {
            let alone = Self { sharing: Arc::default(), ..self.clone() };
            for start in (0..recipe.size()).step_by(READ_BYTES as usize) {
                alone
                    .read_by(id, recipe, std::slice::from_ref(&(start..recipe.size().min(start + READ_BYTES))))
                    .await?;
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
        concurrently(Vec::from_iter(sizes).into_iter().map(look)).await.map(drop)
    }
}
