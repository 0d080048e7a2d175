//! How requests name images, their credentials, sizes and drives.

use std::collections::BTreeMap;

use aenv_oci::{AwsKey, Credentials, Login};
use aenv_orchestrator::{Error, ImageName, NewDrive, NewSandbox, Team};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::Answer;
use super::extract::{is_set, parse};
use crate::error::ApiError;

const IMAGE_SCHEME: &str = "docker://";
const DRIVES_KEY: &str = "aenv.drives";
const CPUS_KEY: &str = "aenv.cpuCount";
const MEMORY_KEY: &str = "aenv.memoryMB";
const DISK_KEY: &str = "aenv.diskSizeMB";
/// The metadata that says what a machine is made of, beside the key for its image.
pub const MACHINE_KEYS: [&str; 4] = [DRIVES_KEY, CPUS_KEY, MEMORY_KEY, DISK_KEY];

#[derive(Deserialize)]
#[serde(remote = "Self", tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Registry {
    #[serde(rename = "registry")]
    Login {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws {
        aws_access_key_id: String,
        aws_secret_access_key: String,
        aws_region: String,
    },
}

/// As everywhere, an unknown field is refused only if it is set.
impl<'de> Deserialize<'de> for Registry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Map::deserialize(deserializer)?;
        fields.retain(|name, value| is_set(value) || matches!(name.as_str(), "username" | "password"));
        Self::deserialize(Value::Object(fields)).map_err(D::Error::custom)
    }
}

pub fn image_name(team: &Team, reference: &str, registry: Option<Registry>) -> Answer<ImageName> {
    let credentials = registry.map(|registry| match registry {
        Registry::Login { username, password } => Login::Password(Credentials { username, password }),
        Registry::Gcp { service_account_json: password } => {
            Login::Password(Credentials { username: "_json_key".to_owned(), password })
        }
        Registry::Aws {
            aws_access_key_id: access_key_id,
            aws_secret_access_key: secret_access_key,
            aws_region: region,
        } => Login::Aws(AwsKey { access_key_id, secret_access_key, region }),
    });
    let reference = reference.strip_prefix(IMAGE_SCHEME).unwrap_or(reference).parse().map_err(Error::Image)?;
    Ok(ImageName { reference, credentials, team: team.clone() })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Drive {
    image: String,
    image_registry: Option<Registry>,
    mount_path: Option<String>,
    read_only: Option<bool>,
    #[serde(rename = "sizeMB")]
    size_mb: Option<u32>,
}

/// The part of a create that says what its machine is made of.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parts {
    #[serde(rename = "templateID")]
    template: Option<String>,
    image: Option<String>,
    image_registry: Option<Registry>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    disk_mb: Option<u32>,
    drives: Option<Vec<Drive>>,
}

/// Stock SDKs can send no field of ours, but any metadata.
fn or_metadata<T: DeserializeOwned>(
    field: Option<T>,
    metadata: &BTreeMap<String, String>,
    key: &str,
) -> Answer<Option<T>> {
    let refuse = |problem: String| ApiError::bad_request(format!("metadata {key}: {problem}"));
    let read = |text: &String| {
        let value: Value = serde_json::from_str(text).map_err(|error| refuse(error.to_string()))?;
        parse(value).map_err(|error| refuse(error.message))
    };
    field.map(Ok).or_else(|| metadata.get(key).map(read)).transpose()
}

/// Metadata is listed, and goes to the store with a pause.
fn drop_credentials(drives: &mut String) {
    let mut parsed: Vec<Map<String, Value>> = serde_json::from_str(drives).unwrap_or_default();
    if parsed.iter_mut().filter_map(|drive| drive.remove("imageRegistry")).count() > 0 {
        *drives = Value::from(parsed).to_string();
    }
}

impl Parts {
    /// For a route whose path names the template or the image, and whose body has nothing else of a create.
    pub fn of_template(self, template: String) -> Answer<Self> {
        let named = [("templateID", &self.template), ("image", &self.image)];
        if let Some((name, _)) = named.into_iter().find(|(_, value)| value.is_some()) {
            return Err(ApiError::bad_request(format!("`{name}` is not supported here; leave it out")));
        }
        Ok(Self { template: Some(template), ..self })
    }

    /// `new` has its team and its metadata. An image wins over a template, as SDKs always send one.
    pub fn fill(self, new: &mut NewSandbox, image_key: &str) -> Answer<()> {
        let as_template = self.template.clone().filter(|template| template.starts_with(IMAGE_SCHEME));
        match (self.image.or_else(|| new.metadata.get(image_key).cloned()).or(as_template), self.template) {
            (Some(image), _) => new.image = Some(image_name(&new.team, &image, self.image_registry)?),
            (None, Some(_)) if self.image_registry.is_some() => {
                return Err(ApiError::bad_request("imageRegistry goes only with an image; leave it out"));
            }
            (None, Some(template)) => new.template = super::extract::untagged(&template).to_owned(),
            (None, None) => {
                return Err(ApiError::bad_request("invalid request: missing field `templateID`, or `image`"));
            }
        }
        new.cpu_count = or_metadata(self.cpu_count, &new.metadata, CPUS_KEY)?;
        new.memory_mib = or_metadata(self.memory_mb, &new.metadata, MEMORY_KEY)?;
        new.disk_mib = or_metadata(self.disk_mb, &new.metadata, DISK_KEY)?;
        for wanted in or_metadata(self.drives, &new.metadata, DRIVES_KEY)?.unwrap_or_default() {
            let mut drive = NewDrive::new(image_name(&new.team, &wanted.image, wanted.image_registry)?);
            (drive.mount_path, drive.size_mib) = (wanted.mount_path, wanted.size_mb);
            drive.read_only = wanted.read_only != Some(false);
            new.drives.push(drive);
        }
        new.metadata.entry(DRIVES_KEY.to_owned()).and_modify(drop_credentials);
        Ok(())
    }
}
