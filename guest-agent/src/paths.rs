//! Resolves paths through symbolic links whose targets may not exist yet.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::chown;
use std::path::{Component, Path, PathBuf};

/// The kernel's own limit is 40.
const MAX_LINKS: usize = 255;

/// Returns where `path` leads if `root` is treated as `/`. The result holds no link, and need not exist.
pub fn resolve(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let mut resolved = root.to_owned();
    let mut pending: Vec<OsString> = parts(path).rev().collect();
    let mut links = 0;
    while let Some(part) = pending.pop() {
        if part == ".." {
            if resolved != root {
                resolved.pop();
            }
            continue;
        }
        resolved.push(part);
        match fs::read_link(&resolved) {
            Ok(_) if links == MAX_LINKS => return Err(rustix::io::Errno::LOOP.into()),
            Ok(target) => {
                links += 1;
                resolved.pop();
                if target.is_absolute() {
                    root.clone_into(&mut resolved);
                }
                pending.extend(parts(&target).rev());
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput || is_absent(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(resolved)
}

fn parts(path: &Path) -> impl DoubleEndedIterator<Item = OsString> {
    let named = path.components().filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    named.map(|part| part.as_os_str().to_owned())
}

/// Creates the folder that `path` resolves to, and returns the resolved path. `owner` owns the folders that it creates.
pub fn make_folder(path: impl AsRef<Path>, owner: Option<(u32, u32)>) -> io::Result<PathBuf> {
    let folder = resolve(Path::new("/"), path.as_ref())?;
    let missing: Vec<&Path> = folder.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for new in missing.into_iter().rev() {
        fs::create_dir(new).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => {
                io::Error::new(ErrorKind::NotADirectory, format!("{} is not a folder", new.display()))
            }
            _ => error,
        })?;
        if let Some((uid, gid)) = owner {
            chown(new, Some(uid), Some(gid))?;
        }
    }
    Ok(folder)
}

pub fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_resolve_inside_the_root_even_if_they_dangle() {
        let root = tempfile::tempdir().unwrap();
        for (link, target) in [("lib", "usr/lib"), ("abs", "/lib"), ("up", "../../x"), ("loop", "loop")] {
            symlink(target, root.path().join(link)).unwrap();
        }
        let resolved = |path| resolve(root.path(), Path::new(path)).ok();
        assert_eq!(resolved("/abs/modules"), Some(root.path().join("usr/lib/modules")));
        assert_eq!(resolved("lib/../bin"), Some(root.path().join("usr/bin")));
        assert_eq!(resolved("up/y"), Some(root.path().join("x/y")));
        assert_eq!(resolved("loop"), None);
    }
}
