//! Templates and their tags: listing, describing, deleting, pushing and warming.

use aenv_orchestrator::{BuildInfo, BuildStatus, Error, NewSandbox, Team, TemplateInfo};
use aenv_proto::guest::ENVD_VERSION;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Caller, Id, Parameters, untagged};
use super::images::{Parts, Registry, image_name};
use super::paging::{Paging, Position};
use super::views::{time, with};
use super::{Answer, Api, Shared};

pub fn status(status: &BuildStatus) -> &'static str {
    match status {
        BuildStatus::Waiting => "waiting",
        BuildStatus::Building => "building",
        BuildStatus::Ready => "ready",
        BuildStatus::Failed { .. } => "error",
    }
}

fn sizes(build: &BuildInfo) -> Value {
    let shape = build.size;
    json!({
        "buildID": build.id,
        "cpuCount": shape.cpu_count,
        "memoryMB": shape.memory_mib,
        "diskSizeMB": shape.disk_mib,
        "envdVersion": ENVD_VERSION,
    })
}

fn tags_of<'a>(template: &'a TemplateInfo, build: &BuildInfo) -> Vec<&'a str> {
    template.tags.iter().filter(|(_, tag)| tag.build == build.id).map(|(name, _)| name.as_str()).collect()
}

fn build_view(template: &TemplateInfo, build: &BuildInfo) -> Value {
    let fields = json!({
        "status": status(&build.status),
        "createdAt": time(build.created_at),
        "updatedAt": time(build.updated_at),
        "tags": tags_of(template, build),
    });
    let is_finished = !matches!(build.status, BuildStatus::Waiting | BuildStatus::Building);
    let finished = is_finished.then(|| json!({"finishedAt": time(build.updated_at)}));
    [fields].into_iter().chain(finished).fold(sizes(build), with)
}

/// The node keeps no count of a template's sandboxes.
fn view(template: &TemplateInfo) -> Value {
    let newest = &template.builds[template.builds.len() - 1];
    let usable = || template.builds.iter().rfind(|build| build.status == BuildStatus::Ready);
    let shown = template.default_build().or_else(usable).unwrap_or(newest);
    let fields = json!({
        "templateID": template.id,
        "public": false,
        "aliases": [template.name],
        "names": [template.name],
        "tags": template.tags.keys().collect::<Vec<_>>(),
        "createdAt": time(template.builds[0].created_at),
        "updatedAt": time(newest.updated_at),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": template.builds.len(),
        "buildStatus": status(&shown.status),
        "isDefault": template.built_in,
    });
    with(sizes(shown), fields)
}

fn position(template: &TemplateInfo) -> Position<'_> {
    (template.builds[0].created_at.as_nanosecond(), &template.id)
}

async fn newest_first(api: &Api, team: &Team) -> Answer<Vec<TemplateInfo>> {
    let mut templates = api.node.library().templates(team).await?;
    templates.sort_by(|a, b| position(b).cmp(&position(a)));
    Ok(templates)
}

pub async fn list_v1(State(api): Shared, Caller(team): Caller) -> Answer<Json<Value>> {
    Ok(Json(newest_first(&api, &team).await?.iter().map(view).collect()))
}

pub async fn list_v2(
    State(api): Shared,
    Caller(team): Caller,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    paging.answer(&newest_first(&api, &team).await?, false, position, view)
}

pub async fn detail(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<Json<Value>> {
    let template = api.node.library().template(&team, untagged(&id)).await?;
    let builds: Vec<Value> = template.builds.iter().rev().map(|build| build_view(&template, build)).collect();
    let default = template.default_build().map(|build| json!({"defaultBuild": build_view(&template, build)}));
    Ok(Json([json!({"builds": builds})].into_iter().chain(default).fold(view(&template), with)))
}

#[derive(Deserialize)]
pub struct BuildFilter {
    statuses: Option<String>,
    tags: Option<String>,
}

pub async fn builds(
    State(api): Shared,
    Caller(team): Caller,
    Id(id): Id,
    Parameters(filter): Parameters<BuildFilter>,
    Parameters(paging): Parameters<Paging>,
) -> Answer<Response> {
    let template = api.node.library().template(&team, &id).await?;
    let allows = |list: &Option<String>, values: &[&str]| {
        list.as_ref().is_none_or(|list| list.is_empty() || list.split(',').any(|wanted| values.contains(&wanted)))
    };
    let mut builds = template.builds.clone();
    builds.retain(|build| {
        allows(&filter.statuses, &[status(&build.status)]) && allows(&filter.tags, &tags_of(&template, build))
    });
    builds.reverse();
    paging.answer(
        &builds,
        false,
        |build| (build.created_at.as_nanosecond(), &build.id),
        |build| build_view(&template, build),
    )
}

/// To E2B's clients a snapshot is a template too.
pub async fn exists(State(api): Shared, Caller(team): Caller, Id(name): Id) -> Answer<Json<Value>> {
    let id = match api.node.library().ready(&team, &name).await {
        Err(Error::UnknownTemplate { .. }) => {
            api.node.find_snapshot(&team, untagged(&name)).await?.checkpoint.id.clone()
        }
        outcome => outcome?,
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

pub async fn delete(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<StatusCode> {
    if api.node.snapshot(&team, untagged(&id)).is_err() {
        match api.node.library().delete(&team, &id).await {
            Err(Error::UnknownTemplate { .. }) => {}
            outcome => return Ok(outcome.map(|()| StatusCode::NO_CONTENT)?),
        }
    }
    api.node.delete_snapshot(&team, untagged(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn tags(State(api): Shared, Caller(team): Caller, Id(id): Id) -> Answer<Json<Value>> {
    let tags = api.node.library().template(&team, &id).await?.tags.into_iter();
    Ok(Json(
        tags.map(|(name, tag)| json!({"tag": name, "buildID": tag.build, "createdAt": time(tag.created_at)})).collect(),
    ))
}

#[derive(Deserialize)]
pub struct Assign {
    target: String,
    tags: Vec<String>,
}

pub async fn assign_tags(
    State(api): Shared,
    Caller(team): Caller,
    Body(body): Body<Assign>,
) -> Answer<(StatusCode, Json<Value>)> {
    let build = api.node.library().tag(&team, &body.target, &body.tags).await?;
    let tags: Vec<_> = body.tags.iter().filter_map(|tag| tag.rsplit(':').next()).collect();
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": build}))))
}

#[derive(Deserialize)]
pub struct Remove {
    name: String,
    tags: Vec<String>,
}

pub async fn remove_tags(State(api): Shared, Caller(team): Caller, Body(body): Body<Remove>) -> Answer<StatusCode> {
    api.node.library().untag(&team, &body.name, &body.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Push {
    image: String,
    image_registry: Option<Registry>,
}

pub async fn push(State(api): Shared, Caller(team): Caller, Id(id): Id, Body(body): Body<Push>) -> Answer<Json<Value>> {
    let target = image_name(&team, &body.image, body.image_registry)?;
    let image = target.reference.to_string();
    let pushed = api.node.push(&team, untagged(&id), target).await?;
    Ok(Json(
        json!({"image": image, "digest": pushed.digest, "layers": pushed.layers, "uploadedBytes": pushed.uploaded_bytes}),
    ))
}

/// The path names what a create's `templateID` would, and the body has that create's sizes and drives.
pub async fn warm(
    State(api): Shared,
    Caller(team): Caller,
    Id(id): Id,
    Body(parts): Body<Parts>,
) -> Answer<Json<Value>> {
    let mut new = NewSandbox::default();
    new.team = team;
    parts.of_template(id)?.fill(&mut new, "")?;
    let (bytes, fetched) = api.node.warm(&new).await?;
    Ok(Json(json!({"bytes": bytes, "fetchedBytes": fetched})))
}
