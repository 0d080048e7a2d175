//! Reads the operator's keys and the teams' keys from their files, and reads both again while the server runs.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::API_KEY_HEADER;
use aenv_orchestrator::{Quota, Team};
use aenv_service::tasks::{run_blocking, spawn_essential};
use http::{HeaderMap, StatusCode};
use parking_lot::RwLock;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::control::ApiError;

pub const OPERATOR_FILE: &str = "api-key";
pub const TEAMS_FILE: &str = "teams.toml";
const SHORTEST: usize = 16;
const HASHED: &str = "sha256:";
const READ_INTERVAL: Duration = Duration::from_secs(1);

/// The error never quotes its file, where any text may be a key.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("cannot use {path}: {problem}")]
pub struct KeyError {
    path: PathBuf,
    problem: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    keys: Vec<String>,
    #[serde(default)]
    quota: Quota,
}

#[derive(Default, PartialEq)]
struct Table {
    /// Only hashes are compared, so the time that takes says nothing of a key.
    teams: HashMap<[u8; 32], Team>,
    quotas: HashMap<Team, Quota>,
}

impl Table {
    fn add(&mut self, team: &Team, key: &str) -> Result<(), String> {
        let mut hash = Sha256::digest(key).into();
        if let Some(digits) = key.strip_prefix(HASHED) {
            hex::decode_to_slice(digits, &mut hash as &mut [u8; 32])
                .map_err(|_| "a hash is sha256: and 64 hex digits")?;
        } else if key.len() < SHORTEST || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a key is one word of {SHORTEST} or more characters"));
        }
        match self.teams.insert(hash, team.clone()) {
            Some(other) if other != *team => Err("it has a key that is also the operator's or another team's".into()),
            _ => Ok(()),
        }
    }

    fn add_operator(&mut self, text: &str) -> Result<(), String> {
        let mut keys = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let added = keys.try_for_each(|key| self.add(&Team::Operator, key));
        let added = added.and(if self.teams.is_empty() { Err("it has no key".into()) } else { Ok(()) });
        added.map_err(|problem| problem + "; delete the file and restart to get a new one")
    }

    fn add_teams(&mut self, text: &str) -> Result<(), String> {
        let entries: BTreeMap<String, Entry> = toml::from_str(text).map_err(|error| {
            let line = 1 + text[..error.span().map_or(0, |span| span.start)].matches('\n').count();
            format!(
                "line {line} does not fit: a team is a TOML table with a list `keys`, and a table `quota` of whole numbers \
                 for sandboxes, cpus, memory_mb, paused, snapshots, templates or volumes"
            )
        })?;
        for (name, Entry { keys, quota }) in entries {
            let team = Team::named(&name).map_err(|error| error.to_string())?;
            keys.iter()
                .try_for_each(|key| self.add(&team, key))
                .map_err(|problem| format!("team {team}: {problem}"))?;
            self.quotas.insert(team, quota);
        }
        Ok(())
    }
}

pub struct Keys {
    operator_file: PathBuf,
    teams_file: PathBuf,
    table: RwLock<Table>,
    problem: RwLock<Option<KeyError>>,
}

impl Keys {
    /// Makes the operator's key if there is none.
    pub fn open(operator_file: PathBuf, teams_file: PathBuf) -> Result<Self, KeyError> {
        create(&operator_file, operator_file.parent().unwrap_or(&operator_file))
            .map_err(|error| KeyError { path: operator_file.clone(), problem: error.to_string() })?;
        let keys = Self { operator_file, teams_file, table: Default::default(), problem: Default::default() };
        *keys.table.write() = keys.read()?;
        Ok(keys)
    }

    pub fn team_of(&self, headers: &HeaderMap) -> Result<Team, ApiError> {
        let refuse = |problem| {
            let message = format!("{problem}; ask the operator for one, or run `aenv env` on the node");
            ApiError::new(StatusCode::UNAUTHORIZED, message)
        };
        let hash: [u8; 32] =
            Sha256::digest(headers.get(API_KEY_HEADER).ok_or_else(|| refuse("the X-API-Key header is missing"))?)
                .into();
        self.table.read().teams.get(&hash).cloned().ok_or_else(|| refuse("the API key is not this node's"))
    }

    /// Why the files as they are now are not in use.
    pub fn problem(&self) -> Option<String> {
        self.problem.read().as_ref().map(KeyError::to_string)
    }

    pub fn quota(&self, team: &Team) -> Quota {
        self.table.read().quotas.get(team).copied().unwrap_or_default()
    }

    /// Calls `set_quotas` with the quotas, now and whenever they change.
    pub fn follow(self: Arc<Self>, set_quotas: impl Fn(HashMap<Team, Quota>) + Send + Sync + 'static) {
        set_quotas(self.table.read().quotas.clone());
        let refresh = Arc::new(move || self.refresh(&set_quotas));
        // If this loop ended, a revoked key would stay valid.
        spawn_essential("reload the API keys", async move {
            loop {
                tokio::time::sleep(READ_INTERVAL).await;
                let refresh = refresh.clone();
                run_blocking(move || refresh()).await;
            }
        });
    }

    fn refresh(&self, set_quotas: impl FnOnce(HashMap<Team, Quota>)) {
        let problem = self.read().map(|table| {
            if table != *self.table.read() {
                tracing::info!("there are now {} API keys and {} teams", table.teams.len(), table.quotas.len());
                set_quotas(table.quotas.clone());
                *self.table.write() = table;
            }
        });
        let problem = problem.err();
        if let Some(new) = problem.as_ref().filter(|_| problem != *self.problem.read()) {
            tracing::error!("the former API keys stay in use: {new}");
        }
        *self.problem.write() = problem;
    }

    fn read(&self) -> Result<Table, KeyError> {
        let mut table = Table::default();
        let mut add = |path: &PathBuf, add: fn(&mut Table, &str) -> Result<(), String>| {
            let text = match fs::read_to_string(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
                text => text.map_err(|error| error.to_string()),
            };
            let added = text.and_then(|text| add(&mut table, text.trim_start_matches('\u{feff}')));
            added.map_err(|problem| KeyError { path: path.clone(), problem })
        };
        add(&self.operator_file, Table::add_operator)?;
        add(&self.teams_file, Table::add_teams)?;
        Ok(table)
    }
}

fn create(path: &Path, folder: &Path) -> io::Result<()> {
    if !path.try_exists()? {
        // Some SDK versions accept only this form.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "e2b_{}", hex::encode(rand::random::<[u8; 20]>()))?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        tracing::info!("made an API key, in {}", path.display());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const KEY: &str = "e2b_0123456789abcdef";

    fn open(dir: &Path) -> Result<Keys, KeyError> {
        Keys::open(dir.join(OPERATOR_FILE), dir.join(TEAMS_FILE))
    }

    fn team(keys: &Keys, key: &str) -> Option<String> {
        let headers = HeaderMap::from_iter([(API_KEY_HEADER.parse().unwrap(), key.parse().unwrap())]);
        keys.team_of(&headers).ok().map(|team| team.to_string())
    }

    #[test]
    fn a_key_is_made_once_and_kept_private() {
        let dir = tempfile::tempdir().unwrap();
        open(dir.path()).unwrap();
        let path = dir.path().join(OPERATOR_FILE);
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(hex::decode(text.trim().strip_prefix("e2b_").unwrap()).unwrap().len(), 20);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

        let again = open(dir.path()).unwrap();
        assert_eq!((team(&again, text.trim()), team(&again, "")), (Some(String::new()), None));
    }

    #[test]
    fn edited_files_read_like_clean_ones_and_an_empty_one_opens_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let hash = format!("sha256:{}", hex::encode(Sha256::digest("short")));
        fs::write(dir.path().join(OPERATOR_FILE), format!("\u{feff}{KEY}\r\n\r\n{KEY}2\r\n")).unwrap();
        fs::write(dir.path().join(TEAMS_FILE), format!("\u{feff}[red]\r\nkeys = ['{hash}']\r\n")).unwrap();
        let keys = open(dir.path()).unwrap();
        let teams = [KEY, &format!("{KEY}2"), "short", &hash].map(|key| team(&keys, key));
        assert_eq!(teams, [Some("".into()), Some("".into()), Some("red".into()), None]);
        fs::write(dir.path().join(OPERATOR_FILE), "\r\n").unwrap();
        assert!(open(dir.path()).is_err());
    }

    #[test]
    fn a_bad_file_changes_nothing_and_is_not_quoted() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(TEAMS_FILE), format!("red.keys = ['{KEY}']")).unwrap();
        let keys = open(dir.path()).unwrap();
        for (text, said) in [
            (format!("[red]\nkeys = '{KEY}'"), "line 2"),
            (format!("[red]\nkeys = []\nquota.{KEY} = 1"), "line 3"),
            (format!("red.keys = ['{KEY}']\nblue.keys = ['{KEY}']"), "another team's"),
            (format!("red.keys = ['{KEY} ']"), "one word"),
            ("'a@b'.keys = []".to_owned(), "a team's name"),
        ] {
            fs::write(dir.path().join(TEAMS_FILE), text).unwrap();
            keys.refresh(|_| panic!("nothing may change"));
            let problem = keys.problem().unwrap();
            assert!(problem.contains(said) && !problem.contains(KEY), "{problem}");
            assert_eq!(team(&keys, KEY).unwrap(), "red");
        }
    }
}
