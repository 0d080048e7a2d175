//! What a build is made of, and making it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_oci::{Fetched, Image};
use aenv_proto::guest::ImageSettings;
use aenv_service::tasks::run_blocking;
use jiff::Timestamp;
use tempfile::NamedTempFile;

use super::build::{
    Action, BuildLog, BuildStep, BuildWorker, Disk, Level, Mounted, Phase, Plan, Source, Startup, Uploads, settings_of,
};
use super::jobs::{Job, Row};
use super::{Build, Built, Files, TemplateService};
use crate::model::{Error, Manifest, Result, Team, VmSize};
use crate::storage::ImageName;

const MAX_STEPS: usize = 1000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const GIB: u64 = 1 << 30;

#[derive(Debug, Clone)]
pub enum Base {
    Image(ImageName),
    /// Its disk as it was before its start command, its settings, and that command unless the recipe has its own.
    Template(String),
    /// An upload of `docker save` or an OCI archive, and which of its images is meant if it has several.
    Archive {
        files: String,
        image: Option<String>,
    },
}

#[derive(Debug, Clone)]
pub struct Recipe {
    pub base: Base,
    pub steps: Vec<BuildStep>,
    pub startup: Startup,
    /// Take no step and no snapshot from the cache.
    pub force: bool,
    /// This time limit replaces the node's own.
    pub step_limit: Option<Duration>,
    uploads: Uploads,
    archive: PathBuf,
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
        let (steps, startup, uploads, archive) = Default::default();
        Self { base, steps, startup, force: false, step_limit: None, uploads, archive }
    }

    /// Checks it, and finds its uploads.
    pub(super) fn locate_files(&mut self, team: &Team, template: &str, files: &Files) -> Result<()> {
        if self.steps.len() > MAX_STEPS {
            return Err(Error::Invalid { what: "a build", rule: "of at most 1,000 steps" });
        }
        if let Base::Archive { files: hash, .. } = &self.base {
            self.archive = files.take(team, template, hash)?.1;
        }
        for step in &self.steps {
            if let Action::Copy(copy) = &step.action
                && !self.uploads.contains_key(&copy.files)
            {
                let (file, _) = files.take(team, template, &copy.files)?;
                self.uploads
                    .insert(copy.files.clone(), Fetched::of_file(file, format!("the upload of {}", copy.source))?);
            }
        }
        Ok(())
    }
}

/// Returns the settings that `docker exec` would use for the image.
pub(super) fn docker_settings(image: &Image) -> ImageSettings {
    let mut settings = settings_of(&image.config);
    settings.user.get_or_insert_with(|| "root".to_owned());
    settings.workdir.get_or_insert_with(|| "/".to_owned());
    settings
}

/// Refuses the settings of an image that Docker would not start.
pub(super) fn runnable(settings: ImageSettings) -> Result<ImageSettings> {
    if settings.workdir.as_ref().is_some_and(|workdir| !workdir.starts_with('/')) {
        let rule = "an absolute path, as Docker requires too; build a template on the image with a WORKDIR step";
        return Err(Error::Invalid { what: "the image's WorkingDir", rule });
    }
    Ok(settings)
}

fn give_copies_to_the_present_user(steps: &mut [BuildStep]) {
    let mut user = "user".to_owned();
    for step in steps {
        match &mut step.action {
            Action::User(next) => user.clone_from(next),
            Action::Copy(copy) if copy.owner.is_none() && !copy.keep_owners => copy.owner = Some(user.clone()),
            _ => {}
        }
    }
}

/// Opens an image archive. If it had to be decompressed, the result includes the copy that the image is read from.
fn open_archive(path: &Path, name: Option<&str>, scratch: &Path) -> Result<(Image, Option<NamedTempFile>)> {
    let unpacking = || Error::io("decompress the archive");
    let file = File::open(path).map_err(unpacking())?;
    let size = file.metadata().map_err(unpacking())?.len();
    let tar = Fetched::of_file(file, "the archive".to_owned())?.measure()?;
    if tar.bytes() == size {
        return Ok((Image::open(path, name)?, None));
    }
    let mut copy = NamedTempFile::new_in(scratch).map_err(unpacking())?;
    tar.reader().and_then(|mut reader| io::copy(&mut reader, &mut copy)).map_err(unpacking())?;
    Ok((Image::open(copy.path(), name)?, Some(copy)))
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
    pub(super) async fn follow(&self, job: &Job, recipe: Recipe) -> Result<()> {
        let Recipe { base, mut steps, mut startup, force, step_limit, uploads, archive } = recipe;
        let (Row { id, request, created_at, .. }, build_log) = (job.row(), &job.build_log);
        let step_limit = step_limit.unwrap_or(self.step_limit);
        let mut worker = BuildWorker::new(&self.builder, &self.builder.builds, request.team.clone(), step_limit);
        (worker.build_log, worker.cancel) = (build_log.clone(), job.cancel.clone());
        let is_e2bs = self.build_user == BuildUser::AsE2b;
        let settings_for = |image: &Image| match docker_settings(image) {
            settings if is_e2bs => Ok(ImageSettings { workdir: None, ..settings }),
            settings if steps.is_empty() => runnable(settings),
            // Docker builds on an image that it would not run.
            settings => {
                let workdir = settings.workdir.map(|path| Path::new("/").join(path).to_string_lossy().into_owned());
                Ok(ImageSettings { workdir, ..settings })
            }
        };
        let (mut default_size, limit_mib) = (self.builder.size, request.sizes.disk_mib);
        let (disk, mut settings) = match base {
            Base::Image(name) => {
                build_log.say(format!("[base] FROM {}", name.reference));
                let image = self.builder.context.remote.registries.look_up(&name).await?;
                let settings = settings_for(&image)?;
                (worker.convert(&image, Source::Registry(&name.reference), Mounted::AsRoot, limit_mib).await?, settings)
            }
            Base::Archive { image, .. } => {
                build_log.say("[base] FROM an archive");
                let scratch = self.builder.scratch.clone();
                let (image, _copy) = run_blocking(move || open_archive(&archive, image.as_deref(), &scratch)).await?;
                let settings = settings_for(&image)?;
                (worker.convert(&image, Source::Upload, Mounted::AsRoot, limit_mib).await?, settings)
            }
            Base::Template(name) => {
                build_log.say(format!("[base] FROM template {name}"));
                let built = self.require(&request.team, &name).await?;
                default_size = built.build.size;
                if startup == Startup::default() {
                    startup = built.build.startup.clone();
                }
                (self.base_disk(&built)?, built.manifest_ref.manifest().image.clone())
            }
        };
        let mut size = request.sizes.over(default_size);
        size.disk_mib = disk.size_for(limit_mib, default_size.disk_mib)?;

        steps.iter_mut().for_each(|step| step.force |= force);
        if is_e2bs {
            settings.user = None;
            give_copies_to_the_present_user(&mut steps);
        }
        let disk = worker.run_steps(disk, &mut settings, size, &steps, &uploads).await?;
        if let Some(free_mib) = request.min_free_mib {
            // Whole GiB, so that such templates still share a guest on standby.
            let needed = (disk.data_bytes + (u64::from(free_mib) << 20)) / 9 * 10;
            size.disk_mib = size.disk_mib.max((needed.next_multiple_of(GIB) >> 20).min(1 << 20) as u32);
        }
        let plan =
            Plan::new(Manifest { disk_layers: disk.layers(), ..Manifest::new(size, settings) }).starting(startup, &id);
        let manifest_ref = worker.snapshot(&plan, force).await?;
        self.builder.context.storage.persist(&manifest_ref).await?;

        // Another node may not have known of this build when it named a snapshot.
        self.require_no_stored_snapshot(&request.team, &request.name, &request.tags).await?;
        let build = Build {
            team: request.team,
            maker: self.maker(),
            ..Build::new(id, request.name, created_at, size, plan.startup, &disk)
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
