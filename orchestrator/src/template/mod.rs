//! Templates: a name for a snapshot. Each folder in the images directory is one, and is built when the node starts.

mod build;
mod image;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

pub use self::build::Builder;
use self::image::Image;
use crate::error::{Error, Result};
use crate::manifest::Shape;
use crate::storage::Kept;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TemplateState {
    Building { step: String },
    Ready,
    Failed { cause: String },
}

/// Only a template that is ready has a snapshot.
type Entry = (TemplateState, Option<Arc<Kept>>);

pub struct Templates {
    layouts: BTreeMap<String, PathBuf>,
    states: RwLock<BTreeMap<String, Entry>>,
    /// Once it is done, for the conversions that it keeps.
    builder: OnceLock<Builder>,
}

impl Templates {
    /// Those that an earlier run built are ready at once.
    pub fn load(images_dir: &Path, builder: &mut Builder, shape: Shape) -> Result<Self> {
        let templates =
            Self { layouts: image::layouts(images_dir)?, states: RwLock::default(), builder: OnceLock::new() };
        for (name, layout) in &templates.layouts {
            match Image::open(layout).map(|image| builder.cached(&image, shape)).transpose() {
                Some(outcome) => templates.finish(name, outcome),
                None => templates.set(name, TemplateState::Building { step: "waiting".to_owned() }, None),
            }
        }
        Ok(templates)
    }

    /// Builds the others, one at a time.
    pub async fn build(&self, mut builder: Builder, shape: Shape) {
        for (name, state) in self.states() {
            if let TemplateState::Building { .. } = state {
                let progress = |step: String| {
                    tracing::info!("template {name}: {step}");
                    self.set(&name, TemplateState::Building { step }, None);
                };
                let built = async { builder.build(&Image::open(&self.layouts[&name])?, shape, progress).await };
                self.finish(&name, built.await);
            }
        }
        // What a failed template needs is not known, and may be just what would be deleted.
        if self.states().values().all(|state| *state == TemplateState::Ready)
            && let Err(error) = builder.collect_garbage().await
        {
            tracing::warn!("cannot delete the data of old templates: {error}");
        }
        let _ = self.builder.set(builder);
    }

    pub fn has(&self, name: &str) -> bool {
        self.layouts.contains_key(name)
    }

    pub fn states(&self) -> BTreeMap<String, TemplateState> {
        self.states.read().iter().map(|(name, (state, _))| (name.clone(), state.clone())).collect()
    }

    pub fn snapshot(&self, name: &str) -> Result<Arc<Kept>> {
        let states = self.states.read();
        let name = name.to_owned();
        match states.get(&name).cloned() {
            Some((_, Some(snapshot))) => Ok(snapshot),
            Some((TemplateState::Building { step }, _)) => Err(Error::TemplateBuilding { name, step }),
            Some((TemplateState::Failed { cause }, _)) => Err(Error::TemplateFailed { name, cause }),
            _ => Err(Error::UnknownTemplate { name, known: states.keys().cloned().collect::<Vec<_>>().join(", ") }),
        }
    }

    fn finish(&self, name: &str, outcome: Result<Arc<Kept>>) {
        match outcome {
            Ok(snapshot) => {
                tracing::info!("template {name}: ready");
                self.set(name, TemplateState::Ready, Some(snapshot));
            }
            Err(error) => {
                tracing::error!("template {name}: {error}");
                self.set(name, TemplateState::Failed { cause: error.to_string() }, None);
            }
        }
    }

    fn set(&self, name: &str, state: TemplateState, snapshot: Option<Arc<Kept>>) {
        self.states.write().insert(name.to_owned(), (state, snapshot));
    }
}
