//! A Dockerfile's COPY or ADD. It takes entries that are named by their paths in the source, and places those that match.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, BufRead, ErrorKind};
use std::path::{Path, PathBuf};

use aenv_proto::guest::CopyFiles;
use rustix::fs::Timestamps;

use super::pattern::Pattern;
use crate::archive::place::{self, Location};
use crate::archive::{Content, Entry, Kind, Reader, inside, invalid};
use crate::error::{Context, OsError};
use crate::paths::{self, is_folder};

pub fn from_tar(mut copy: CopyOperation, archive: impl BufRead) -> Result<(), OsError> {
    let mut archive = Reader::new(archive);
    while let Some(entry) = archive.next_entry().context("read the files to copy")? {
        copy.add(entry, &mut archive)?;
    }
    if !copy.matched {
        let action = format!("copy files to {}", copy.destination.display());
        return Err(invalid("nothing in the upload matches that source")).context(action);
    }
    copy.finish()
}

pub struct CopyOperation {
    pattern: Pattern,
    destination: PathBuf,
    into_folder: bool,
    was_there: bool,
    owner: (u32, u32),
    /// If this is set, `owner` gets only the folders that the tar does not list.
    keeps_owners: bool,
    mode: Option<u32>,
    matched: bool,
    /// Where each entry went, for the hard links to it.
    placed: HashMap<PathBuf, PathBuf>,
    /// The symbolic links that came with the upload, which the copy never follows. It does follow the image's own
    /// links, such as /bin to /usr/bin.
    links: HashSet<PathBuf>,
    folder_times: Vec<(PathBuf, Timestamps)>,
}

impl CopyOperation {
    pub fn new(request: &CopyFiles, pattern: &str, workdir: &Path, owner: (u32, u32)) -> Result<Self, OsError> {
        let action = format!("copy {pattern} to {}", request.destination);
        let destination = paths::resolve(Path::new("/"), &workdir.join(&request.destination)).context(&action)?;
        let last = request.destination.rsplit('/').next();
        Ok(Self {
            pattern: Pattern::new(pattern).context(&action)?,
            into_folder: matches!(last, Some("" | "." | "..")) || destination.is_dir(),
            was_there: destination.symlink_metadata().is_ok(),
            destination,
            owner,
            keeps_owners: request.keep_owners && request.owner.is_none(),
            mode: request.mode,
            matched: false,
            placed: HashMap::new(),
            links: HashSet::new(),
            folder_times: Vec::new(),
        })
    }

    pub fn add(&mut self, mut entry: Entry, content: &mut impl Content) -> Result<(), OsError> {
        let copied = self.entry(&mut entry, content);
        copied.context(format_args!("copy {} to {}", entry.name.display(), self.destination.display()))
    }

    pub fn finish(self) -> Result<(), OsError> {
        let set = self.folder_times.iter().try_for_each(|(folder, times)| place::set_times(folder, times));
        set.context("set the times of the copied folders")
    }

    fn entry(&mut self, entry: &mut Entry, content: &mut impl Content) -> io::Result<()> {
        let listed = inside(&entry.name)?;
        let Some(depth) = self.pattern.matched_depth(&listed) else { return Ok(()) };
        let below: PathBuf = listed.iter().skip(depth).collect();
        let is_match = below.as_os_str().is_empty();
        let first = !std::mem::replace(&mut self.matched, true);
        if !first && !self.into_folder {
            self.convert_to_folder()?;
        }
        // As in Docker, a matched folder's contents are copied, but not the folder itself.
        if !is_match || entry.kind == Kind::Folder {
            if first {
                paths::make_folder(&self.destination, Some(self.owner))?;
            }
            self.into_folder = true;
            if is_match {
                return Ok(());
            }
        }
        let path = match (is_match, self.into_folder) {
            (false, _) => self.locate(&below)?,
            (true, true) => self.locate(listed.file_name().ok_or_else(|| invalid("it has no name"))?.as_ref())?,
            (true, false) => {
                paths::make_folder(self.destination.parent().unwrap_or(&self.destination), Some(self.owner))?;
                self.destination.clone()
            }
        };

        if !self.keeps_owners {
            (entry.uid, entry.gid) = self.owner;
        }
        entry.mode = self.mode.map_or(entry.mode, |mode| mode & 0o7777);
        if let Kind::HardLink(target) = &mut entry.kind {
            let placed = self.placed.get(&inside(target)?);
            *target = placed.ok_or_else(|| invalid(format!("its target {} was not copied", target.display())))?.into();
            if *target == path {
                return Ok(());
            }
        }
        self.put(&path, entry, content)?;
        if entry.kind != Kind::Folder {
            let is_link = matches!(entry.kind, Kind::Symlink(_) | Kind::HardLink(_)) && path.is_symlink();
            _ = if is_link { self.links.insert(path.clone()) } else { self.links.remove(&path) };
            self.placed.insert(listed, path);
        }
        Ok(())
    }

    /// Handles a second match. The first one took the destination's name, so the destination now becomes a folder for
    /// both, as on E2B.
    fn convert_to_folder(&mut self) -> io::Result<()> {
        let Some((listed, placed)) = self.placed.iter_mut().next().filter(|_| !self.was_there) else {
            return Err(invalid("several files match, and the destination is a file; name a folder"));
        };
        let aside = self.destination.with_file_name(".aenv-first-match");
        *placed = self.destination.join(listed.file_name().unwrap_or_default());
        fs::rename(&self.destination, &aside)?;
        paths::make_folder(&self.destination, Some(self.owner))?;
        if self.links.remove(&self.destination) {
            self.links.insert(placed.clone());
        }
        self.into_folder = true;
        fs::rename(aside, placed)
    }

    /// Makes the parents of a path below the destination.
    fn locate(&self, below: &Path) -> io::Result<PathBuf> {
        let mut path = self.destination.clone();
        for name in below {
            if self.links.contains(&path) {
                return Err(invalid(format!("it escapes the root of the copy through the link {}", path.display())));
            }
            if !is_folder(&path) {
                let resolved = paths::resolve(Path::new("/"), &path)?;
                path = paths::make_folder(resolved, Some(self.owner))?;
            }
            path.push(name);
        }
        Ok(path)
    }

    fn put(&mut self, path: &Path, entry: &Entry, content: &mut impl Content) -> io::Result<()> {
        let location = Location::new(path);
        match location.create(entry, content) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => match (&entry.kind, is_folder(path)) {
                (Kind::Folder, true) => location.update_folder(entry)?,
                (Kind::Folder, false) if path.is_dir() => return Ok(()),
                (Kind::Folder, false) => return Err(invalid(format!("{} is not a folder", path.display()))),
                (_, true) => return Err(invalid(format!("a file cannot replace the folder {}", path.display()))),
                (_, false) => fs::remove_file(path).and_then(|()| location.create(entry, content))?,
            },
            created => created?,
        }
        if entry.kind == Kind::Folder {
            self.folder_times.push((path.to_owned(), entry.times.clone()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};

    use aenv_proto::guest::CopySource;
    use tar::EntryType::{Link, Symlink};
    use tempfile::tempdir;

    use super::*;
    use crate::archive::sample::{Tar, tree};

    fn copy_into(workdir: &Path, source: &str, destination: &str, mode: Option<u32>, tar: Tar) -> Result<(), String> {
        let (from, destination) = (CopySource::Tar(source.into()), destination.into());
        let request = CopyFiles { source: from, destination, owner: None, keep_owners: false, mode };
        let owner = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let copy = CopyOperation::new(&request, source, workdir, owner);
        copy.and_then(|copy| from_tar(copy, tar.bytes().as_slice())).map_err(|error| error.to_string())
    }

    fn copied(source: &str, destination: &str) -> Result<Vec<String>, String> {
        let workdir = tempdir().unwrap();
        fs::create_dir(workdir.path().join("old")).unwrap();
        let context = Tar::new().folder("./").file("a.py", "1").file("b.py", "2").folder("d/").file("d/x", "3");
        copy_into(workdir.path(), source, destination, None, context.link(Symlink, "d/l", "x"))?;
        Ok(tree(workdir.path()))
    }

    #[test]
    fn sources_land_where_docker_puts_them() {
        assert_eq!(copied("a.py", "n/c").unwrap(), ["n/", "n/c=1", "old/"]);
        assert_eq!(copied("a.py", "n/").unwrap(), ["n/", "n/a.py=1", "old/"]);
        assert_eq!(copied("d/x", "old").unwrap(), ["old/", "old/x=3"]);
        assert_eq!(copied("d", "n").unwrap(), ["n/", "n/l>x", "n/x=3", "old/"]);
        assert_eq!(copied("*.py", ".").unwrap(), ["a.py=1", "b.py=2", "old/"]);
        assert_eq!(copied("*", "old").unwrap(), ["old/", "old/a.py=1", "old/b.py=2", "old/l>x", "old/x=3"]);
        assert_eq!(copied(".", ".").unwrap(), ["a.py=1", "b.py=2", "d/", "d/l>x", "d/x=3", "old/"]);
        assert_eq!(copied("*.py", "n").unwrap(), ["n/", "n/a.py=1", "n/b.py=2", "old/"]);
        assert_eq!(copied("*", "n").unwrap(), ["n/", "n/a.py=1", "n/b.py=2", "n/l>x", "n/x=3", "old/"]);
        assert!(copied("*.rs", "n").unwrap_err().contains("nothing in the upload matches"));
    }

    #[test]
    fn folders_merge_through_the_images_links() {
        let workdir = tempdir().unwrap();
        copy_into(workdir.path(), ".", ".", None, Tar::new().file("usr/kept", "1").file("usr/a", "1")).unwrap();
        symlink("usr", workdir.path().join("bin")).unwrap();
        let tar = Tar::new().folder("r/bin").file("r/bin/a", "2").link(Link, "r/b", "r/bin/a");
        copy_into(workdir.path(), "r", ".", Some(0o600), tar).unwrap();
        assert_eq!(tree(workdir.path()), ["b=2", "bin>usr", "usr/", "usr/a=2", "usr/kept=1"]);
        let linked = workdir.path().join("b").metadata().unwrap();
        assert_eq!((linked.mode() & 0o7777, linked.nlink()), (0o600, 2));
    }

    #[test]
    fn no_entry_leaves_the_destination() {
        for tar in [Tar::new().file("../x", "1"), Tar::new().link(Symlink, "up", "..").file("up/x", "1")] {
            let workdir = tempdir().unwrap();
            assert!(copy_into(workdir.path(), ".", "n", None, tar).unwrap_err().contains("escapes the root"));
            assert!(!workdir.path().join("x").exists());
        }
    }
}
