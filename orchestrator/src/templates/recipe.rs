//! What a build is made of, and making it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use aenv_oci::Fetched;
use jiff::Timestamp;

use super::bases::{Opened, Outer};
use super::build::{
    Action, BuildLog, BuildStep, BuildWorker, Disk, Heading, Level, Origin, Phase, Plan, Stage, Startup,
};
use super::dockerfile::{DockerfileBuild, FromDockerfile};
use super::jobs::{Job, Row};
use super::{Build, Built, Files, Sizes, TemplateService};
use crate::model::{Error, Result, Team, VmSize};
use crate::storage::ImageName;

const MAX_STEPS: usize = 1000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const GIB: u64 = 1 << 30;

#[derive(Clone)]
pub enum Base {
    Image(ImageName),
    /// Its disk as it was before its start command, its settings, and that command unless the recipe has its own.
    Template(String),
    /// An upload of `docker save` or an OCI archive, and which of its images is meant if it has several.
    Archive {
        files: String,
        image: Option<String>,
    },
    Dockerfile(Box<FromDockerfile>),
}

#[derive(Clone)]
pub struct Recipe {
    pub base: Base,
    pub steps: Vec<BuildStep>,
    /// The start command and the ready command.
    pub startup: Startup,
    /// Whether the image's entry point and health check apply. By default, only those that a template has kept do.
    pub entrypoint: Option<bool>,
    /// Take no step and no snapshot from the cache.
    pub force: bool,
    /// This time limit replaces the node's own.
    pub step_limit: Option<Duration>,
    archive: PathBuf,
    context: Option<Fetched>,
}

/// Who runs a build's steps until one says otherwise, and who owns what they copy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BuildUser {
    /// The base's user runs them in the base's working directory, and copies are root's.
    #[default]
    AsDocker,
    /// `user` runs them, at home unless the base is a template that says otherwise, and copies are the present user's.
    AsE2b,
}

impl Recipe {
    pub fn new(base: Base) -> Self {
        let (steps, startup, archive) = Default::default();
        Self { base, steps, startup, entrypoint: None, force: false, step_limit: None, archive, context: None }
    }

    /// Checks it, and finds its uploads.
    pub(super) fn locate_files(&mut self, team: &Team, template: &str, files: &Files) -> Result<()> {
        let open = |hash: &str, name| Ok::<_, Error>(Fetched::of_file(files.take(team, template, hash)?.0, name)?);
        let mut step_count = self.steps.len();
        match &self.base {
            Base::Archive { files: hash, .. } => self.archive = files.take(team, template, hash)?.1,
            Base::Dockerfile(recipe) => {
                recipe.require_secrets()?;
                step_count += recipe.file.outlined_steps().count();
                self.context = recipe.context.as_ref().map(|hash| open(hash, "the context".to_owned())).transpose()?;
            }
            Base::Image(_) | Base::Template(_) => {}
        }
        if step_count > MAX_STEPS {
            return Err(Error::Invalid { what: "a build", rule: "of at most 1,000 steps" });
        }
        let mut uploads = HashMap::<String, Fetched>::new();
        for step in &mut self.steps {
            let Action::Copy(copy) = &mut step.action else { continue };
            let Origin::Upload(hash) = copy.origin.clone() else { continue };
            let tar =
                uploads.remove(&hash).map_or_else(|| open(&hash, format!("the upload of {}", copy.source())), Ok)?;
            copy.origin = Origin::Tar(tar.clone());
            uploads.insert(hash, tar);
        }
        Ok(())
    }

    /// Returns what the template starts.
    fn startup_on(&self, Opened { config, inherited, .. }: &Opened, build_log: &BuildLog) -> Startup {
        let Startup { start, ready, .. } = if self.startup.has_commands() { &self.startup } else { inherited }.clone();
        let mut startup = match self.entrypoint.unwrap_or(matches!(self.base, Base::Template(_) | Base::Dockerfile(_)))
        {
            true => Startup { start, ready, ..Startup::of_image(config) },
            false => Startup { start, ready, ..Startup::default() },
        };
        if self.startup.start.is_some() && !std::mem::take(&mut startup.entrypoint).is_empty() {
            build_log.say("note: the start command takes the place of the image's entry point");
        }
        startup
    }
}

pub(super) fn give_copy_to_the_present_user(action: &mut Action, stage: &Stage) {
    if let Action::Copy(copy) = action
        && !copy.files.keep_owners
    {
        copy.files.owner.get_or_insert_with(|| stage.settings.user.clone().unwrap_or_else(|| "user".to_owned()));
    }
}

impl Build {
    pub(super) fn new(
        id: String,
        name: String,
        created_at: Timestamp,
        size: VmSize,
        startup: Startup,
        disk: &Disk,
    ) -> Self {
        let (base_layers, base_mib, base_bytes) = (disk.layers().len(), disk.size_mib(), disk.data_bytes);
        let finished_at = Timestamp::now();
        Self {
            id,
            team: Team::Operator,
            name,
            created_at,
            finished_at,
            size,
            startup,
            base_layers,
            base_mib,
            base_bytes,
            folder_of: None,
            maker: None,
        }
    }
}

impl TemplateService {
    async fn make_disk(&self, worker: &mut BuildWorker<'_>, recipe: &Recipe, sizes: Sizes) -> Result<Opened> {
        let (base, name) = match &recipe.base {
            Base::Image(name) => (Outer::Image(name), name.reference.to_string()),
            Base::Archive { image, .. } => (Outer::Archive(&recipe.archive, image.as_deref()), "an archive".to_owned()),
            Base::Template(name) => (Outer::Template(name), format!("template {name}")),
            Base::Dockerfile(from) => {
                let build = DockerfileBuild::new(self, worker, from, recipe.context.clone(), sizes).await?;
                return Box::pin(build.run(recipe.force)).await;
            }
        };
        worker.build_log.say(format!("[base] FROM {name}"));
        let mut opened = Box::pin(self.open_base(worker, base, sizes, recipe.steps.is_empty())).await?;
        for (number, BuildStep { mut action, force }) in (1..).zip(recipe.steps.iter().cloned()) {
            opened.stage.force |= force || recipe.force;
            if self.build_user == BuildUser::AsE2b {
                give_copy_to_the_present_user(&mut action, &opened.stage);
            }
            worker.build_log.begin(number);
            let heading = Heading { number, count: recipe.steps.len(), text: action.to_string(), line: None };
            worker.run_step(&mut opened.stage, &heading, action).await?;
        }
        Ok(opened)
    }

    pub(super) async fn follow(&self, job: &Job, recipe: Recipe) -> Result<()> {
        let (Row { id, request, created_at, .. }, build_log) = (job.row(), &job.build_log);
        let step_limit = recipe.step_limit.unwrap_or(self.step_limit);
        let mut worker = BuildWorker::new(&self.builder, &self.builder.builds, request.team.clone(), step_limit);
        (worker.build_log, worker.cancel) = (build_log.clone(), job.cancel.clone());
        let opened = self.make_disk(&mut worker, &recipe, request.sizes).await?;
        let (startup, mut stage) = (recipe.startup_on(&opened, build_log), opened.stage);
        worker.finish_steps(&mut stage).await?;
        stage.settings.volumes = opened.config.volumes;
        if let Some(free_mib) = request.min_free_mib {
            // Whole GiB, so that such templates still share a guest on standby.
            let needed = (stage.disk.data_bytes + (u64::from(free_mib) << 20)) / 9 * 10;
            stage.size.disk_mib = stage.size.disk_mib.max((needed.next_multiple_of(GIB) >> 20).min(1 << 20) as u32);
        }
        let plan = Plan::new(stage.outline()).starting(startup, &id);
        let manifest_ref = worker.snapshot(&plan, recipe.force).await?;
        self.builder.context.storage.persist(&manifest_ref).await?;

        // Another node may not have known of this build when it named a snapshot.
        self.require_no_stored_snapshot(&request.team, &request.name, &request.tags).await?;
        let build = Build {
            team: request.team,
            maker: self.maker(),
            ..Build::new(id, request.name, created_at, stage.size, plan.startup, &stage.disk)
        };
        let built = Built { build, manifest_ref };
        let key = self.put_build(&built).await?;
        let uploaded = job.cancel.run_until_cancelled(self.upload(&key, build_log)).await;
        if job.cancel.is_cancelled() {
            return self.records.delete(&key).await;
        }
        let tags = self.put_tags(&built.build, &request.tags).await?;
        match uploaded {
            Some(Err(error)) => {
                build_log.log(Level::Warn, format!("[finalize] Other nodes will get it later: {error}"))
            }
            _ => self.settle(&tags).await,
        }
        build_log.say("[finalize] Ready");
        Ok(())
    }

    async fn upload(&self, key: &str, build_log: &BuildLog) -> Result<()> {
        build_log.say("[finalize] Uploading to the store");
        let uploaded = || self.builder.context.remote.store.counters().uploaded_bytes;
        let (before, mut publishing) = (uploaded(), std::pin::pin!(self.records.publish(key)));
        loop {
            let outcome = tokio::time::timeout(PROGRESS_INTERVAL, &mut publishing).await;
            let bytes = uploaded() - before;
            match outcome {
                Ok(outcome) => return outcome.inspect(|()| build_log.report("store", Phase::Done, bytes, bytes)),
                Err(_) => build_log.report("store", Phase::Uploading, bytes, 0),
            }
        }
    }
}
