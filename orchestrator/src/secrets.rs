//! Values that are filled into guests' outgoing headers, and are shown to nobody.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_egress::{Policy, Provider};
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Table};
use crate::model::{Error, Result, SecretError, Team, random_id};

const ID_PREFIX: &str = "sec_";
pub const PLACEHOLDER_START: &str = "${e2b.";
const MAX_SECRETS: usize = 10_000;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;
const MAX_METADATA_BYTES: usize = 8 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SecretInfo {
    pub id: String,
    #[serde(default = "Team::of_old_record")]
    pub team: Team,
    pub name: String,
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// The only text that stands for it.
    pub placeholder: String,
    pub is_randomized: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Secret {
    info: SecretInfo,
    value: String,
}

pub struct Secrets {
    catalog: Catalog,
    by_id: RwLock<BTreeMap<String, Secret>>,
    changing: tokio::sync::Mutex<()>,
}

impl Secrets {
    pub(crate) async fn open(catalog: Catalog) -> Result<Self> {
        Ok(Self { by_id: RwLock::new(catalog.all(Table::Secrets).await?), catalog, changing: Default::default() })
    }

    pub async fn create(
        &self,
        team: &Team,
        name: &str,
        value: String,
        metadata: BTreeMap<String, String>,
        is_randomized: bool,
    ) -> Result<SecretInfo> {
        let name = name.to_ascii_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain
            || !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.starts_with(ID_PREFIX)
            || name.starts_with("v2.")
        {
            let rule = "1 to 128 of `a-z0-9._-`, and start with neither `sec_` nor `v2.`";
            return Err(Error::Invalid { what: "a secret's name", rule });
        }
        let _changing = self.changing.lock().await;
        if self.find(team, &name).is_ok() {
            return Err(SecretError::Exists(name).into());
        }
        if self.list(team).len() >= MAX_SECRETS {
            return Err(Error::Invalid { what: "the number of secrets", rule: "at most 10,000" });
        }
        let reference = if is_randomized { format!("v2.{}", random_id()) } else { name.clone() };
        let (id, placeholder) =
            (format!("{ID_PREFIX}{}", random_id()), format!("{PLACEHOLDER_START}secrets.{reference}}}"));
        let now = Timestamp::now();
        let info = SecretInfo {
            id,
            team: team.clone(),
            name,
            version: 1,
            metadata,
            created_at: now,
            updated_at: now,
            placeholder,
            is_randomized,
        };
        self.save(Secret { info, value }).await
    }

    /// Sandboxes have the new value with their next request.
    pub async fn update(
        &self,
        team: &Team,
        id_or_name: &str,
        value: String,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<SecretInfo> {
        let _changing = self.changing.lock().await;
        let former = self.find(team, id_or_name)?;
        let (version, metadata) = (former.version + 1, metadata.unwrap_or_else(|| former.metadata.clone()));
        self.save(Secret { info: SecretInfo { version, metadata, updated_at: Timestamp::now(), ..former }, value })
            .await
    }

    pub async fn delete(&self, team: &Team, id_or_name: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let id = self.find(team, id_or_name)?.id;
        self.catalog.delete(Table::Secrets, &id).await?;
        self.by_id.write().remove(&id);
        self.catalog.sync().await
    }

    pub fn find(&self, team: &Team, id_or_name: &str) -> Result<SecretInfo> {
        let is_it = |info: &&SecretInfo| {
            info.team == *team && (info.id == id_or_name || info.name.eq_ignore_ascii_case(id_or_name))
        };
        let found = self.by_id.read().values().map(|secret| &secret.info).find(is_it).cloned();
        found.ok_or_else(|| SecretError::NotFound(id_or_name.to_owned()).into())
    }

    /// One for each secret.
    pub fn owners(&self) -> Vec<Team> {
        self.by_id.read().values().map(|secret| secret.info.team.clone()).collect()
    }

    /// Lists the team's secrets in no particular order.
    pub fn list(&self, team: &Team) -> Vec<SecretInfo> {
        self.by_id.read().values().map(|secret| &secret.info).filter(|info| info.team == *team).cloned().collect()
    }

    /// Fails if the policy is invalid, or has a placeholder that stands for no secret of the team.
    pub(crate) fn check_policy(&self, team: &Team, policy: &Policy) -> Result<()> {
        policy.check()?;
        let mut headers = policy.rules.values().flatten().flatten();
        headers.try_for_each(|(_, template)| self.fill(team.as_str(), template).map(drop))
    }

    /// Replaces each placeholder, and none that a value brings.
    pub(crate) fn fill(&self, team: &str, mut template: &str) -> Result<String> {
        let (secrets, mut filled) = (self.by_id.read(), String::new());
        while let Some(start) = template.find(PLACEHOLDER_START) {
            let end = template[start..].find('}').map_or(template.len(), |length| start + length + 1);
            let placeholder = &template[start..end];
            let mut own = secrets.values().filter(|secret| secret.info.team.as_str() == team);
            let secret = own.find(|secret| secret.info.placeholder.eq_ignore_ascii_case(placeholder));
            let secret = secret.ok_or_else(|| SecretError::UnknownPlaceholder(placeholder.to_owned()))?;
            filled.extend([&template[..start], &secret.value]);
            template = &template[end..];
        }
        Ok(filled + template)
    }

    async fn save(&self, secret: Secret) -> Result<SecretInfo> {
        let Secret { info, value } = secret.clone();
        if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains(|c: char| c.is_ascii_control() && c != '\t')
        {
            let rule = "fit for a header: 1 byte to 16 KiB, with no line break or other control character";
            return Err(Error::Invalid { what: "a secret's value", rule });
        }
        if info.metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
            return Err(Error::Invalid { what: "a secret's metadata", rule: "at most 8 KiB" });
        }
        self.catalog.put(Table::Secrets, &info.id, &secret).await?;
        self.by_id.write().insert(info.id.clone(), secret);
        self.catalog.sync().await.map(|()| info)
    }
}

/// Fills secrets into the headers that the egress gateways add.
pub(crate) struct SecretHeaders(pub Arc<Secrets>);

impl Provider for SecretHeaders {
    fn fill(&self, owner: &str, template: &str) -> std::result::Result<String, String> {
        // The error does not even show the placeholder, as a randomized one is a credential.
        self.0.fill(owner, template).map_err(|_| "its secret has been deleted, or is on another node".to_owned())
    }
}

#[test]
fn stored_records_keep_their_fields() {
    use crate::model::samples;

    samples::assert_table::<Secret>("Secrets");
}
