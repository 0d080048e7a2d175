//! Adds to an image what E2B's SDKs presume and container runtimes supply: the account `user`, and local host names.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use crate::accounts::ADDED_MARK;
use crate::error::{Context, OsError};
use crate::paths;

const FIRST_ORDINARY_ID: u32 = 1000;

/// Safe to repeat, because a disk that has booted before may boot again.
pub fn complete(hostname: &str) -> Result<(), OsError> {
    let etc = paths::make_folder("/etc", None).context("create /etc")?;
    add_host_names(&etc, hostname).and(add_root(&etc))
}

/// As late as can be, since a build's steps may want that name or the first free uid for an account of their own.
pub fn add_user() -> Result<(), OsError> {
    if let Some((uid, gid)) = add_account(Path::new("/etc"))? {
        let home = paths::make_folder("/home/user", None);
        home.and_then(|home| chown(home, Some(uid), Some(gid))).context("create /home/user")?;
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

/// Returns the uid and gid of `user` if the account is new.
fn add_account(etc: &Path) -> Result<Option<(u32, u32)>, OsError> {
    let mut passwd = Table::read(etc.join("passwd"))?;
    let mut group = Table::read(etc.join("group"))?;
    if passwd.id_of("user").is_some() {
        return Ok(None);
    }

    let uid = passwd.free_id(FIRST_ORDINARY_ID);
    let gid = match group.id_of("user") {
        Some(gid) => gid,
        None => {
            let gid = group.free_id(uid);
            group.append(&format!("user:x:{gid}:"))?;
            gid
        }
    };
    passwd.append(&format!("user:x:{uid}:{gid}:{ADDED_MARK}:/home/user:/bin/bash"))?;
    // PAM turns away an account that the shadow file does not list, even where no password is asked for.
    if etc.join("shadow").exists() {
        Table::read(etc.join("shadow"))?.append("user:*:::::::")?;
    }
    if etc.join("sudoers.d").is_dir() {
        let rule = OpenOptions::new().create(true).append(true).mode(0o440).open(etc.join("sudoers.d/aenv-user"));
        rule.and_then(|mut rule| rule.write_all(b"user ALL=(ALL:ALL) NOPASSWD: ALL\n")).context("let user run sudo")?;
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

        assert_eq!(add_account(etc.path()).unwrap(), Some((1001, 1002)));
        assert_eq!(add_account(etc.path()).unwrap(), None);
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
