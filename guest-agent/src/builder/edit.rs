//! The steps of a build that only change files. No sandbox is set up for them, so a stage holds only what they put there.

use std::fs::{self, File};
use std::io::BufRead;
use std::os::unix::fs::chroot;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;

use aenv_proto::guest::{CopyFiles, CopySource, Edit, EditAction, ImageSettings};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::copy::{self, CopyOperation};
use super::{MOUNT_POINT, walk};
use crate::accounts::Accounts;
use crate::control::ControlError;
use crate::disk::{self, ROOT_DISK};
use crate::error::{Context, OsError};
use crate::sandbox::{Sandbox, Settings};
use crate::steps::{add_implied_user, context_for, working_directory};
use crate::{additions, paths};

const SOURCE_MOUNT_POINT: &str = "/source";
/// Each of these entries holds a file open.
const QUEUED_ENTRIES: usize = 64;

pub fn apply(Edit { user, workdir, accounts, action }: Edit, tar: impl BufRead) -> Result<(), ControlError> {
    let sandbox = Sandbox::default();
    sandbox.set_image(ImageSettings { user, workdir, ..ImageSettings::default() });
    let settings = sandbox.settings();
    with_mounted(ROOT_DISK, MOUNT_POINT, || {
        within(MOUNT_POINT, || Ok(accounts.iter().try_for_each(|name| additions::add_named(name))?))?;
        match &action {
            None => {}
            Some(EditAction::MakeWorkdir) => within(MOUNT_POINT, || make_workdir(settings))?,
            Some(EditAction::Copy(request @ CopyFiles { source: CopySource::Tar(pattern), .. })) => {
                within(MOUNT_POINT, || Ok(copy::from_tar(begin_copy(settings, request, pattern)?, tar)?))?;
            }
            Some(EditAction::Copy(request @ CopyFiles { source: CopySource::Drive(sources), .. })) => {
                with_mounted(&disk::drive(0), SOURCE_MOUNT_POINT, || copy_from_drive(settings, request, sources))?;
            }
        }
        // Unmounting does not report a failed write, but `syncfs` does.
        Ok(File::open(MOUNT_POINT).and_then(|root| Ok(rustix::fs::syncfs(root)?)).context("write the files out")?)
    })
}

fn make_workdir(settings: Arc<Settings>) -> Result<(), ControlError> {
    let context = context_for(settings, None)?;
    let workdir = working_directory(&context);
    let made = paths::make_folder(&workdir, Some((context.user.uid, context.user.gid)));
    Ok(made.map(drop).context(format_args!("create the WORKDIR {}", workdir.display()))?)
}

fn begin_copy(settings: Arc<Settings>, request: &CopyFiles, pattern: &str) -> Result<CopyOperation, ControlError> {
    let owner = match request.owner.as_deref().filter(|owner| !owner.is_empty()) {
        Some(owner) => {
            add_implied_user(owner)?;
            Accounts::read()?.owner(owner)?
        }
        None => (0, 0),
    };
    // A Dockerfile may name its USER before it creates the account.
    let workdir = match settings.workdir().filter(|workdir| workdir.starts_with('/')) {
        Some(workdir) => workdir.into(),
        None if request.destination.starts_with('/') => "/".into(),
        None => working_directory(&context_for(settings.clone(), None)?),
    };
    Ok(CopyOperation::new(request, pattern, &workdir, owner)?)
}

/// One thread reads within the source and another writes within the root disk, so each side's links mean what they should.
fn copy_from_drive(settings: Arc<Settings>, request: &CopyFiles, sources: &[String]) -> Result<(), ControlError> {
    let (sender, entries) = mpsc::sync_channel(QUEUED_ENTRIES);
    thread::scope(|scope| {
        let emit = move |entry, content| sender.send((entry, content)).is_ok();
        let reader = scope.spawn(|| within(SOURCE_MOUNT_POINT, || Ok(walk::read(sources, emit)?)));
        let written = within(MOUNT_POINT, || {
            let mut copy = begin_copy(settings, request, walk::EACH_MATCH)?;
            entries.into_iter().try_for_each(|(entry, mut content)| copy.add(entry, &mut content))?;
            Ok(copy.finish()?)
        });
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(written)
    })
}

fn with_mounted(device: &str, at: &str, work: impl FnOnce() -> Result<(), ControlError>) -> Result<(), ControlError> {
    let mounted = fs::create_dir_all(at).and_then(|()| disk::mount(device, Path::new(at), MountFlags::NODEV, ""));
    mounted.context(format_args!("mount {device}"))?;
    let outcome = work();
    let unmounted = rustix::mount::unmount(at, UnmountFlags::empty()).context(format_args!("unmount {device}"));
    outcome.and(unmounted.map_err(ControlError::from))
}

/// Runs `work` with `root` as this thread's `/`.
fn within(root: &str, work: impl FnOnce() -> Result<(), ControlError>) -> Result<(), ControlError> {
    let enter = |folder: &File| -> Result<(), OsError> {
        rustix::process::fchdir(folder).map_err(Into::into).and_then(|()| chroot(".")).context("change the root")
    };
    // SAFETY: the flag concerns the root and the working directory alone. Descriptors stay shared with the other threads.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.context("give a thread its own root")?;
    let former = File::open("/").context("open /")?;
    enter(&File::open(root).context(format_args!("open {root}"))?)?;
    let outcome = work();
    enter(&former)?;
    outcome
}
