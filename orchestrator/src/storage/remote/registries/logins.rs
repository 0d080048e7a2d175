//! The logins for layers that stay in a registry. They are kept in this node's catalog, and never go to the store.

use std::collections::{BTreeMap, HashMap};

use aenv_oci::Login;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::catalog::{Catalog, Table};
use crate::model::{Result, Team};

/// How many logins are kept for each team and repository. The members of a team may each have their own.
const KEPT: usize = 8;

#[derive(Deserialize)]
#[serde(untagged)]
enum Row {
    /// The last that was used comes first.
    Several(Vec<Login>),
    /// Version 0.1.0 stored one login for all teams together. It counts as the operator's.
    One(Login),
}

pub struct Logins {
    catalog: Catalog,
    /// The logins are keyed by repository, and then by team.
    known: Mutex<HashMap<String, BTreeMap<String, Vec<Login>>>>,
    writing: tokio::sync::Mutex<()>,
}

impl Logins {
    pub async fn open(catalog: Catalog) -> Result<Self> {
        let mut known = HashMap::<_, BTreeMap<_, _>>::new();
        for (key, row) in catalog.all::<Row, Vec<_>>(Table::Logins).await? {
            let (team, repository) = Team::unscope(&key);
            let logins = match row {
                Row::Several(logins) => logins,
                Row::One(login) => vec![login],
            };
            known.entry(repository.to_owned()).or_default().insert(team.to_string(), logins);
        }
        Ok(Self { catalog, known: known.into(), writing: Default::default() })
    }

    /// Notes a login that the registry has accepted. It displaces no other team's.
    pub async fn add(&self, team: &Team, repository: &str, login: &Login) -> Result<()> {
        let _alone = self.writing.lock().await;
        let own = self.known.lock().get(repository).and_then(|teams| teams.get(team.as_str()).cloned());
        let mut own = own.unwrap_or_default();
        if own.first() != Some(login) {
            own.retain(|other| other != login);
            own.insert(0, login.clone());
            own.truncate(KEPT);
            self.catalog.put(Table::Logins, &team.scope(repository), &own).await?;
            self.known.lock().entry(repository.to_owned()).or_default().insert(team.to_string(), own);
        }
        Ok(())
    }

    /// Returns the logins of all teams, because a chunk is fetched once for all who have its layer.
    pub fn of(&self, repository: &str) -> Vec<Login> {
        self.known.lock().get(repository).into_iter().flat_map(BTreeMap::values).flatten().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use aenv_oci::{AwsKey, Credentials};
    use serde_json::json;

    use super::*;

    fn password(text: impl ToString) -> Login {
        Login::Password(Credentials { username: "ann".to_owned(), password: text.to_string() })
    }

    #[tokio::test]
    async fn no_team_displaces_the_logins_of_another_or_of_the_former_version() {
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(&folder.path().join("catalog.db")).unwrap();
        catalog.put(Table::Logins, "r.test/a", &json!({"username": "ann", "password": "old"})).await.unwrap();
        let logins = Logins::open(catalog.clone()).await.unwrap();
        let key = Login::Aws(AwsKey { access_key_id: "a".into(), secret_access_key: "b".into(), region: "c".into() });
        logins.add(&Team::named("blue").unwrap(), "r.test/a", &key).await.unwrap();
        for number in 0..2 * KEPT {
            logins.add(&Team::named("red").unwrap(), "r.test/a", &password(number)).await.unwrap();
        }
        let expected = Vec::from_iter([password("old"), key].into_iter().chain((KEPT..2 * KEPT).rev().map(password)));
        assert_eq!(logins.of("r.test/a"), expected);
        assert_eq!(Logins::open(catalog).await.unwrap().of("r.test/a"), expected);
        assert_eq!(logins.of("r.test/b"), []);
    }
}
