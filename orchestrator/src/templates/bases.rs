//! Finds what a build starts from: an image, an archive, a template or nothing.

use std::fs::File;
use std::io;
use std::path::Path;

use aenv_oci::{Config, Fetched, Image};
use aenv_proto::guest::ImageSettings;
use aenv_service::tasks::run_blocking;
use tempfile::NamedTempFile;

use super::build::{BuildWorker, Mounted, Source, Stage, Startup, settings_of};
use super::{BuildUser, Sizes, TemplateService};
use crate::model::{Error, Result};
use crate::storage::ImageName;

/// A base that is ready for steps.
#[derive(Clone)]
pub(super) struct Opened {
    pub stage: Stage,
    /// What the image says, or what a template has kept of that.
    pub config: Config,
    /// A template's own, which a build on it inherits.
    pub inherited: Startup,
}

pub(super) enum Outer<'a> {
    Nothing,
    Image(&'a ImageName),
    /// The path of an upload, and which of its images is meant if it has several.
    Archive(&'a Path, Option<&'a str>),
    Template(&'a str),
}

/// Returns the settings that `docker exec` would use for the image.
pub(super) fn docker_settings(config: &Config) -> ImageSettings {
    let mut settings = settings_of(config);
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

/// Returns a decompressed copy of a tar, or `None` if it is not compressed. This call blocks.
pub(super) fn decompressed(tar: &Fetched, scratch: &Path) -> Result<Option<NamedTempFile>> {
    let measured = tar.measure()?;
    if measured.bytes() == tar.size() {
        return Ok(None);
    }
    let copy = || {
        let mut copy = NamedTempFile::new_in(scratch)?;
        io::copy(&mut measured.reader()?, &mut copy).map(|_| Some(copy))
    };
    copy().map_err(Error::io("decompress an upload"))
}

/// Opens an image archive. If it had to be decompressed, the result includes the copy that the image is read from.
fn open_archive(path: &Path, name: Option<&str>, scratch: &Path) -> Result<(Image, Option<NamedTempFile>)> {
    let file = File::open(path).map_err(Error::io("open the archive"))?;
    let copy = decompressed(&Fetched::of_file(file, "the archive".to_owned())?, scratch)?;
    Ok((Image::open(copy.as_ref().map_or(path, NamedTempFile::path), name)?, copy))
}

impl TemplateService {
    /// `will_run` says that no step follows, so that the base must be one that Docker would start.
    pub(super) async fn open_base(
        &self,
        worker: &mut BuildWorker<'_>,
        base: Outer<'_>,
        sizes: Sizes,
        will_run: bool,
    ) -> Result<Opened> {
        let is_e2bs = self.build_user == BuildUser::AsE2b;
        let settings_for = |config: &Config| match docker_settings(config) {
            settings if is_e2bs => Ok(ImageSettings { workdir: None, ..settings }),
            settings if will_run => runnable(settings),
            // Docker builds on an image that it would not run.
            settings => {
                let workdir = settings.workdir.map(|path| Path::new("/").join(path).to_string_lossy().into_owned());
                Ok(ImageSettings { workdir, ..settings })
            }
        };
        let (mut default_size, mut inherited, limit_mib) = (self.builder.size, Startup::default(), sizes.disk_mib);
        let (mut settings, disk, config) = match base {
            Outer::Nothing => {
                (settings_for(&Config::default())?, worker.empty_disk(limit_mib).await?, Config::default())
            }
            Outer::Image(name) => {
                let image = self.builder.context.remote.registries.look_up(name).await?;
                let (settings, source) = (settings_for(&image.config)?, Source::Registry(&name.reference));
                (settings, worker.convert(&image, source, Mounted::AsRoot, limit_mib).await?, image.config.clone())
            }
            Outer::Archive(path, name) => {
                let (path, name, scratch) = (path.to_owned(), name.map(str::to_owned), self.builder.scratch.clone());
                let (image, _copy) = run_blocking(move || open_archive(&path, name.as_deref(), &scratch)).await?;
                let settings = settings_for(&image.config)?;
                (settings, worker.convert(&image, Source::Upload, Mounted::AsRoot, limit_mib).await?, image.config)
            }
            Outer::Template(name) => {
                let built = self.require(&worker.team, name).await?;
                (default_size, inherited) = (built.build.size, built.build.startup.clone());
                let settings = built.manifest_ref.manifest().image.clone();
                (settings.clone(), self.base_disk(&built)?, config_of(settings, inherited.clone()))
            }
        };
        let mut size = sizes.over(default_size);
        size.disk_mib = disk.size_for(limit_mib, default_size.disk_mib)?;
        if is_e2bs {
            settings.user = None;
        }
        Ok(Opened { stage: Stage::new(disk, settings, size), config, inherited })
    }
}

/// Describes a template as an image would.
pub(super) fn config_of(settings: ImageSettings, Startup { entrypoint, health_check, .. }: Startup) -> Config {
    let ImageSettings { env, user, workdir, volumes, .. } = settings;
    Config { env, user, workdir, volumes, entrypoint, health_check, ..Config::default() }
}
