//! E2B's volumes. Making and deleting one takes the API key, and its content takes its own token.

use std::collections::HashSet;
use std::path::{Component, Path};

use aenv_orchestrator::Team;
use aenv_proto::guest::VolumeMount;
use aenv_proto::volume::MAX_MOUNTS;
use aenv_volumes::{Error, VolumeInfo};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Caller, Id};
use super::{Answer, Api, Shared};
use crate::error::ApiError;

const MAX_PATH_BYTES: usize = 4095;

#[derive(Deserialize)]
pub struct Mount {
    name: String,
    path: String,
    #[serde(rename = "readOnly")]
    read_only: Option<bool>,
}

/// A writable one has only E2B's fields.
pub fn mount_view(VolumeMount { name, path, read_only, .. }: &VolumeMount) -> Value {
    if *read_only { json!({"name": name, "path": path, "readOnly": true}) } else { json!({"name": name, "path": path}) }
}

pub fn mounts(api: &Api, team: &Team, wanted: Vec<Mount>) -> Answer<Vec<VolumeMount>> {
    let refuse = |problem: String| ApiError::bad_request(format!("volumeMounts: {problem}"));
    if wanted.len() > MAX_MOUNTS.into() {
        return Err(refuse(format!("a sandbox takes at most {MAX_MOUNTS}")));
    }
    let mut taken = HashSet::new();
    let checked = wanted.into_iter().map(|Mount { name, path, read_only }| {
        let parts: Vec<_> = Path::new(&path).components().collect();
        let is_plain = matches!(&parts[..], [Component::RootDir, _, ..]) && !parts.contains(&Component::ParentDir);
        if !is_plain || path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(refuse(format!("the path {path:?} must be absolute, without `..`, and other than /")));
        }
        if !taken.insert(Path::new(&path).to_owned()) {
            return Err(refuse(format!("the path {path:?} is given twice")));
        }
        let volume = api.node.volumes().find(team.as_str(), &name);
        let volume = volume.ok_or_else(|| refuse(format!("the volume {name:?} was not found; create it first")))?;
        Ok(VolumeMount { id: volume.id, name, path, read_only: read_only.unwrap_or(false) })
    });
    checked.collect()
}

fn view(api: &Api, VolumeInfo { id, name, token, .. }: &VolumeInfo) -> Json<Value> {
    Json(json!({"volumeID": id, "name": name, "token": token, "domain": api.domain}))
}

#[derive(Deserialize)]
pub struct NewVolume {
    name: String,
}

pub async fn create(
    State(api): Shared,
    Caller(team): Caller,
    Body(new): Body<NewVolume>,
) -> Answer<(StatusCode, Json<Value>)> {
    Ok((StatusCode::CREATED, view(&api, &api.node.create_volume(team, new.name).await?)))
}

pub async fn list(State(api): Shared, Caller(team): Caller) -> Json<Value> {
    Json(
        api.node
            .volumes()
            .list(team.as_str())
            .iter()
            .map(|volume| json!({"volumeID": volume.id, "name": volume.name}))
            .collect(),
    )
}

fn own(api: &Api, team: &Team, id: &str) -> Result<VolumeInfo, Error> {
    api.node.volumes().get(id).filter(|info| info.owner == team.as_str()).ok_or_else(|| Error::UnknownVolume(id.into()))
}

pub async fn detail(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<Json<Value>> {
    Ok(view(&api, &own(&api, &team, &id)?))
}

pub async fn delete(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<StatusCode> {
    own(&api, &team, &id)?;
    blocking(move || api.node.delete_volume(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)?
}
