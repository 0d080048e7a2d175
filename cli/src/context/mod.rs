//! Selects the files of a build context that a COPY or ADD source names, and packs them for the node.

mod ignore;
#[cfg(test)]
mod tests;
mod upload;

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use aenv_dockerfile::pattern::{self, BadPattern};

use self::ignore::Ignore;
pub use self::upload::{Hashes, Upload};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot pack the files: {0}; a build does that in TMPDIR")]
    Pack(io::Error),
    #[error("{0} was not found in the context, or .dockerignore leaves it out")]
    NotFound(String),
    #[error("{0} leads out of the context; copy it into the context")]
    Outside(PathBuf),
    #[error("files changed while they were being read; try again")]
    Changed,
    #[error("ADD cannot unpack {0}, which is compressed with xz or bzip2; COPY it, and RUN tar")]
    Compression(PathBuf),
    #[error("{path}: {source}")]
    Ignore { path: PathBuf, source: BadPattern },
    #[error(transparent)]
    Pattern(#[from] BadPattern),
}

pub struct Context {
    root: PathBuf,
    ignore: Ignore,
}

/// A file, folder or link to send.
pub struct Entry {
    /// The path relative to the context. It is empty for the context's root.
    name: PathBuf,
    path: PathBuf,
    metadata: Metadata,
}

/// What one COPY step sends.
pub struct Selection {
    /// A path or a pattern among the upload's entries.
    pub source: String,
    pub upload: Upload,
    /// Whether the upload is a user's archive that ADD unpacks. In that case the destination is a folder.
    pub unpacked: bool,
}

fn reading(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Read { path: path.to_owned(), source }
}

/// Removes `.`, `..` and redundant slashes from a path. Returns `None` if the path leads above its starting folder.
fn clean(path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()?),
            _ => parts.push(part),
        }
    }
    Some(parts.join("/"))
}

fn names_in(folder: &Path) -> Result<Vec<OsString>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<OsString> = names.map_err(reading(folder))?;
    names.sort();
    Ok(names)
}

impl Context {
    /// Opens a context with no ignore rules.
    pub fn whole(folder: &Path) -> Result<Self> {
        Ok(Self { root: folder.join(".").canonicalize().map_err(reading(folder))?, ignore: Ignore::default() })
    }

    /// Opens a context with its ignore rules. `NAME.dockerignore` beside the Dockerfile takes precedence over the
    /// context's `.dockerignore`.
    pub fn open(folder: &Path, dockerfile: &Path) -> Result<Self> {
        let mut context = Self::whole(folder)?;
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(".dockerignore");
        if let Some(path) = [own.into(), folder.join(".dockerignore")].into_iter().find(|path| path.exists()) {
            let text = fs::read_to_string(&path).map_err(reading(&path))?;
            context.ignore = Ignore::parse(&text).map_err(|source| Error::Ignore { path, source })?;
        }
        Ok(context)
    }

    /// Returns everything in the folder, without an entry for the folder itself.
    pub fn contents(&self) -> Result<Upload> {
        let mut entries = Vec::new();
        for name in names_in(&self.root)? {
            self.walk(PathBuf::from(&name), self.root.join(name), &mut entries)?;
        }
        Ok(Upload::Entries(entries))
    }

    /// Selects the files that a source names. With `unpack`, each archive becomes a separate selection. A pattern may
    /// match nothing, as in Docker.
    pub fn select(&self, written: &str, unpack: bool) -> Result<Vec<Selection>> {
        let source = clean(written).ok_or_else(|| Error::Outside(written.into()))?;
        let (mut selections, mut entries) = (Vec::new(), Vec::new());
        for name in self.matches(&source)? {
            let Some(path) = self.resolve(&name)? else { continue };
            let mut found = Vec::new();
            self.walk(name, path, &mut found)?;
            match &found[..] {
                [only] if unpack && only.metadata.is_file() && upload::is_archive(&only.path)? => {
                    let upload = Upload::Archive(only.path.clone());
                    selections.push(Selection { source: ".".to_owned(), upload, unpacked: true });
                }
                _ => entries.extend(found),
            }
        }
        if entries.is_empty() && selections.is_empty() && !pattern::is_pattern(&source) {
            return Err(Error::NotFound(written.to_owned()));
        }
        if !entries.is_empty() {
            let source = match source.as_str() {
                "" => ".".to_owned(),
                text if pattern::is_pattern(text) => pattern::of_text(text)?.to_string(),
                _ => source,
            };
            selections.push(Selection { source, upload: Upload::Entries(entries), unpacked: false });
        }
        Ok(selections)
    }

    fn matches(&self, source: &str) -> Result<Vec<PathBuf>> {
        let mut names = vec![PathBuf::new()];
        for part in source.split_terminator('/') {
            if !pattern::is_pattern(part) {
                names.iter_mut().for_each(|name| name.push(part));
                continue;
            }
            let (pattern, mut below) = (pattern::of_text(part)?, Vec::new());
            for name in names {
                if let Some(folder) = self.resolve(&name)?.filter(|path| path.is_dir()) {
                    let found = names_in(&folder)?.into_iter().filter(|one| pattern.matches(&one.to_string_lossy()));
                    below.extend(found.map(|one| name.join(one)));
                }
            }
            names = below;
        }
        Ok(names)
    }

    /// Follows the symbolic links in a source's own path, as Docker does, and refuses one that leads out of the
    /// context.
    fn resolve(&self, name: &Path) -> Result<Option<PathBuf>> {
        let excluded = self.ignore.excludes(name);
        if excluded && !self.ignore.may_include_below(name) {
            return Ok(None);
        }
        match self.root.join(name).canonicalize() {
            Ok(path) if excluded && path != self.root.join(name) => Ok(None),
            Ok(path) if path.starts_with(&self.root) => Ok(Some(path)),
            Ok(_) => Err(Error::Outside(name.to_owned())),
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            Err(error) => Err(reading(name)(error)),
        }
    }

    /// Collects the entries at and below `path`. It does not follow symbolic links, and it skips sockets, pipes and
    /// devices.
    fn walk(&self, name: PathBuf, path: PathBuf, entries: &mut Vec<Entry>) -> Result<()> {
        let inside = path.strip_prefix(&self.root).expect("only paths in the context are walked");
        let excluded = self.ignore.excludes(inside);
        if excluded && !self.ignore.may_include_below(inside) {
            return Ok(());
        }
        let metadata = fs::symlink_metadata(&path).map_err(reading(&path))?;
        if metadata.is_dir() {
            let before = entries.len();
            entries.push(Entry { name: name.clone(), path: path.clone(), metadata });
            for child in names_in(&path)? {
                self.walk(name.join(&child), path.join(&child), entries)?;
            }
            if excluded && entries.len() == before + 1 {
                entries.pop();
            }
        } else if !excluded && (metadata.is_file() || metadata.is_symlink()) {
            entries.push(Entry { name, path, metadata });
        }
        Ok(())
    }
}
