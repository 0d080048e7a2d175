//! What clients upload for their builds: the tars of COPY steps, and image archives.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::InspectReader;

use super::names::likely_template_id;
use crate::model::{Error, Result, StorageError, Team, TemplateError};

const MAX_BYTES: u64 = 64 << 30;
const KEPT_FOR: Duration = Duration::from_secs(86_400);

/// A folder of files, each named by a hash that its client chose, and by its team.
///
/// The hash of E2B's SDKs leaves out the files' times, which `make` and the like go by. So only an upload whose hash is
/// the SHA-256 of its bytes stands in for a later one.
pub struct Files(PathBuf);

/// The names that an upload may have.
struct Paths {
    /// Its hash covers all of it.
    exact: PathBuf,
    /// Otherwise, the newest with that hash.
    newest: PathBuf,
    /// A second name for that, by which a template's next build finds its own upload among those of other templates.
    of_template: PathBuf,
}

impl Files {
    pub(crate) fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).map_err(|source| Error::Folder { path: folder.clone(), source })?;
        Ok(Self(folder))
    }

    /// Whether the client need not send it again. One that is there stays for another day.
    pub fn has(&self, team: &Team, template: &str, hash: &str) -> Result<bool> {
        Ok(touch(&self.paths(team, template, hash)?.exact).is_ok())
    }

    /// It appears whole or not at all.
    pub async fn save(&self, team: &Team, template: &str, hash: &str, content: impl AsyncRead + Unpin) -> Result<()> {
        let paths = self.paths(team, template, hash)?;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::StorageFull => {
                StorageError::DiskFull("the disk that holds uploads is full; free some of it".to_owned()).into()
            }
            _ => Error::io("save an upload")(error),
        };
        let (file, partial) = tempfile::NamedTempFile::new_in(&self.0).map_err(failed)?.into_parts();
        let (mut file, mut digest) = (tokio::fs::File::from_std(file), Sha256::new());
        let content = InspectReader::new(content.take(MAX_BYTES + 1), |bytes| digest.update(bytes));
        let mut content = tokio::io::BufReader::with_capacity(1 << 20, content);
        if tokio::io::copy_buf(&mut content, &mut file).await.map_err(failed)? > MAX_BYTES {
            return Err(Error::Invalid { what: "an upload", rule: "at most 64 GiB" });
        }
        file.sync_all().await.map_err(failed)?;
        if hex::encode(digest.finalize()).eq_ignore_ascii_case(hash) {
            return partial.persist(paths.exact).map_err(|error| failed(error.error));
        }
        let link = tempfile::Builder::new().make_in(&self.0, |path| fs::hard_link(&partial, path)).map_err(failed)?;
        link.persist(paths.of_template).map_err(|error| failed(error.error))?;
        partial.persist(paths.newest).map_err(|error| failed(error.error))
    }

    /// Gives an upload to a starting build. Later uploads do not change the file, and the path has the same contents.
    pub(super) fn take(&self, team: &Team, template: &str, hash: &str) -> Result<(File, PathBuf)> {
        let Paths { exact, newest, of_template } = self.paths(team, template, hash)?;
        let own = File::open(&of_template).and_then(|file| fs::remove_file(of_template).map(|()| file));
        let found = [exact, newest].into_iter().find_map(|path| Some((touch(&path).ok()?, path)));
        let (file, path) = found.ok_or_else(|| TemplateError::NoFiles(hash.to_owned()))?;
        Ok((own.unwrap_or(file), path))
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0
    }

    fn paths(&self, team: &Team, template: &str, hash: &str) -> Result<Paths> {
        if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid { what: "the hash of an upload", rule: "64 hex digits" });
        }
        let newest = self.0.join(team.scope_hash(hash));
        Ok(Paths {
            exact: newest.with_extension("exact"),
            of_template: newest.with_extension(likely_template_id(template)),
            newest,
        })
    }

    pub(crate) fn delete_old(&self) -> io::Result<()> {
        let delete_if_old = |entry: fs::DirEntry| match entry.metadata()?.modified()?.elapsed() {
            Ok(age) if age > KEPT_FOR => fs::remove_file(entry.path()),
            _ => Ok(()),
        };
        for entry in fs::read_dir(&self.0)? {
            match delete_if_old(entry?) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

fn touch(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    file.set_modified(SystemTime::now()).map(|()| file)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::templates::template_id;

    #[tokio::test]
    async fn only_an_upload_that_its_hash_covers_serves_again_and_each_build_gets_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let (files, team) = (Files::open(folder.path().to_owned()).unwrap(), Team::Operator);
        let (exact, loose) = (hex::encode(Sha256::digest("tar")), "0".repeat(64));
        for (template, hash, content) in [("a", &exact, "tar"), ("a", &loose, "older"), ("b", &loose, "newer")] {
            files.save(&team, &template_id(template), hash, content.as_bytes()).await.unwrap();
        }
        assert!(files.has(&team, "c", &exact).unwrap() && !files.has(&team, "a", &loose).unwrap());
        assert!(!files.has(&Team::named("other").unwrap(), "a", &exact).unwrap());
        let take = |template, hash| io::read_to_string(files.take(&team, template, hash).unwrap().0).unwrap();
        assert_eq!([take("a", &loose), take("b", &loose), take("c", &loose)], ["older", "newer", "newer"]);
        assert_eq!(take("c", &exact), "tar");
    }
}
