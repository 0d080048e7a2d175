//! Templates. One is a name with builds, each a snapshot, and tags that point at builds. All of that is in the shared records.

mod bases;
mod build;
mod built_in;
mod dockerfile;
mod download;
mod files;
mod jobs;
mod names;
mod push;
mod recipe;
mod remake;
mod reservations;
mod start;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aenv_service::tasks::run_to_completion;
use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub(crate) use self::build::OfCreate;
pub use self::build::{
    Action, BuildLog, BuildStep, Builder, CACHE, CopyStep, Disk, Level, LogEntry, Origin as CopyOrigin, Phase,
    Progress, RunStep, Startup,
};
pub use self::built_in::TemplateState;
pub use self::dockerfile::FromDockerfile;
pub use self::files::Files;
use self::jobs::Job;
pub use self::jobs::{BuildReport, BuildStatus, NewBuild};
use self::names::{DEFAULT_TAG, Name, build_key, folder, ids_for, tag_key};
pub use self::names::{check_name, likely_template_id, template_id};
pub use self::push::Pushed;
pub use self::recipe::{Base, BuildUser, Recipe};
pub use self::start::{NewDrive, Sizes};
use crate::capacity::Admission;
use crate::catalog::Catalog;
use crate::concurrency::SingleFlight;
use crate::model::{Error, Manifest, NodeId, Result, TEMPLATES, Team, TemplateError, VmSize};
use crate::storage::{Lineage, ManifestRef, PutOptions, SharedRecord, SharedRecords};

/// How long a node may go on using a tag or a name that another has moved.
pub(crate) const NAME_TRUSTED_FOR: Duration = Duration::from_secs(2);
const BUILD_TRUSTED_FOR: Duration = Duration::from_secs(60);

/// A build that has succeeded.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Build {
    id: String,
    #[serde(default = "Team::of_old_record")]
    team: Team,
    name: String,
    created_at: Timestamp,
    finished_at: Timestamp,
    #[serde(rename = "shape")]
    size: VmSize,
    startup: Startup,
    /// The disk that its guest was started on: how many of the snapshot's layers that is, its size, and its data.
    base_layers: usize,
    base_mib: u32,
    base_bytes: u64,
    /// The node in whose images folder it is.
    folder_of: Option<NodeId>,
    /// The first release noted none.
    #[serde(default)]
    maker: Option<remake::Maker>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tag {
    pub build: String,
    pub created_at: Timestamp,
}

#[derive(Deserialize)]
#[serde(untagged)]
#[allow(clippy::large_enum_variant, reason = "it is taken apart as soon as it is read")]
enum Record {
    Build(Build),
    Tag(Tag),
}

/// A build with its snapshot.
#[derive(Clone)]
pub(crate) struct Built {
    build: Build,
    pub manifest_ref: ManifestRef,
}

#[derive(Debug, Clone)]
pub struct BuildInfo {
    pub id: String,
    pub status: BuildStatus,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub size: VmSize,
}

#[derive(Debug, Clone)]
pub struct TemplateInfo {
    pub id: String,
    pub team: Team,
    pub name: String,
    /// It comes from this node's images folder.
    pub built_in: bool,
    /// Oldest first, and never none.
    pub builds: Vec<BuildInfo>,
    pub tags: BTreeMap<String, Tag>,
}

impl TemplateInfo {
    fn scoped_id(&self) -> String {
        self.team.scope(&self.id)
    }

    pub fn default_build(&self) -> Option<&BuildInfo> {
        self.builds.iter().find(|build| self.tags.get(DEFAULT_TAG).is_some_and(|tag| tag.build == build.id))
    }
}

/// A node's view of all templates, and its builds.
pub struct TemplateService {
    pub files: Files,
    builder: Builder,
    records: Arc<SharedRecords>,
    catalog: Catalog,
    admission: Arc<Admission>,
    lineage: Arc<Lineage>,
    step_limit: Duration,
    build_user: BuildUser,
    built_in: RwLock<BTreeMap<String, built_in::Slot>>,
    jobs: Mutex<HashMap<String, Arc<Job>>>,
    /// Snapshots that creates wait for.
    starts: SingleFlight<ManifestRef>,
    remakes: remake::Remakes,
    reservations: reservations::Reservations,
    /// Held while records are deleted, so that a new snapshot for a build cannot bring it back.
    deleting: Arc<tokio::sync::Mutex<()>>,
}

impl TemplateService {
    pub(crate) async fn open(
        builder: Builder,
        catalog: Catalog,
        admission: Arc<Admission>,
        lineage: Arc<Lineage>,
        files: Files,
        step_limit: Duration,
        build_user: BuildUser,
    ) -> Result<Arc<Self>> {
        let jobs = Job::load_all(&catalog).await?.into();
        let (built_in, starts, remakes, reservations, deleting) = Default::default();
        Ok(Arc::new(Self {
            files,
            records: builder.records.clone(),
            builder,
            admission,
            lineage,
            catalog,
            step_limit,
            build_user,
            built_in,
            jobs,
            starts,
            remakes,
            reservations,
            deleting,
        }))
    }

    pub(crate) fn default_size(&self) -> VmSize {
        self.builder.size
    }

    /// Its own and those of the images folder, in no order.
    pub async fn list(&self, team: &Team) -> Result<Vec<TemplateInfo>> {
        let all = self.gather(self.records.list(TEMPLATES).await?).into_values();
        Ok(all.filter(|template| template.team == *team || template.built_in).collect())
    }

    pub async fn template(&self, team: &Team, id_or_name: &str) -> Result<TemplateInfo> {
        for id in self.scoped_ids(team, id_or_name) {
            if let Some(template) = self.gather(self.records.list(&folder(&id)).await?).remove(&id) {
                return Ok(template);
            }
        }
        Err(TemplateError::NotFound { name: id_or_name.to_owned() }.into())
    }

    /// The template's id, if a sandbox can start from `name:tag` or, for a name alone, from any of its tags.
    pub async fn ready(&self, team: &Team, name: &str) -> Result<String> {
        match self.find(team, name).await? {
            Some(built) => Ok(template_id(&built.build.name)),
            None => {
                let tagged = Some(self.template(team, name).await?).filter(|template| !template.tags.is_empty());
                tagged
                    .map(|template| template.id)
                    .ok_or_else(|| TemplateError::NotFound { name: name.to_owned() }.into())
            }
        }
    }

    /// Points these tags at the build that `target` names, and returns its id.
    pub async fn tag(&self, team: &Team, target: &str, tags: &[String]) -> Result<String> {
        let build = self.require(team, target).await?.build;
        let tags = self.checked_tags(team, &build.name, tags)?;
        self.require_no_snapshot(team, &build.name, &tags).await?;
        self.settle(&self.put_tags(&build, &tags).await?).await;
        Ok(build.id)
    }

    pub async fn untag(&self, team: &Team, name: &str, tags: &[String]) -> Result<()> {
        let template = self.template(team, name).await?;
        let keys: Vec<_> = self
            .checked_tags(team, &template.name, tags)?
            .iter()
            .map(|tag| tag_key(&template.scoped_id(), tag))
            .collect();
        self.delete_all(keys).await
    }

    /// A template with all its builds, or one `name:tag`. Harms nothing that was made from them.
    pub async fn delete(&self, team: &Team, given: &str) -> Result<()> {
        let unknown = || TemplateError::NotFound { name: given.to_owned() }.into();
        let Name { base, tag } = Name::parse(given).map_err(|_| unknown())?;
        let template = self.template(team, base).await?;
        match tag {
            Some(tag) if template.tags.contains_key(tag) => return self.untag(team, base, &[tag.to_owned()]).await,
            Some(_) => return Err(unknown()),
            None if template.built_in => return Err(TemplateError::BuiltIn(template.name).into()),
            None => self.cancel_jobs(team, &template.name).await?,
        }
        // Tags first, so that none points at a build that has gone.
        let records = self.records.list_whole::<IgnoredAny>(&folder(&template.scoped_id())).await?;
        self.delete_all(records.into_keys().rev().collect()).await
    }

    /// Says whether the template exists, as far as this node knows without asking the store.
    pub(crate) fn has(&self, team: &Team, name: &str) -> bool {
        let base = name.split_once(':').map_or(name, |(base, _)| base);
        self.is_built_in(base)
            || self.scoped_ids(team, base).iter().any(|id| !self.records.local_keys(&folder(id)).is_empty())
    }

    /// Where the records of a name or an id may be. Those of the images folder are the operator's, and open to all.
    fn scoped_ids(&self, team: &Team, given: &str) -> Vec<String> {
        let shared = |id: &String| self.built_in.read().keys().any(|name| template_id(name) == *id);
        ids_for(given)
            .into_iter()
            .map(|id| if team.is_operator() || shared(&id) { id } else { team.scope(&id) })
            .collect()
    }

    /// Finds a build by its template's name or id, which a tag or a build's id may follow.
    pub(crate) async fn find(&self, team: &Team, given: &str) -> Result<Option<Built>> {
        let Ok(Name { base, tag }) = Name::parse(given) else { return Ok(None) };
        let tag = tag.unwrap_or(DEFAULT_TAG);
        if tag == DEFAULT_TAG
            && let Some(built) = self.find_built_in(base)?
        {
            return Ok(Some(built));
        }
        for id in self.scoped_ids(team, base) {
            let build = match names::is_build_id(tag) {
                true => Some(tag.to_owned()),
                false => {
                    self.records.get::<Tag>(&tag_key(&id, tag), NAME_TRUSTED_FOR).await?.map(|tag| tag.value.build)
                }
            };
            if let Some(build) = build
                && let Some(SharedRecord { value: build, manifest_ref: Some(manifest_ref), .. }) =
                    self.records.get(&build_key(&id, &build), BUILD_TRUSTED_FOR).await?
            {
                return Ok(Some(Built { build, manifest_ref }));
            }
        }
        Ok(None)
    }

    pub(crate) async fn require(&self, team: &Team, name: &str) -> Result<Built> {
        match self.find(team, name).await? {
            Some(built) => Ok(built),
            None => Err(self.unknown(team, name).await),
        }
    }

    /// Says what is missing of a name that was not found.
    async fn unknown(&self, team: &Team, given: &str) -> Error {
        let name = given.to_owned();
        match self.template(team, given.split_once(':').map_or(given, |(base, _)| base)).await {
            Ok(template) if !template.tags.is_empty() => {
                TemplateError::TagNotFound { name, tags: Vec::from_iter(template.tags.into_keys()).join(", ") }.into()
            }
            _ => TemplateError::NotFound { name }.into(),
        }
    }

    fn base_disk(&self, Built { build, manifest_ref }: &Built) -> Result<Disk> {
        let snapshot = manifest_ref.intact_manifest()?;
        let disk_layers = snapshot.disk_layers.iter().take(build.base_layers).cloned().collect();
        let outline = Manifest::new(VmSize { disk_mib: build.base_mib, ..build.size }, snapshot.image.clone());
        let manifest_ref = self.builder.context.storage.keep(Manifest { disk_layers, ..outline });
        self.builder.context.storage.mark_as_template(&manifest_ref);
        Ok(Disk { manifest_ref, data_bytes: build.base_bytes })
    }

    /// Makes templates of these records and of this node's builds. The keys are the templates' scoped ids.
    fn gather(&self, records: BTreeMap<String, Record>) -> HashMap<String, TemplateInfo> {
        let mut templates: HashMap<String, TemplateInfo> = HashMap::new();
        let mut tags: HashMap<String, BTreeMap<String, Tag>> = HashMap::new();
        let mut builds = self.job_infos();
        for (key, record) in records {
            match (record, names::parts_of(&key)) {
                (Record::Tag(tag), Some((id, name))) => {
                    drop(tags.entry(id.to_owned()).or_default().insert(name.to_owned(), tag))
                }
                (Record::Build(build), _) if !builds.contains_key(&build.id) => {
                    drop(builds.insert(build.id.clone(), (build.team.clone(), build.name.clone(), build.info())))
                }
                _ => {}
            }
        }
        for (team, name, build) in builds.into_values() {
            let id = template_id(&name);
            let template = templates.entry(team.scope(&id)).or_insert_with_key(|scoped_id| TemplateInfo {
                built_in: team.is_operator() && self.is_built_in(&name),
                tags: tags.remove(scoped_id).unwrap_or_default(),
                builds: Vec::new(),
                id,
                team,
                name,
            });
            template.builds.push(build);
        }
        templates.values_mut().for_each(|template| template.builds.sort_by_key(|build| build.created_at));
        templates
    }

    /// The default tag of a template from the images folder follows that folder, and its others are the operator's.
    fn checked_tags(&self, team: &Team, name: &str, tags: &[String]) -> Result<Vec<String>> {
        let tags = names::checked_tags(name, tags)?;
        if self.is_built_in(name) && (!team.is_operator() || tags.iter().any(|tag| tag == DEFAULT_TAG)) {
            return Err(TemplateError::BuiltIn(name.to_owned()).into());
        }
        Ok(tags)
    }

    async fn put_build(&self, Built { build, manifest_ref }: &Built) -> Result<String> {
        let key = build_key(&build.scoped_id(), &build.id);
        self.records
            .put(&key, build, PutOptions { manifest_ref: Some(manifest_ref.clone()), ..PutOptions::default() })
            .await
            .map(|()| key)
    }

    async fn put_tags(&self, build: &Build, tags: &[String]) -> Result<Vec<String>> {
        let id = build.scoped_id();
        let keys: Vec<String> = tags.iter().map(|tag| tag_key(&id, tag)).collect();
        for key in &keys {
            let tag = Tag { build: build.id.clone(), created_at: Timestamp::now() };
            self.records
                .put(key, &tag, PutOptions { after: Some(build_key(&id, &build.id)), ..PutOptions::default() })
                .await?;
        }
        self.catalog.sync().await.map(|()| keys)
    }

    async fn delete_all(&self, keys: Vec<String>) -> Result<()> {
        let (records, deleting) = (self.records.clone(), self.deleting.clone());
        let delete = async move {
            let _deleting = deleting.lock().await;
            for key in &keys {
                records.delete(key).await?;
            }
            Ok::<_, Error>(keys)
        };
        self.settle(&run_to_completion(delete).await?).await;
        Ok(())
    }

    async fn settle(&self, keys: &[String]) {
        join_all(keys.iter().map(|key| self.records.settle(key))).await;
    }
}

impl Build {
    /// Returns the scoped id of the build's template.
    fn scoped_id(&self) -> String {
        self.team.scope(&template_id(&self.name))
    }

    fn info(&self) -> BuildInfo {
        let Self { id, created_at, finished_at: updated_at, size, .. } = self.clone();
        BuildInfo { id, status: BuildStatus::Ready, created_at, updated_at, size }
    }
}

impl Built {
    pub fn name(&self) -> &str {
        &self.build.name
    }
}

#[test]
fn a_stored_build_keeps_its_fields() {
    crate::model::samples::assert_round_trip::<Build>(&serde_json::json!({
        "id": "a", "team": "b", "name": "c", "folder_of": null,
        "created_at": "2026-12-29T00:00:00Z", "finished_at": "2026-12-29T00:00:01Z",
        "shape": {"cpu_count": 1, "memory_mib": 2, "disk_mib": 3},
        "startup": {"start": "d", "ready": null},
        "base_layers": 4, "base_mib": 5, "base_bytes": 6,
    }));
}
