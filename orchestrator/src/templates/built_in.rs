//! The templates of the images folder. Each folder in it is one, and is built when the node starts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_oci::Image;
use aenv_service::tasks::run_blocking;
use futures_util::future::join_all;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::bases::runnable;
use super::build::{BuildLog, BuildWorker, Mounted, Plan, Source, Startup, settings_of};
use super::names::{DEFAULT_TAG, folder, parts_of, tag_key};
use super::{Build, Built, Record, TemplateService, template_id};
use crate::model::{Error, Manifest, Result, TEMPLATES, Team, TemplateError, VmSize};
use crate::storage::{Durability, SharedRecord};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TemplateState {
    Building { step: String },
    Ready,
    Failed { cause: String },
}

pub(super) enum Slot {
    Building(Arc<BuildLog>),
    Ready(Box<Built>),
    Failed(String),
}

impl Slot {
    fn state(&self) -> TemplateState {
        match self {
            Self::Building(build_log) => {
                TemplateState::Building { step: build_log.last_message().unwrap_or("waiting".to_owned()) }
            }
            Self::Ready(_) => TemplateState::Ready,
            Self::Failed(cause) => TemplateState::Failed { cause: cause.clone() },
        }
    }
}

/// The folders in `dir`, by name. Hidden ones are still being written.
fn layouts(dir: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let entries = std::fs::read_dir(dir).map_err(|source| Error::Folder { path: dir.to_owned(), source })?;
    let named = entries.flatten().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    Ok(named.filter(|(name, path)| !name.starts_with('.') && path.is_dir()).collect())
}

impl TemplateService {
    /// Enters them all as building. The result builds them, and then brings the other templates up to date.
    pub(crate) fn load_built_in(self: &Arc<Self>, images_dir: &Path) -> Result<impl Future<Output = ()> + use<>> {
        let build = |(name, layout): (String, PathBuf)| {
            let (templates, build_log) = (self.clone(), Arc::new(BuildLog::default()));
            self.built_in.write().insert(name.clone(), Slot::Building(build_log.clone()));
            async move {
                let slot = match templates.build_folder(&name, layout, build_log).await {
                    Ok(built) => Slot::Ready(built.into()),
                    Err(error) => Slot::Failed(error.to_string()),
                };
                match &slot {
                    Slot::Failed(cause) => tracing::error!("template {name}: {cause}"),
                    _ => tracing::info!("template {name}: ready"),
                }
                templates.built_in.write().insert(name, slot);
            }
        };
        let (builds, templates) = (layouts(images_dir)?.into_iter().map(build).collect::<Vec<_>>(), self.clone());
        Ok(async move {
            join_all(builds).await;
            if let Err(error) = templates.delete_outdated().await {
                tracing::warn!("cannot delete old templates: {error}");
            }
            templates.remake_outdated().await;
        })
    }

    pub fn built_in_states(&self) -> BTreeMap<String, TemplateState> {
        self.built_in.read().iter().map(|(name, slot)| (name.clone(), slot.state())).collect()
    }

    pub(crate) fn is_built_in(&self, name: &str) -> bool {
        self.built_in.read().contains_key(name)
    }

    pub(super) fn find_built_in(&self, id_or_name: &str) -> Result<Option<Built>> {
        let slots = self.built_in.read();
        let by_id = || slots.iter().find(|(name, _)| template_id(name) == id_or_name);
        let Some((name, slot)) = slots.get_key_value(id_or_name).or_else(by_id) else { return Ok(None) };
        match (slot, slot.state()) {
            (Slot::Ready(built), _) => Ok(Some(Built::clone(built))),
            (_, TemplateState::Building { step }) => {
                // The former build serves until the next one is ready, as for any template.
                let former = self.local_build(&tag_key(&template_id(name), DEFAULT_TAG));
                let former = former.filter(|former| former.manifest_ref.durability() != Durability::Lost);
                former.map(Some).ok_or_else(|| TemplateError::Building { name: name.clone(), step }.into())
            }
            (_, TemplateState::Failed { cause }) => {
                Err(TemplateError::BuildFailed { name: name.clone(), cause }.into())
            }
            _ => Ok(None),
        }
    }

    async fn build_folder(&self, name: &str, layout: PathBuf, build_log: Arc<BuildLog>) -> Result<Built> {
        super::check_name(name)?;
        let (created_at, builder) = (Timestamp::now(), &self.builder);
        let image = run_blocking(move || Image::open(&layout, None)).await?;
        let settings = runnable(settings_of(&image.config))?;
        let mut worker = BuildWorker::new(builder, &builder.creates, Team::Operator, self.step_limit);
        worker.build_log = build_log;
        let disk = worker.convert(&image, Source::ImagesFolder, Mounted::AsRoot, None).await?;
        let size = VmSize { disk_mib: disk.size_for(None, builder.size.disk_mib)?, ..builder.size };
        let outline = Manifest { disk_layers: disk.layers(), ..Manifest::new(size, settings) };
        let manifest_ref = worker.snapshot(&Plan::new(outline), false).await?;
        builder.context.storage.persist(&manifest_ref).await?;

        // The same snapshot is the same build, at every start and on every node.
        let hash = Sha256::digest(serde_json::to_vec(&(name, &manifest_ref.manifest().memory))?);
        let id = uuid::Builder::from_random_bytes(std::array::from_fn(|index| hash[index])).into_uuid().to_string();
        let folder_of = Some(builder.context.remote.node.clone());
        let build = Build {
            folder_of,
            maker: self.maker(),
            ..Build::new(id, name.to_owned(), created_at, size, Startup::default(), &disk)
        };
        let built = Built { build, manifest_ref };
        let tag = self.records.local::<super::Tag>(&tag_key(&template_id(name), DEFAULT_TAG))?;
        if tag.is_none_or(|tag| tag.value.build != built.build.id) {
            self.put_build(&built).await?;
            self.put_tags(&built.build, &[DEFAULT_TAG.to_owned()]).await?;
        }
        Ok(built)
    }

    /// Deletes the builds from this node's image folder that are replaced and untagged, or whose image has gone.
    async fn delete_outdated(&self) -> Result<()> {
        let (mut tags, mut builds) = (Vec::new(), Vec::new());
        let from_a_folder = |key: &&String| {
            matches!(
                self.records.local(key),
                Ok(Some(SharedRecord { value: Record::Build(Build { folder_of: Some(_), .. }), .. }))
            )
        };
        let keys = self.records.local_keys(TEMPLATES);
        let folders: BTreeSet<String> =
            keys.iter().filter(from_a_folder).filter_map(|key| Some(folder(parts_of(key)?.0))).collect();
        let mut records = BTreeMap::new();
        for folder in folders {
            records.append(&mut self.records.list_whole(&folder).await?);
        }
        for (key, record) in records {
            match record {
                Record::Tag(tag) => tags.push((key, tag.build)),
                Record::Build(build) if build.folder_of.as_ref() == Some(&self.builder.context.remote.node) => {
                    builds.push((key, build))
                }
                _ => {}
            }
        }
        for (key, build) in builds {
            let its_tags: Vec<&String> = tags.iter().filter(|(_, id)| *id == build.id).map(|(key, _)| key).collect();
            if its_tags.is_empty() || !self.is_built_in(&build.name) {
                self.delete_all(its_tags.into_iter().cloned().chain([key]).collect()).await?;
            }
        }
        Ok(())
    }
}
