//! Users and groups. A static binary has no NSS, and commands may add accounts, so the files are read for each request.

use std::fs::File;
use std::io::Read;

use crate::error::{Context, OsError};
use crate::paths::is_absent;

/// The comment of the account that the agent adds to an image.
pub const ADDED_MARK: &str = "aenv";

const MAX_TABLE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("the user {0:?} is not in /etc/passwd; create it, or name another user or a uid")]
    NoUser(String),
    #[error("the group {0:?} is not in /etc/group; create it, or name another group or a gid")]
    NoGroup(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn read() -> Result<Self, OsError> {
        Ok(Self { passwd: read_table("/etc/passwd")?, group: read_table("/etc/group")? })
    }

    /// Looks up a name or uid with an optional `:group`, by the rules of an OCI image's `User`: a uid needs no entry,
    /// and naming a group drops the supplementary ones.
    pub fn user(&self, spec: &str) -> Result<User, AccountError> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let name = if name.is_empty() { "0" } else { name };
        let uid = id_of(name);
        let by_name = self.users().find(|(user, _)| user.name == name);
        // An image that says `USER 1000` does not mean the account that the agent has added with that uid.
        let by_uid = || self.users().find(|(user, added)| Some(user.uid) == uid && !added);
        let listed = by_name.or_else(by_uid).map(|(user, _)| user);
        let unlisted = || Some(User { name: name.into(), uid: uid?, gid: 0, groups: Vec::new(), home: "/".into() });
        let mut user = listed.or_else(unlisted).ok_or_else(|| AccountError::NoUser(name.into()))?;
        if group.is_empty() {
            let joined = records(&self.group).filter(|record| record.rest.split(',').any(|member| member == user.name));
            user.groups = joined.map(|record| record.id).filter(|gid| *gid != user.gid).collect();
        } else {
            let listed = records(&self.group).find(|record| record.name == group).map(|record| record.id);
            user.gid = listed.or_else(|| id_of(group)).ok_or_else(|| AccountError::NoGroup(group.into()))?;
        }
        user.groups.insert(0, user.gid);
        Ok(user)
    }

    /// Looks up an owner by the rules of `COPY --chown`, where a uid with no group is the gid too.
    pub fn owner(&self, spec: &str) -> Result<(u32, u32), AccountError> {
        parse_id(spec).map_or_else(|| self.user(spec).map(|user| (user.uid, user.gid)), |id| Ok((id, id)))
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_in(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_in(&self.group, gid)
    }

    /// Lists the users, each with whether the agent added it.
    fn users(&self) -> impl Iterator<Item = (User, bool)> {
        records(&self.passwd).filter_map(|record| {
            let mut fields = record.rest.split(':');
            let gid = parse_id(fields.next()?)?;
            let added = fields.next() == Some(ADDED_MARK);
            let home = fields.next().filter(|home| home.starts_with('/')).unwrap_or("/");
            Some((User { name: record.name.into(), uid: record.id, gid, groups: Vec::new(), home: home.into() }, added))
        })
    }
}

struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: &'a str,
}

fn records(table: &str) -> impl Iterator<Item = Record<'_>> {
    table.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.splitn(4, ':');
        Some(Record { name: fields.next()?, id: parse_id(fields.nth(1)?)?, rest: fields.next().unwrap_or("") })
    })
}

/// The largest id tells the kernel to leave an id unchanged, which here would mean staying root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// A stage that starts from nothing has no tables, and root still means 0 there.
fn id_of(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { parse_id(name) }
}

fn name_in(table: &str, id: u32) -> String {
    records(table).find(|record| record.id == id).map_or_else(|| id.to_string(), |record| record.name.into())
}

fn read_table(path: &str) -> Result<String, OsError> {
    let mut bytes = Vec::with_capacity(4096);
    match File::open(path).and_then(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut bytes)) {
        Err(error) if is_absent(&error) => {}
        read => _ = read.context(format_args!("read {path}"))?,
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_resolve_as_in_an_oci_image() {
        let accounts = Accounts {
            passwd: "root:x:0:0::/root:/bin/sh\nbroken\nann:x:1000:100:Ann:/home/ann:/bin/sh\n\
                     user:x:1001:1001:aenv:/home/user:/bin/bash\n"
                .into(),
            group: "users:x:100:ann\nsudo:x:27:bob,ann\nvideo:x:44:anna\n".into(),
        };
        let resolve = |spec| accounts.user(spec).map(|user| (user.uid, user.gid, user.groups, user.home)).ok();
        assert_eq!(resolve("ann"), Some((1000, 100, vec![100, 27], "/home/ann".into())));
        assert_eq!(resolve("1000"), resolve("ann"));
        assert_eq!(resolve("ann:video"), Some((1000, 44, vec![44], "/home/ann".into())));
        assert_eq!(resolve("1001"), Some((1001, 0, vec![0], "/".into())));
        assert_eq!(resolve("user"), Some((1001, 1001, vec![1001], "/home/user".into())));
        assert_eq!(resolve("5:6"), Some((5, 6, vec![6], "/".into())));
        assert_eq!([resolve("bob"), resolve("ann:nope"), resolve("4294967295")], [None, None, None]);
    }
}
