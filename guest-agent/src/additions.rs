//! Adds to an image what E2B's SDKs expect and container runtimes supply: the account `user`, and local host names.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use crate::accounts::ADDED_MARK;
use crate::error::{Context, OsError};
use crate::paths;

const FIRST_ORDINARY_ID: u32 = 1000;
const MAX_NAME_BYTES: usize = 32;

/// Adds the host names and the root account. It is safe to repeat, because a disk that has booted before may boot
/// again.
pub fn complete(hostname: &str) -> Result<(), OsError> {
    let etc = paths::make_folder("/etc", None).context("create /etc")?;
    add_host_names(&etc, hostname).and(add_root(&etc))
}

/// Adds the account `user`. Call this as late as possible, since a build's steps may want that name or the first free
/// uid.
pub fn add_user() -> Result<(), OsError> {
    if let Some((uid, gid)) = add_account(Path::new("/etc"), "user", ADDED_MARK)? {
        if Path::new("/etc/sudoers.d").is_dir() {
            let rule = OpenOptions::new().create(true).append(true).mode(0o440).open("/etc/sudoers.d/aenv-user");
            rule.and_then(|mut rule| rule.write_all(b"user ALL=(ALL:ALL) NOPASSWD: ALL\n"))
                .context("let user run sudo")?;
        }
        let home = paths::make_folder("/home/user", None);
        home.and_then(|home| chown(home, Some(uid), Some(gid))).context("create /home/user")?;
    }
    Ok(())
}

/// Adds the account that a build's USER step names, as `useradd --create-home` would.
pub fn add_named(name: &str) -> Result<(), OsError> {
    if Table::read("/etc/passwd".into())?.id_of(name).is_some() {
        return Ok(());
    }
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !is_plain || name.starts_with(['.', '-']) || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        let rule = "its name must be up to 32 of A-Z a-z 0-9 . _ - and start with neither . nor -";
        return Err(io::Error::new(io::ErrorKind::InvalidData, rule)).context(format_args!("add the user {name:?}"));
    }
    let home = Path::new("/home").join(name);
    match add_account(Path::new("/etc"), name, "")? {
        Some(owner) => make_home(&home, owner).context(format_args!("create {}", home.display())),
        None => Ok(()),
    }
}

fn make_home(home: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    let (is_new, skeleton) = (!home.exists(), Path::new("/etc/skel"));
    let home = paths::make_folder(home, None)?;
    if is_new && skeleton.is_dir() {
        copy_contents(skeleton, &home, (uid, gid))?;
    }
    chown(home, Some(uid), Some(gid))
}

fn copy_contents(from: &Path, to: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (found, copy) = (entry.metadata()?, to.join(entry.file_name()));
        if found.is_dir() {
            fs::create_dir(&copy)?;
            fs::set_permissions(&copy, found.permissions())?;
            copy_contents(&entry.path(), &copy, (uid, gid))?;
        } else if found.is_symlink() {
            symlink(fs::read_link(entry.path())?, &copy)?;
        } else if found.is_file() {
            fs::copy(entry.path(), &copy)?;
        } else {
            continue;
        }
        lchown(copy, Some(uid), Some(gid))?;
    }
    Ok(())
}

fn add_host_names(etc: &Path, hostname: &str) -> Result<(), OsError> {
    let mut hosts = Table::read(etc.join("hosts"))?;
    for (address, name) in [("127.0.0.1", "localhost"), ("::1", "ip6-localhost"), ("127.0.1.1", hostname)] {
        let entries = hosts.text.lines().filter_map(|line| line.split('#').next());
        if !entries.flat_map(|entry| entry.split_whitespace().skip(1)).any(|known| known == name) {
            hosts.append(&format!("{address}\t{name}"))?;
        }
    }
    Ok(())
}

fn add_root(etc: &Path) -> Result<(), OsError> {
    for (file, record) in [("passwd", "root:x:0:0:root:/root:/bin/sh"), ("group", "root:x:0:")] {
        let mut table = Table::read(etc.join(file))?;
        if table.id_of("root").is_none() {
            table.append(record)?;
        }
    }
    Ok(())
}

/// Adds an account, and returns its uid and gid if it is new.
fn add_account(etc: &Path, name: &str, comment: &str) -> Result<Option<(u32, u32)>, OsError> {
    let mut passwd = Table::read(etc.join("passwd"))?;
    let mut group = Table::read(etc.join("group"))?;
    if passwd.id_of(name).is_some() {
        return Ok(None);
    }

    let uid = passwd.free_id(FIRST_ORDINARY_ID);
    let gid = match group.id_of(name) {
        Some(gid) => gid,
        None => {
            let gid = group.free_id(uid);
            group.append(&format!("{name}:x:{gid}:"))?;
            gid
        }
    };
    passwd.append(&format!("{name}:x:{uid}:{gid}:{comment}:/home/{name}:/bin/bash"))?;
    // PAM rejects an account that the shadow file does not list, even where no password is asked for.
    if etc.join("shadow").exists() {
        Table::read(etc.join("shadow"))?.append(&format!("{name}:*:::::::"))?;
    }
    Ok(Some((uid, gid)))
}

/// A file of one record a line. It is only ever appended to, so the image's own bytes stay as they are.
struct Table {
    path: PathBuf,
    text: String,
}

impl Table {
    fn read(path: PathBuf) -> Result<Self, OsError> {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.context(format_args!("read {}", path.display()))?,
        };
        Ok(Self { path, text: String::from_utf8_lossy(&bytes).into_owned() })
    }

    fn append(&mut self, record: &str) -> Result<(), OsError> {
        let separator = if self.text.is_empty() || self.text.ends_with('\n') { "" } else { "\n" };
        let addition = format!("{separator}{record}\n");
        self.text.push_str(&addition);
        // The file may be a link into a folder that the image lacks.
        let file = paths::resolve(Path::new("/"), &self.path).and_then(|path| {
            paths::make_folder(path.parent().unwrap_or(&path), None)?;
            OpenOptions::new().create(true).append(true).open(path)
        });
        file.and_then(|mut file| file.write_all(addition.as_bytes()))
            .context(format_args!("add to {}", self.path.display()))
    }

    fn ids(&self) -> impl Iterator<Item = (&str, u32)> {
        self.text.lines().filter_map(|line| {
            let mut fields = line.split(':');
            Some((fields.next()?, fields.nth(1)?.parse().ok()?))
        })
    }

    fn id_of(&self, name: &str) -> Option<u32> {
        self.ids().find_map(|(known, id)| (known == name).then_some(id))
    }

    fn free_id(&self, mut candidate: u32) -> u32 {
        while self.ids().any(|(_, id)| id == candidate) {
            candidate += 1;
        }
        candidate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_takes_the_first_free_ids_once() {
        let etc = tempfile::tempdir().unwrap();
        let passwd = "root:x:0:0::/root:/bin/bash\nnode:x:1000:1000::/home/node:/bin/sh";
        fs::write(etc.path().join("passwd"), passwd).unwrap();
        fs::write(etc.path().join("group"), "root:x:0:\nnode:x:1000:\ndocker:x:1001:\n").unwrap();

        assert_eq!(add_account(etc.path(), "user", ADDED_MARK).unwrap(), Some((1001, 1002)));
        assert_eq!(add_account(etc.path(), "user", ADDED_MARK).unwrap(), None);
        assert_eq!(
            fs::read_to_string(etc.path().join("passwd")).unwrap(),
            format!("{passwd}\nuser:x:1001:1002:aenv:/home/user:/bin/bash\n")
        );
    }

    #[test]
    fn only_missing_host_names_are_added() {
        let etc = tempfile::tempdir().unwrap();
        let hosts = "127.0.0.1 localhost # not sandbox\n::1 localhost ip6-localhost\n";
        fs::write(etc.path().join("hosts"), hosts).unwrap();
        add_host_names(etc.path(), "sandbox").unwrap();
        add_host_names(etc.path(), "sandbox").unwrap();
        assert_eq!(fs::read_to_string(etc.path().join("hosts")).unwrap(), format!("{hosts}127.0.1.1\tsandbox\n"));
    }
}
