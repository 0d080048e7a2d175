//! Whose a sandbox, snapshot, template, secret or volume is, and how much a team may have.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::errors::{CapacityError, Error, Result};

const MAX_NAME_BYTES: usize = 63;
/// No name or id that a client may choose has this.
const SEPARATOR: char = '@';

/// Who makes a request, or owns something. Each team has names of its own.
///
/// There is no default, so that no code gains the operator's rights by leaving a field out.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Team {
    /// The operator may also use what belongs to any other team, by its id.
    Operator,
    Named(String),
}

/// Records and messages give the operator an empty name.
impl From<String> for Team {
    fn from(name: String) -> Self {
        if name.is_empty() { Self::Operator } else { Self::Named(name) }
    }
}

impl From<Team> for String {
    fn from(team: Team) -> Self {
        team.as_str().to_owned()
    }
}

impl Team {
    /// A stored record that names no team is from before there were teams, and so is the operator's.
    pub(crate) fn of_old_record() -> Self {
        Self::Operator
    }

    /// Checks a name that a person has chosen.
    pub fn named(name: &str) -> Result<Self> {
        let fits = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(fits) {
            return Err(Error::Invalid { what: "a team's name", rule: "1 to 63 of a-z 0-9 _ -" });
        }
        Ok(Self::Named(name.to_owned()))
    }

    /// The name is empty for the operator.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Operator => "",
            Self::Named(name) => name,
        }
    }

    pub fn is_operator(&self) -> bool {
        *self == Self::Operator
    }

    pub fn sees(&self, owner: &Self) -> bool {
        self.is_operator() || self == owner
    }

    /// Prefixes one of this team's names, so that it differs from every name of another team.
    pub(crate) fn scope(&self, name: &str) -> String {
        if self.is_operator() { name.to_owned() } else { format!("{self}{SEPARATOR}{name}") }
    }

    pub(crate) fn unscope(scoped: &str) -> (Self, &str) {
        scoped.split_once(SEPARATOR).map_or((Self::Operator, scoped), |(team, name)| (team.to_owned().into(), name))
    }

    /// Scopes a hash by the team, and returns 64 hex digits.
    pub(crate) fn scope_hash(&self, hash: &str) -> String {
        if self.is_operator() { hash.to_owned() } else { hex::encode(Sha256::digest(self.scope(hash))) }
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The most that a team may have on a node, or in its cluster. What it has already stays when a quota is lowered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// These three count running sandboxes.
    pub sandboxes: Option<u64>,
    pub cpus: Option<u64>,
    pub memory_mb: Option<u64>,
    /// A pause is never refused, as a timeout may cause it. Creates are, while there are so many.
    pub paused: Option<u64>,
    pub snapshots: Option<u64>,
    pub templates: Option<u64>,
    pub volumes: Option<u64>,
}

impl Team {
    /// Refuses one more of something that stays until it is deleted.
    pub(crate) fn require_room(
        &self,
        what: &'static str,
        most: Option<u64>,
        has: impl FnOnce() -> usize,
    ) -> Result<()> {
        match most {
            Some(most) if has() as u64 >= most => {
                Err(CapacityError::OverQuota { team: self.clone(), what, most }.into())
            }
            _ => Ok(()),
        }
    }
}

#[test]
fn the_operator_is_stored_as_an_empty_name() {
    let teams = [Team::Operator, Team::named("red").unwrap()];
    assert_eq!(serde_json::to_string(&teams).unwrap(), r#"["","red"]"#);
    assert_eq!(serde_json::from_str::<[Team; 2]>(r#"["","red"]"#).unwrap(), teams);
    assert!(Team::named("").is_err());
}
