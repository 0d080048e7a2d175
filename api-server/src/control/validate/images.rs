//! Checks what a VM is made of: its template or image, its sizes and its drives.

use aenv_api_types::{self as api, Registry, Strings, strict, untagged};
use aenv_oci::{AwsKey, Credentials, Login};
use aenv_orchestrator::{Error, ImageName, NewDrive, NewSandbox, Team};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::control::{Answer, ApiError};

/// This marks an image where a request expects a template.
pub const IMAGE_SCHEME: &str = "docker://";
const DRIVES_KEY: &str = "aenv.drives";
const CPUS_KEY: &str = "aenv.cpuCount";
const MEMORY_KEY: &str = "aenv.memoryMB";
const DISK_KEY: &str = "aenv.diskSizeMB";
const ENTRYPOINT_KEY: &str = "aenv.entrypoint";
const REGISTRY_KEY: &str = "aenv.imageRegistry";
const RERUN_KEY: &str = "aenv.rerunEntrypoint";
/// The metadata keys that say what a VM is made of, besides the key for its image.
pub const VM_KEYS: [&str; 7] = [REGISTRY_KEY, DRIVES_KEY, CPUS_KEY, MEMORY_KEY, DISK_KEY, ENTRYPOINT_KEY, RERUN_KEY];

pub fn login(registry: Registry) -> Login {
    match registry {
        Registry::Login { username, password } => Login::Password(Credentials { username, password }),
        Registry::Gcp { service_account_json: password } => {
            Login::Password(Credentials { username: "_json_key".to_owned(), password })
        }
        Registry::Aws {
            aws_access_key_id: access_key_id,
            aws_secret_access_key: secret_access_key,
            aws_region: region,
        } => Login::Aws(AwsKey { access_key_id, secret_access_key, region }),
    }
}

pub fn image_name(team: &Team, reference: &str, registry: Option<Registry>) -> Answer<ImageName> {
    let reference = reference.strip_prefix(IMAGE_SCHEME).unwrap_or(reference).parse().map_err(Error::Image)?;
    Ok(ImageName { reference, credentials: registry.map(login), team: team.clone() })
}

/// Stock SDKs cannot send aenv's own fields, so metadata may stand in for them.
fn or_metadata<T: DeserializeOwned>(field: Option<T>, metadata: &Strings, key: &str) -> Answer<Option<T>> {
    let refuse = |problem: String| ApiError::bad_request(format!("metadata {key}: {problem}"));
    let read = |text: &String| {
        let value: Value = serde_json::from_str(text).map_err(|error| refuse(error.to_string()))?;
        strict::parse(value).map_err(|error| refuse(error.0))
    };
    field.map(Ok).or_else(|| metadata.get(key).map(read)).transpose()
}

/// Metadata must hold no credentials, because listings show it and a pause takes it to the store.
fn drop_credentials(drives: &mut String) {
    let mut parsed: Vec<Map<String, Value>> = serde_json::from_str(drives).unwrap_or_default();
    if parsed.iter_mut().filter_map(|drive| drive.remove("imageRegistry")).count() > 0 {
        *drives = Value::from(parsed).to_string();
    }
}

/// Fills in the VM's parts. `new` must have its team and its metadata already.
///
/// An image wins over a template, because SDKs always send a template.
pub fn fill_vm(new: &mut NewSandbox, body: api::NewSandbox, image_key: &str) -> Answer<()> {
    let as_template = body.template_id.clone().filter(|template| template.starts_with(IMAGE_SCHEME));
    let registry = or_metadata(body.image_registry, &new.metadata, REGISTRY_KEY)?;
    new.metadata.remove(REGISTRY_KEY);
    match (body.image.or_else(|| new.metadata.get(image_key).cloned()).or(as_template), body.template_id) {
        (Some(image), _) => new.image = Some(image_name(&new.team, &image, registry)?),
        (None, Some(_)) if registry.is_some() => {
            return Err(ApiError::bad_request("imageRegistry goes only with an image; leave it out"));
        }
        (None, Some(template)) => new.template = untagged(&template).to_owned(),
        (None, None) => return Err(ApiError::bad_request("invalid request: missing field `templateID`, or `image`")),
    }
    match or_metadata(body.entrypoint, &new.metadata, ENTRYPOINT_KEY)? {
        Some(_) if new.image.is_none() => {
            return Err(ApiError::bad_request(
                "entrypoint goes only with an image, as a template's build has decided it",
            ));
        }
        wanted => new.entrypoint = wanted != Some(false),
    }
    new.rerun_entrypoint = or_metadata(body.rerun_entrypoint, &new.metadata, RERUN_KEY)? == Some(true);
    if new.rerun_entrypoint && !new.entrypoint {
        return Err(ApiError::bad_request("rerunEntrypoint needs the entry point that entrypoint turns off"));
    }
    new.cpu_count = or_metadata(body.cpu_count, &new.metadata, CPUS_KEY)?;
    new.memory_mib = or_metadata(body.memory_mb, &new.metadata, MEMORY_KEY)?;
    new.disk_mib = or_metadata(body.disk_size_mb, &new.metadata, DISK_KEY)?;
    for wanted in or_metadata(body.drives, &new.metadata, DRIVES_KEY)?.unwrap_or_default() {
        let mut drive = NewDrive::new(image_name(&new.team, &wanted.image, wanted.image_registry)?);
        (drive.mount_path, drive.size_mib) = (wanted.mount_path, wanted.size_mb);
        drive.read_only = wanted.read_only != Some(false);
        new.drives.push(drive);
    }
    new.metadata.entry(DRIVES_KEY.to_owned()).and_modify(drop_credentials);
    Ok(())
}
