//! Whose a sandbox, snapshot, template, secret or volume is, and how much a team may have.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::{Error, Result};

const MAX_NAME_BYTES: usize = 63;
/// No name or id that a client may choose has this.
const SEPARATOR: char = '@';

/// Each has names of its own. The default is the operator, who may also use by its id what is any team's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Team(String);

impl Team {
    pub const OPERATOR: Self = Self(String::new());

    pub fn named(name: &str) -> Result<Self> {
        let fits = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(fits) {
            return Err(Error::Invalid { what: "a team's name", rule: "1 to 63 of a-z 0-9 _ -" });
        }
        Ok(Self(name.to_owned()))
    }

    /// Empty for the operator.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_operator(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sees(&self, owner: &Self) -> bool {
        self.is_operator() || self == owner
    }

    /// What this team's name for something is among those of all teams.
    pub(crate) fn scope(&self, name: &str) -> String {
        if self.is_operator() { name.to_owned() } else { format!("{}{SEPARATOR}{name}", self.0) }
    }

    pub(crate) fn unscope(scoped: &str) -> (Self, &str) {
        scoped.split_once(SEPARATOR).map_or((Self::OPERATOR, scoped), |(team, name)| (Self(team.to_owned()), name))
    }

    /// Scopes a hash by the team, and returns 64 hex digits.
    pub(crate) fn scope_hash(&self, hash: &str) -> String {
        if self.is_operator() { hash.to_owned() } else { hex::encode(Sha256::digest(self.scope(hash))) }
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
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
            Some(most) if has() as u64 >= most => Err(Error::OverQuota { team: self.clone(), what, most }),
            _ => Ok(()),
        }
    }
}
