//! The snapshot for a create that names an image, other sizes or drives, or a template that another kind of host built.

use std::path::{Component, Path};
use std::sync::Arc;

use aenv_proto::daemon::MAX_DRIVES;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};

use super::bases::{docker_settings, runnable};
use super::build::{BuildWorker, Mounted, OfCreate, Plan, Source, Startup};
use super::{Built, TemplateService};
use crate::model::{Drive, Error, Manifest, Result, Team, VmSize};
use crate::storage::{ImageName, ManifestRef};

const MAX_PATH_BYTES: usize = 1024;
/// The guest's own.
const RESERVED_MOUNTS: [&str; 4] = ["/dev", "/proc", "/sys", "/.aenv"];

/// The sizes that a caller has asked for.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sizes {
    pub cpu_count: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Sizes {
    pub(crate) fn check(&self) -> Result<()> {
        for (size, range, what, rule) in [
            (self.cpu_count, 1..=32, "cpuCount", "from 1 to 32"),
            (self.memory_mib, 256..=1 << 20, "memoryMB", "from 256 to 1048576"),
            (self.disk_mib, 64..=1 << 20, "a disk's size in MiB", "from 64 to 1048576"),
        ] {
            if size.is_some_and(|size| !range.contains(&size)) {
                return Err(Error::Invalid { what, rule });
            }
        }
        Ok(())
    }

    pub(crate) fn over(&self, default: VmSize) -> VmSize {
        VmSize {
            cpu_count: self.cpu_count.unwrap_or(default.cpu_count),
            memory_mib: self.memory_mib.unwrap_or(default.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(default.disk_mib),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct NewDrive {
    pub image: ImageName,
    pub mount_path: Option<String>,
    pub read_only: bool,
    pub size_mib: Option<u32>,
}

impl NewDrive {
    pub fn new(image: ImageName) -> Self {
        Self { image, mount_path: None, read_only: true, size_mib: None }
    }

    fn check(&self, earlier: &[Self]) -> Result<()> {
        Sizes { disk_mib: self.size_mib, ..Sizes::default() }.check()?;
        let Some(text) = &self.mount_path else { return Ok(()) };
        let path = Path::new(text);
        let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        let is_taken = RESERVED_MOUNTS.iter().any(|reserved| path.starts_with(reserved))
            || path.parent().is_none()
            || earlier.iter().flat_map(|drive| &drive.mount_path).any(|earlier| Path::new(earlier).starts_with(path));
        if !is_plain || is_taken || text.contains('\0') || text.len() > MAX_PATH_BYTES {
            let rule = "absolute, without `..`, at most 1 KiB, outside /dev, /proc and /sys, \
                        and hide neither / nor an earlier drive";
            return Err(Error::Invalid { what: "its mountPath", rule });
        }
        Ok(())
    }
}

fn check_drives(drives: &[NewDrive]) -> Result<()> {
    if drives.len() > MAX_DRIVES {
        return Err(Error::Invalid { what: "the number of drives", rule: "at most 8" });
    }
    for (index, drive) in drives.iter().enumerate() {
        drive.check(&drives[..index]).map_err(Error::within(format!("drive {}", index + 1)))?;
    }
    Ok(())
}

pub(super) enum Root {
    /// Its entry point runs only if there is a create to run it for.
    Image(Box<ImageName>, Option<OfCreate>),
    Template(Box<Built>, Option<OfCreate>),
}

impl TemplateService {
    pub(crate) async fn start_of_image(
        self: &Arc<Self>,
        team: &Team,
        image: &ImageName,
        create: Option<OfCreate>,
        sizes: Sizes,
        drives: &[NewDrive],
    ) -> Result<ManifestRef> {
        let name = serde_json::to_string(&(image, &create))?;
        self.start_of(team, name, Root::Image(image.clone().into(), create), sizes, drives).await
    }

    pub(crate) async fn start_of_template(
        self: &Arc<Self>,
        team: &Team,
        built: Built,
        create: Option<OfCreate>,
        sizes: Sizes,
        drives: &[NewDrive],
    ) -> Result<ManifestRef> {
        // The build has run it for a create that gives nothing.
        let create =
            create.filter(|create| *create != OfCreate::default() && built.build.startup != Startup::default());
        let manifest = built.manifest_ref.manifest();
        let fits_host =
            manifest.memory.as_ref().is_some_and(|memory| self.builder.context.host.can_restore(&memory.fingerprint));
        let is_shared = drives.is_empty() && create.is_none();
        if fits_host && is_shared && sizes.over(manifest.size) == manifest.size {
            return Ok(self.newest_snapshot(built).await);
        }
        // All teams share the other sizes of a template from the images folder, as they share the template.
        let team = if is_shared { built.build.team.clone() } else { team.clone() };
        let name = serde_json::to_string(&(&built.build.id, &create))?;
        self.start_of(&team, name, Root::Template(built.into(), create), sizes, drives).await
    }

    async fn start_of(
        self: &Arc<Self>,
        team: &Team,
        name: String,
        root: Root,
        sizes: Sizes,
        drives: &[NewDrive],
    ) -> Result<ManifestRef> {
        sizes.check()?;
        check_drives(drives)?;
        let (key, templates, drives) =
            (serde_json::to_string(&(team, name, sizes, drives))?, self.clone(), drives.to_vec());
        let team = team.clone();
        self.starts.join(key, async move { templates.make_start(&team, root, sizes, drives).await }.boxed()).await
    }

    pub(super) async fn make_start(
        &self,
        team: &Team,
        root: Root,
        sizes: Sizes,
        drives: Vec<NewDrive>,
    ) -> Result<ManifestRef> {
        let mut worker = BuildWorker::new(&self.builder, &self.builder.creates, team.clone(), self.step_limit);
        let registries = &self.builder.context.remote.registries;
        let (disk, settings, default_size, (startup, build), create) = match root {
            Root::Image(name, create) => {
                let image = registries.recall(&name).await?;
                let settings = runnable(docker_settings(&image.config))?;
                let startup = if create.is_some() { Startup::of_image(&image.config) } else { Startup::default() };
                let disk =
                    worker.convert(&image, Source::Registry(&name.reference), Mounted::AsRoot, sizes.disk_mib).await?;
                (disk, settings, self.builder.size, (startup, String::new()), create)
            }
            Root::Template(built, create) => (
                self.base_disk(&built)?,
                built.manifest_ref.manifest().image.clone(),
                built.build.size,
                (built.build.startup, built.build.id),
                create,
            ),
        };
        let size =
            VmSize { disk_mib: disk.size_for(sizes.disk_mib, default_size.disk_mib)?, ..sizes.over(default_size) };
        let mut outline = Manifest { disk_layers: disk.layers(), ..Manifest::new(size, settings) };
        let mut held = vec![disk];
        for (number, NewDrive { image: name, mount_path, read_only, size_mib }) in (1..).zip(drives) {
            let of_drive = || Error::within(format!("drive {number}"));
            let image = registries.recall(&name).await.map_err(of_drive())?;
            let disk = worker
                .convert(&image, Source::Registry(&name.reference), Mounted::AsDrive, size_mib)
                .await
                .map_err(of_drive())?;
            let size_mib = disk.size_for(size_mib, 0).map_err(of_drive())?;
            outline.drives.push(Drive { size_mib, read_only, layers: disk.layers() });
            outline.image.mounts.push(mount_path);
            held.push(disk);
        }
        worker.snapshot(&Plan::new(outline).starting(startup, &build).for_create(create), false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_hides_nothing_that_is_needed() {
        let check = |paths: &[&str]| {
            let image = ImageName::new("data".parse().unwrap());
            let drive = |path: &&str| NewDrive { mount_path: Some(path.to_string()), ..NewDrive::new(image.clone()) };
            check_drives(&paths.iter().map(drive).collect::<Vec<_>>())
        };
        assert!(check(&["/mnt/a b", "/mnt/a b/c", "/device"]).is_ok());
        for paths in [&["data"][..], &["/"], &["//."], &["/mnt/../dev"], &["/proc/1"], &["/a", "/a/"], &["/a/b", "/a"]]
        {
            assert!(check(paths).is_err(), "{paths:?}");
        }
    }
}
