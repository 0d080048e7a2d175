//! Fetches recipes, and caches the most recently used ones in memory.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;

use crate::recipe::{self, Recipe, SPARES};
use crate::{Error, Result, Store};

/// The cache's size, which is enough for the recipes of about 400 GiB of blobs.
const LIMIT: usize = 256 << 20;

type Load = Shared<BoxFuture<'static, Result<Arc<Recipe>>>>;

#[derive(Default)]
pub struct Cache(Mutex<State>);

#[derive(Default)]
struct State {
    loading: HashMap<String, Load>,
    /// The cached recipes, each with the tick of its last use.
    loaded: HashMap<String, (Arc<Recipe>, u64)>,
    tick: u64,
    bytes: usize,
}

impl Cache {
    pub fn insert(&self, id: &str, recipe: Arc<Recipe>) {
        self.0.lock().insert(id, recipe, LIMIT);
    }
}

impl State {
    fn get(&mut self, id: &str) -> Option<Arc<Recipe>> {
        let (recipe, used) = self.loaded.get_mut(id)?;
        self.tick += 1;
        *used = self.tick;
        Some(recipe.clone())
    }

    fn insert(&mut self, id: &str, recipe: Arc<Recipe>, limit: usize) {
        self.remove(id);
        self.bytes += recipe.memory();
        while self.bytes > limit
            && let Some((oldest, _)) = self.loaded.iter().min_by_key(|(_, (_, used))| *used)
        {
            self.remove(&oldest.clone());
        }
        self.tick += 1;
        self.loaded.insert(id.to_owned(), (recipe, self.tick));
    }

    fn remove(&mut self, id: &str) {
        self.bytes -= self.loaded.remove(id).map_or(0, |(recipe, _)| recipe.memory());
    }
}

impl Store {
    /// Loads a blob's recipe into the cache. Concurrent callers share one request.
    pub async fn load_recipe(&self, id: &str) -> Result<()> {
        self.recipe(id).await.map(drop)
    }

    pub(crate) async fn recipe(&self, id: &str) -> Result<Arc<Recipe>> {
        let load = {
            let mut state = self.recipes.0.lock();
            if let Some(recipe) = state.get(id) {
                return Ok(recipe);
            }
            state.loading.entry(id.to_owned()).or_insert_with(|| self.start_load(id.to_owned())).clone()
        };
        load.await
    }

    /// Loads the recipe in a separate task, so that the load finishes even if all its callers go away.
    fn start_load(&self, id: String) -> Load {
        let store = self.clone();
        let task = tokio::spawn(async move {
            let result = store.first_recipe(&id).await.map(Arc::new);
            let mut state = store.recipes.0.lock();
            state.loading.remove(&id);
            result.inspect(|recipe| state.insert(&id, recipe.clone(), LIMIT))
        });
        task.unwrap_or_else(|error| Err(Error::host(error))).boxed().shared()
    }

    async fn first_recipe(&self, id: &str) -> Result<Recipe> {
        let object = recipe::object(id)?;
        match self.fetch_recipe(&object, id).await? {
            Some(recipe) => Ok(recipe),
            None => self.spare_recipes(id).await?.pop().ok_or(Error::Missing { object }),
        }
    }

    pub(crate) async fn spare_recipes(&self, id: &str) -> Result<Vec<Recipe>> {
        let mut recipes = Vec::new();
        for entry in self.objects.list(&format!("{SPARES}/{id}")).await? {
            recipes.extend(self.fetch_recipe(&entry.name, id).await?);
        }
        Ok(recipes)
    }

    pub(crate) async fn fetch_recipe(&self, object: &str, id: &str) -> Result<Option<Recipe>> {
        let fetch =
            || async { self.objects.get(object).await?.map(|bytes| Recipe::decode(object, id, &bytes)).transpose() };
        match fetch().await {
            Err(Error::Corrupt { .. }) => fetch().await,
            result => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recipe_unused_for_longest_makes_room() {
        let recipe = Arc::new(Recipe { pieces: Vec::new() });
        let limit = 2 * recipe.memory();
        let mut state = State::default();
        for id in ["a", "b", "b"] {
            state.insert(id, recipe.clone(), limit);
        }
        state.get("a");
        state.insert("c", recipe, limit);
        assert_eq!(["a", "b", "c"].map(|id| state.get(id).is_some()), [true, false, true]);
        assert_eq!(state.bytes, limit);
    }
}
