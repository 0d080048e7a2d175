//! This node's builds: asked for, started, watched and forgotten.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aenv_service::tasks::{catch_panic, spawn_background};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::build::{BuildLog, Level};
use super::names::{DEFAULT_TAG, Name, build_key, ids_for};
use super::{BuildInfo, Recipe, Sizes, TemplateService, template_id};
use crate::catalog::{Catalog, Table};
use crate::model::{CapacityError, Error, Result, SnapshotError, Team, TemplateError};
use crate::storage::{CheckpointInfo, PublishState};

const MAX_UNFINISHED: usize = 4096;
/// Beyond so many, builds that are not under way are forgotten an hour after their last change, and their logs too.
const REMEMBERED: usize = 64;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildStatus {
    /// The build is waiting for its recipe.
    Waiting,
    Building,
    Ready,
    Failed {
        step: String,
        message: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewBuild {
    #[serde(default = "Team::of_old_record")]
    pub team: Team,
    /// The template's name, which may include a tag.
    pub name: String,
    pub tags: Vec<String>,
    pub sizes: Sizes,
    /// The disk grows until about this much is free after the steps.
    pub min_free_mib: Option<u32>,
}

pub struct BuildReport {
    pub template_id: String,
    pub status: BuildStatus,
    pub build_log: Arc<BuildLog>,
    pub in_store: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    pub id: String,
    /// Its name has no tag.
    pub request: NewBuild,
    pub created_at: Timestamp,
    updated_at: Timestamp,
    status: BuildStatus,
}

pub(super) struct Job {
    row: Mutex<Row>,
    pub build_log: Arc<BuildLog>,
    pub cancel: CancellationToken,
}

impl BuildStatus {
    fn is_unfinished(&self) -> bool {
        matches!(self, Self::Waiting | Self::Building)
    }
}

impl Job {
    pub async fn load_all(catalog: &Catalog) -> Result<HashMap<String, Arc<Self>>> {
        let load = |(id, mut row): (String, Row)| {
            if row.status == BuildStatus::Building {
                let message = "the server was restarted; build again, and the finished steps come from the cache";
                row.status = BuildStatus::Failed { step: "base".to_owned(), message: message.to_owned() };
            }
            (id, Self::new(row))
        };
        Ok(catalog.all::<_, Vec<_>>(Table::Jobs).await?.into_iter().map(load).collect())
    }

    fn new(row: Row) -> Arc<Self> {
        Arc::new(Self { row: row.into(), build_log: Arc::default(), cancel: CancellationToken::new() })
    }

    pub fn row(&self) -> Row {
        self.row.lock().clone()
    }

    fn set(&self, status: BuildStatus) -> Row {
        let mut row = self.row.lock();
        (row.status, row.updated_at) = (status, Timestamp::now());
        row.clone()
    }
}

impl TemplateService {
    /// Returns the build's id, and the request with the tags that it will give.
    pub async fn request_build(&self, request: NewBuild) -> Result<(String, NewBuild)> {
        let base = |name: &str| name.split(':').next().map(str::to_owned);
        let is_it = |info: &CheckpointInfo| {
            [Some(info.checkpoint.id.as_str()), info.name.as_deref()]
                .into_iter()
                .flatten()
                .any(|name| base(name) == base(&request.name))
        };
        let team = &request.team;
        self.admission.check_size(team, request.sizes.cpu_count, request.sizes.memory_mib)?;
        if self.lineage.checkpoints().iter().filter(|info| info.checkpoint.team == *team).any(is_it) {
            return Err(SnapshotError::NameTaken(request.name).into());
        }
        let existing = || async {
            let mut own = self.list(team).await?;
            own.retain(|template| !template.built_in);
            // Another build of a template needs no room.
            let is_new = own.iter().all(|template| Some(&template.name) != base(&request.name).as_ref());
            Ok(if is_new { own.len() } else { 0 })
        };
        let most = self.admission.quota(team).templates;
        let _reserved = self.admission.reservations.reserve(team, "templates", most, existing).await?;
        self.enter_build(request).await
    }

    async fn enter_build(&self, mut request: NewBuild) -> Result<(String, NewBuild)> {
        let Name { base, tag } = Name::parse(&request.name)?;
        let mut tags: Vec<String> = tag.map(str::to_owned).into_iter().chain(request.tags.clone()).collect();
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.to_owned());
        }
        (request.tags, request.name) = (self.checked_tags(&request.team, base, &tags)?, base.to_owned());
        request.sizes.check()?;
        if self.jobs.lock().values().filter(|job| job.row.lock().status.is_unfinished()).count() >= MAX_UNFINISHED {
            return Err(CapacityError::Busy(format!(
                "this node has {MAX_UNFINISHED} unfinished builds; try again later"
            ))
            .into());
        }
        let (id, now) = (uuid::Uuid::new_v4().to_string(), Timestamp::now());
        let row = Row {
            id: id.clone(),
            request: request.clone(),
            created_at: now,
            updated_at: now,
            status: BuildStatus::Waiting,
        };
        self.catalog.put(Table::Jobs, &id, &row).await?;
        self.jobs.lock().insert(id.clone(), Job::new(row));
        self.announce_builds(&request.team, &request.name).await;
        if let Err(taken) = self.require_no_snapshot(&request.team, &request.name, &request.tags).await {
            return self.forget_job(&id).await.and(Err(taken));
        }
        Ok((id, request))
    }

    /// Returns at once. Starting a build again changes nothing, as clients repeat this call when its answer is lost.
    pub fn start_build(self: &Arc<Self>, team: &Team, template: &str, id: &str, mut recipe: Recipe) -> Result<()> {
        let job = self.job(team, template, id).ok_or_else(|| TemplateError::BuildNotFound(id.to_owned()))?;
        recipe.locate_files(team, template, &self.files)?;
        {
            let status = &mut job.row.lock().status;
            match status {
                BuildStatus::Waiting => *status = BuildStatus::Building,
                BuildStatus::Building => return Ok(()),
                _ => return Err(TemplateError::BuildStarted(id.to_owned()).into()),
            }
        }
        let (templates, id) = (self.clone(), id.to_owned());
        spawn_background("a build", async move {
            let (worker, running) = (templates.clone(), job.clone());
            let work = catch_panic(async move {
                let row = running.row();
                worker.catalog.put(Table::Jobs, &row.id, &row).await?;
                worker.follow(&running, recipe).await
            });
            let recorded = match work.await.unwrap_or_else(|panic| Err(Error::Panicked(panic))) {
                Err(error) if !job.cancel.is_cancelled() => {
                    let message = error.to_string();
                    // The output that the rest of it repeats is in the log already.
                    job.build_log.log(Level::Error, message.split("; its output").next().unwrap_or_default());
                    tracing::info!("build {id} failed at step {}: {}", job.build_log.step(), error.for_log());
                    let row = job.set(BuildStatus::Failed { step: job.build_log.step(), message });
                    templates.catalog.put(Table::Jobs, &id, &row).await
                }
                _ => {
                    job.set(BuildStatus::Ready);
                    templates.catalog.delete(Table::Jobs, &id).await
                }
            };
            recorded.unwrap_or_else(|error| tracing::warn!("the record of build {id} is behind: {error}"));
            let NewBuild { team, name, .. } = job.row().request;
            templates.announce_builds(&team, &name).await;
        });
        Ok(())
    }

    /// The teams and ids of the templates that this node has a build's status and log of.
    pub fn recent_builds(&self) -> Vec<(Team, String)> {
        self.rows().into_iter().map(|row| (row.request.team, template_id(&row.request.name))).collect()
    }

    /// Only the node that ran a build has its log.
    pub async fn build_report(&self, team: &Team, template: &str, id: &str) -> Result<BuildReport> {
        let (owner, name, status, build_log) = match self.job(team, template, id) {
            Some(job) => (team.clone(), job.row().request.name, job.row().status, job.build_log.clone()),
            None => match self.find(team, &format!("{template}:{id}")).await?.filter(|built| built.build.id == id) {
                Some(built) => (built.build.team, built.build.name, BuildStatus::Ready, Arc::default()),
                None => return Err(TemplateError::BuildNotFound(id.to_owned()).into()),
            },
        };
        let template_id = template_id(&name);
        let in_store =
            self.records.publish_state(&build_key(&owner.scope(&template_id), id)) == Some(PublishState::Sent);
        Ok(BuildReport { template_id, status, build_log, in_store })
    }

    /// Whether this node has an unfinished build of the template with that name or id.
    pub(super) fn is_building(&self, team: &Team, template: &str) -> bool {
        let ids = ids_for(template);
        self.jobs.lock().values().any(|job| {
            let Row { status, request, .. } = &*job.row.lock();
            status.is_unfinished() && request.team == *team && ids.contains(&template_id(&request.name))
        })
    }

    /// Forgets old builds, and reminds other nodes of the unfinished ones.
    pub(crate) async fn forget_old_jobs(&self) -> Result<()> {
        let mut rows = self.rows();
        let unfinished = rows.iter().filter(|row| row.status.is_unfinished());
        let names: HashSet<_> = unfinished.map(|row| (row.request.team.clone(), row.request.name.clone())).collect();
        for (team, name) in names {
            self.announce_builds(&team, &name).await;
        }
        rows.retain(|row| row.status != BuildStatus::Building);
        rows.sort_by_key(|row| std::cmp::Reverse(row.updated_at));
        for row in rows.iter().skip(REMEMBERED).filter(|row| Timestamp::now().duration_since(row.updated_at) > KEPT_FOR)
        {
            self.forget_job(&row.id).await?;
        }
        Ok(())
    }

    /// Returns the builds that are not in the shared records, by id, each with its team and its template's name.
    pub(super) fn job_infos(&self) -> HashMap<String, (Team, String, BuildInfo)> {
        let info = |Row { id, request, created_at, updated_at, status }| {
            let size = request.sizes.over(self.builder.size);
            (id.clone(), (request.team, request.name, BuildInfo { id, status, created_at, updated_at, size }))
        };
        self.rows().into_iter().filter(|row| row.status != BuildStatus::Ready).map(info).collect()
    }

    pub(super) async fn cancel_jobs(&self, team: &Team, name: &str) -> Result<()> {
        for row in self.rows().iter().filter(|row| row.request.team == *team && row.request.name == name) {
            self.forget_job(&row.id).await?;
        }
        Ok(())
    }

    async fn forget_job(&self, id: &str) -> Result<()> {
        self.catalog.delete(Table::Jobs, id).await?;
        let Some(job) = self.jobs.lock().remove(id) else { return Ok(()) };
        job.cancel.cancel();
        let Row { status, request, .. } = job.row();
        if status.is_unfinished() {
            self.announce_builds(&request.team, &request.name).await;
        }
        Ok(())
    }

    fn rows(&self) -> Vec<Row> {
        self.jobs.lock().values().map(|job| job.row()).collect()
    }

    fn job(&self, team: &Team, template: &str, id: &str) -> Option<Arc<Job>> {
        self.jobs
            .lock()
            .get(id)
            .filter(|job| job.row().request.team == *team)
            .filter(|job| ids_for(template).contains(&template_id(&job.row().request.name)))
            .cloned()
    }
}
