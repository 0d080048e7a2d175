//! What a gateway asks about snapshots and templates, so that their names and quotas hold over all nodes.

use aenv_cluster::wire::{Inventory, Named};
use aenv_orchestrator::{BuildStatus, CheckpointInfo, Error};
use axum::Json;
use axum::extract::State;
use serde_json::Value;

use super::calls::{Shared, team};
use crate::api::{Answer, views};

pub async fn snapshots(State(member): Shared, Json(name): Json<String>) -> Answer<Json<Value>> {
    Ok(Json(member.node.snapshots(&team(&name)?).await?.iter().map(views::snapshot).collect()))
}

pub async fn snapshot_ids(State(member): Shared, Json(inventory): Json<Inventory>) -> Answer<Json<Vec<String>>> {
    let team = team(&inventory.team)?;
    let all = if inventory.with_store { member.node.snapshots(&team).await? } else { member.node.checkpoints(&team) };
    let is_repeated = |info: &CheckpointInfo| {
        info.checkpoint.idempotency_key().is_some_and(|key| Some(key) == inventory.except_key.as_deref())
    };
    Ok(Json(
        all.iter()
            .filter(|info| info.durability.is_some() && !is_repeated(info))
            .map(|info| info.checkpoint.id.clone())
            .collect(),
    ))
}

pub async fn template_names(State(member): Shared, Json(inventory): Json<Inventory>) -> Answer<Json<Vec<String>>> {
    let all = member.node.library().templates(&team(&inventory.team)?).await?;
    Ok(Json(all.into_iter().filter(|template| !template.built_in).map(|template| template.name).collect()))
}

/// With any tag.
pub async fn is_snapshot(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<bool>> {
    let team = team(&named.team)?;
    let is_it = |CheckpointInfo { checkpoint: step, name, .. }: &CheckpointInfo| {
        step.team == team && name.iter().chain([&step.id]).any(|name| name.split(':').next() == Some(&named.id))
    };
    Ok(Json(member.node.snapshots(&team).await?.iter().any(is_it)))
}

/// Also one that is still being built.
pub async fn is_template(State(member): Shared, Json(named): Json<Named>) -> Answer<Json<bool>> {
    match member.node.library().template(&team(&named.team)?, &named.id).await {
        Ok(template) => {
            Ok(Json(template.builds.iter().any(|build| !matches!(build.status, BuildStatus::Failed { .. }))))
        }
        Err(Error::UnknownTemplate { .. }) => Ok(Json(false)),
        Err(error) => Err(error.into()),
    }
}

pub async fn forget_snapshot(State(member): Shared, Json(id): Json<String>) -> Answer<Json<()>> {
    member.node.forget_snapshot(&id).await?;
    member.feed.settle(true).await;
    Ok(Json(()))
}
