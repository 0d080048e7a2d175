//! How requests name images, their credentials, sizes and drives.

use std::collections::BTreeMap;

use aenv_oci::{AwsKey, Credentials, Login};
use aenv_orchestrator::{Error, ImageName, NewDrive, NewSandbox, Team};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Answer;
use crate::error::ApiError;

const IMAGE_SCHEME: &str = "docker://";
const DRIVES_KEY: &str = "aenv.drives";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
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
#[serde(rename_all = "camelCase", deny_unknown_fields)]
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
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// Stock SDKs can send no field of ours, but any metadata.
fn or_metadata<T: DeserializeOwned>(
    field: Option<T>,
    metadata: &BTreeMap<String, String>,
    key: &str,
) -> Answer<Option<T>> {
    let parse = |text: &String| {
        serde_json::from_str(text).map_err(|error| ApiError::bad_request(format!("metadata {key}: {error}")))
    };
    field.map(Ok).or_else(|| metadata.get(key).map(parse)).transpose()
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
        let named = named.into_iter().filter(|(_, value)| value.is_some()).map(|(name, _)| name);
        let unused = self.other.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.as_str());
        if let Some(name) = named.chain(unused).next() {
            return Err(ApiError::bad_request(format!("`{name}` is not supported here; leave it out")));
        }
        Ok(Self { template: Some(template), ..self })
    }

    /// `new` has its team and its metadata. An image wins over a template, as SDKs always send one.
    pub fn fill(self, new: &mut NewSandbox, image_key: &str) -> Answer<()> {
        let as_template = self.template.clone().filter(|template| template.starts_with(IMAGE_SCHEME));
        match (self.image.or_else(|| new.metadata.get(image_key).cloned()).or(as_template), self.template) {
            (Some(image), _) => new.image = Some(image_name(&new.team, &image, self.image_registry)?),
            (None, Some(template)) => new.template = super::extract::untagged(&template).to_owned(),
            (None, None) => {
                return Err(ApiError::bad_request("invalid request: missing field `templateID`, or `image`"));
            }
        }
        new.cpu_count = or_metadata(self.cpu_count, &new.metadata, "aenv.cpuCount")?;
        new.memory_mib = or_metadata(self.memory_mb, &new.metadata, "aenv.memoryMB")?;
        new.disk_mib = or_metadata(self.disk_mb, &new.metadata, "aenv.diskSizeMB")?;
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
