//! The file RPCs that finish in one step. They block.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::accounts::User;
use crate::envd::connect::Empty;
use crate::envd::error::ApiError;
use crate::error::Context;
use crate::execution::ExecContext;

/// A listing is built in the guest's memory, at roughly 1 KiB an entry.
const MAX_ENTRIES: usize = 100_000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AtPath {
    path: String,
    depth: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Move {
    source: String,
    destination: String,
}

#[derive(Serialize)]
pub struct Described {
    entry: Entry,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Entry>,
}

fn describe(context: &ExecContext, path: &Path) -> Result<Described, ApiError> {
    Ok(Described { entry: Entry::read(path, &context.accounts).context(format_args!("find {}", path.display()))? })
}

pub fn stat(context: &ExecContext, request: AtPath) -> Result<Described, ApiError> {
    describe(context, &context.resolve(&request.path))
}

pub fn make_dir(context: &ExecContext, request: AtPath) -> Result<Described, ApiError> {
    let path = context.resolve(&request.path);
    match make_folders(&path, &context.user)? {
        true => describe(context, &path),
        false => Err(ApiError::DirectoryExists(path)),
    }
}

/// Creates the missing folders of `path`, owned by `user`, and returns whether `path` itself was created.
pub fn make_folders(path: &Path, user: &User) -> Result<bool, ApiError> {
    let missing: Vec<&Path> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    let mut made = false;
    for folder in missing.into_iter().rev() {
        made = match fs::create_dir(folder).and_then(|()| lchown(folder, Some(user.uid), Some(user.gid))) {
            // Another request got there first.
            Err(error) if error.kind() == ErrorKind::AlreadyExists && folder.is_dir() => false,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(ApiError::NotDirectory(folder.into()));
            }
            created => created.map(|()| true).context(format_args!("create {}", folder.display()))?,
        };
    }
    Ok(made)
}

pub fn rename(context: &ExecContext, request: Move) -> Result<Described, ApiError> {
    let (from, to) = (named(context, &request.source)?, named(context, &request.destination)?);
    from.symlink_metadata().context(format_args!("find {}", from.display()))?;
    make_folders(to.parent().unwrap_or(&to), &context.user)?;
    fs::rename(&from, &to).context(format_args!("move {} to {}", from.display(), to.display()))?;
    describe(context, &to)
}

pub fn remove(context: &ExecContext, request: AtPath) -> Result<Empty, ApiError> {
    let path = named(context, &request.path)?;
    let removed = path.symlink_metadata().and_then(|found| match found.is_dir() {
        true => fs::remove_dir_all(&path),
        false => fs::remove_file(&path),
    });
    match removed {
        Err(error) if is_gone(&error) => {}
        removed => removed.context(format_args!("remove {}", path.display()))?,
    }
    Ok(Empty {})
}

/// Resolves a path that must not be empty. Elsewhere an empty path means the working directory, but here it would
/// destroy that directory by mistake.
fn named(context: &ExecContext, path: &str) -> Result<PathBuf, ApiError> {
    if path.is_empty() { Err(ApiError::malformed("the path is empty")) } else { Ok(context.resolve(path)) }
}

pub fn list_dir(context: &ExecContext, request: AtPath) -> Result<Listing, ApiError> {
    let top = context.resolve(&request.path);
    require_directory(&top)?;
    let mut entries = Vec::new();
    let mut unvisited = Vec::new();
    push_children(&top, 1, &mut unvisited, MAX_ENTRIES)?;
    while let Some((path, depth)) = unvisited.pop() {
        let entry = match Entry::read(&path, &context.accounts) {
            Err(error) if is_gone(&error) => continue,
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotConnected) => {
                Entry::unreadable(&path)
            }
            entry => entry.context(format_args!("describe {}", path.display()))?,
        };
        if depth < request.depth && entry.is_real_directory() {
            push_children(&path, depth + 1, &mut unvisited, MAX_ENTRIES - entries.len() - 1)?;
        }
        entries.push(entry);
    }
    Ok(Listing { entries })
}

/// The children are pushed in reverse, so that popping walks depth first and in order of name.
fn push_children(folder: &Path, depth: u32, stack: &mut Vec<(PathBuf, u32)>, room: usize) -> Result<(), ApiError> {
    let listed = fs::read_dir(folder)
        .and_then(|children| children.take(room + 1).map(|child| Ok(child?.path())).collect::<io::Result<Vec<_>>>());
    let mut children = match listed {
        Err(error) if is_gone(&error) => return Ok(()),
        listed => listed.context(format_args!("list {}", folder.display()))?,
    };
    if stack.len() + children.len() > room {
        return Err(ApiError::Limit { limit: MAX_ENTRIES, what: "entries in a listing", remedy: "list less at once" });
    }
    children.sort_unstable();
    stack.extend(children.into_iter().rev().map(|child| (child, depth)));
    Ok(())
}

pub fn require_directory(path: &Path) -> Result<(), ApiError> {
    match path.metadata().context(format_args!("find {}", path.display()))?.is_dir() {
        true => Ok(()),
        false => Err(ApiError::NotDirectory(path.into())),
    }
}

pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
