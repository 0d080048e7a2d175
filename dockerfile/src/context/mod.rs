//! Selects the files of a build context that a source names.
//!
//! A client selects in its folder, to learn what to upload. The node selects again in that upload, to learn what to copy.

mod files;
mod ignore;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use aenv_oci::Fetched;

pub use self::files::Files;
use self::ignore::Ignore;
use self::tree::{Kind, Node, Tree};
use crate::pattern::{self, BadPattern};

const IGNORE_FILE: &str = ".dockerignore";
const MAX_IGNORE_BYTES: u64 = 1 << 20;
/// This is the kernel's limit too.
const MAX_LINKS: usize = 40;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot pack the files: {0}")]
    Pack(io::Error),
    #[error("{0} was not found in the context, or .dockerignore leaves it out")]
    NotFound(PathBuf),
    #[error("{0} leads out of the context, or round in a circle; copy it into the context")]
    Outside(PathBuf),
    #[error("files changed while they were being read; try again")]
    Changed,
    #[error("the context is no tar that can be used: {0}")]
    Archive(String),
    #[error("in .dockerignore, {0}")]
    Ignore(BadPattern),
    #[error(transparent)]
    Pattern(#[from] BadPattern),
}

pub struct Context {
    tree: Tree,
    ignore: Ignore,
}

/// All that a selection has come across, by the paths that lead to it through no link.
type Seen = BTreeMap<PathBuf, Node>;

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

impl Context {
    /// Opens a folder with no ignore rules.
    pub fn whole(folder: &Path) -> Result<Self> {
        let root = folder.join(".").canonicalize().map_err(reading(folder))?;
        Ok(Self { tree: Tree::Folder(root), ignore: Ignore::default() })
    }

    /// Opens a folder with its ignore rules. `NAME.dockerignore` beside the Dockerfile takes precedence over the
    /// context's `.dockerignore`.
    pub fn open(folder: &Path, dockerfile: &Path) -> Result<Self> {
        let mut own = dockerfile.as_os_str().to_owned();
        own.push(IGNORE_FILE);
        let rules = [own.into(), folder.join(IGNORE_FILE)].into_iter().find(|path| path.exists());
        let rules = rules.map(|path| fs::read_to_string(&path).map_err(reading(&path))).transpose()?;
        Self::whole(folder)?.ignoring(&rules.unwrap_or_default())
    }

    /// Opens an uncompressed tar, or else an empty context. Without `rules`, it takes those of its `.dockerignore`.
    pub fn of_archive(tar: Option<&Fetched>, rules: Option<&str>) -> Result<Self> {
        let context = Self { tree: Tree::of_archive(tar)?, ignore: Ignore::default() };
        let path = Path::new(IGNORE_FILE);
        let rules = match rules {
            Some(rules) => rules.to_owned(),
            None => match context.resolve(path, &mut Seen::new())? {
                Some((_, Node { kind: Kind::File(content), .. })) if content.size() > MAX_IGNORE_BYTES => {
                    return Err(Error::Archive(format!("its {IGNORE_FILE} is larger than 1 MiB")));
                }
                Some((_, Node { kind: Kind::File(content), .. })) => {
                    io::read_to_string(content.open()?).map_err(reading(path))?
                }
                _ => String::new(),
            },
        };
        context.ignoring(&rules)
    }

    fn ignoring(self, rules: &str) -> Result<Self> {
        Ok(Self { ignore: Ignore::parse(rules).map_err(Error::Ignore)?, ..self })
    }

    /// Returns everything in the context, without an entry for its root.
    pub fn contents(&self) -> Result<Files> {
        let mut all = Files::default();
        for name in self.tree.names_in(Path::new(""))? {
            self.walk(PathBuf::from(&name), PathBuf::from(name), &mut all, &mut Seen::new())?;
        }
        Ok(all)
    }

    /// Returns each file or folder that a source names, under its last name and with all that it holds. A pattern may
    /// match nothing, as in Docker.
    pub fn select(&self, source: &str) -> Result<Vec<Files>> {
        self.select_noting(source, &mut Seen::new())
    }

    /// Returns a part of the context in which these sources select the same as in all of it. An error comes with the
    /// label of its source.
    pub fn needed_for<'a, L>(
        &self,
        sources: impl IntoIterator<Item = (L, &'a str)>,
    ) -> std::result::Result<Files, (L, Error)> {
        let mut seen = Seen::new();
        for (label, source) in sources {
            self.select_noting(source, &mut seen).map_err(|error| (label, error))?;
        }
        Ok(Files(seen.into_iter().collect()))
    }

    fn select_noting(&self, written: &str, seen: &mut Seen) -> Result<Vec<Files>> {
        let source = clean(written).ok_or_else(|| Error::Outside(written.into()))?;
        let mut selected = Vec::new();
        for name in self.matches(&source)? {
            let Some((path, _)) = self.resolve(&name, seen)? else { continue };
            let mut files = Files::default();
            self.walk(name.file_name().unwrap_or("context".as_ref()).into(), path, &mut files, seen)?;
            selected.extend((!files.0.is_empty()).then_some(files));
        }
        if selected.is_empty() && !pattern::is_pattern(&source) {
            return Err(Error::NotFound(written.into()));
        }
        Ok(selected)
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
                if let Some((folder, Node { kind: Kind::Folder, .. })) = self.resolve(&name, &mut Seen::new())? {
                    let found = self.tree.names_in(&folder)?.into_iter();
                    below.extend(found.filter(|one| pattern.matches(&one.to_string_lossy())).map(|one| name.join(one)));
                }
            }
            names = below;
        }
        Ok(names)
    }

    /// Follows the symbolic links in a source's own path, as Docker does, and refuses one that leads out of the context.
    fn resolve(&self, name: &Path, seen: &mut Seen) -> Result<Option<(PathBuf, Node)>> {
        let (mut resolved, mut rest, mut links) = (PathBuf::new(), name.to_owned(), 0);
        loop {
            let Some(node) = self.visible(&resolved)? else { return Ok(None) };
            let mut parts = rest.components();
            match (&node.kind, parts.next()) {
                (Kind::Link(target), _) if links < MAX_LINKS => {
                    (rest, links) = (target.join(&rest), links + 1);
                    seen.insert(resolved.clone(), node);
                    resolved.pop();
                    continue;
                }
                (Kind::Link(_), _) => return Err(Error::Outside(name.to_owned())),
                (_, None) => return Ok(Some((resolved, node))),
                (Kind::File(_), Some(_)) => return Ok(None),
                (Kind::Folder, Some(part)) => {
                    seen.insert(resolved.clone(), node.clone());
                    match part {
                        Component::Normal(part) => resolved.push(part),
                        Component::CurDir => {}
                        Component::ParentDir if resolved.pop() => {}
                        _ => return Err(Error::Outside(name.to_owned())),
                    }
                }
            }
            rest = parts.as_path().to_owned();
        }
    }

    /// An excluded folder stays visible if an exception may match something inside it.
    fn visible(&self, path: &Path) -> Result<Option<Node>> {
        let is_excluded = self.ignore.excludes(path);
        if is_excluded && !self.ignore.may_include_below(path) {
            return Ok(None);
        }
        Ok(self.tree.node(path)?.filter(|node| !is_excluded || matches!(node.kind, Kind::Folder)))
    }

    /// Collects what is at and below `path`, under `name`. It follows no link.
    fn walk(&self, name: PathBuf, path: PathBuf, files: &mut Files, seen: &mut Seen) -> Result<()> {
        let Some(node) = self.visible(&path)? else { return Ok(()) };
        files.0.push((name.clone(), node.clone()));
        if matches!(node.kind, Kind::Folder) {
            let before = files.0.len();
            for child in self.tree.names_in(&path)? {
                self.walk(name.join(&child), path.join(&child), files, seen)?;
            }
            if files.0.len() == before && self.ignore.excludes(&path) {
                files.0.pop();
                return Ok(());
            }
        }
        seen.insert(path, node);
        Ok(())
    }
}
