//! Asking for a template's build, starting it and watching it.

use aenv_orchestrator::{
    Action, Base, BuildStatus, BuildStep, CopyStep, Level, LogEntry, NewBuild, Phase, Progress, Recipe, Sizes, Startup,
    template_id,
};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Body, Caller, Id, Parameters, Timeout, untagged};
use super::images::{Registry, image_name};
use super::views::{time, with};
use super::{Answer, Shared, templates};
use crate::error::ApiError;

/// What SDKs build on when they are given no image.
const E2B_BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const MAX_LOG_PAGE: usize = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    name: Option<String>,
    /// The name, in older SDKs.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(rename = "diskSizeMB")]
    disk_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
}

pub async fn request(
    State(api): Shared,
    Caller(team): Caller,
    Body(body): Body<Request>,
) -> Answer<(StatusCode, Json<Value>)> {
    if body.max_cpu_count.or(body.max_memory_mb).is_some() {
        return Err(ApiError::bad_request(
            "maxCpuCount and maxMemoryMB are not supported, as a sandbox may ask for any size here; leave them out",
        ));
    }
    if body.name.as_ref().zip(given(body.alias.as_ref())).is_some_and(|(name, alias)| *name != alias) {
        return Err(ApiError::bad_request("alias is the older word for name; give only one of them"));
    }
    let mut new = NewBuild::default();
    new.team = team;
    new.name =
        body.name.or(body.alias).ok_or_else(|| ApiError::bad_request("invalid request: missing field `name`"))?;
    (new.tags, new.min_free_mib) = (body.tags.unwrap_or_default(), body.min_free_disk_mb);
    new.sizes = Sizes { cpu_count: body.cpu_count, memory_mib: body.memory_mb, disk_mib: body.disk_mb };
    let (build, NewBuild { name, tags, .. }) = api.node.request_build(new).await?;
    let answer = json!({
        "templateID": template_id(&name), "buildID": build, "public": false,
        "names": [name], "aliases": [name], "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    from_image: Option<String>,
    from_image_registry: Option<Registry>,
    from_template: Option<String>,
    from_archive: Option<String>,
    force: Option<bool>,
    steps: Option<Vec<Step>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    step_timeout_seconds: Option<Timeout>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    content_hash: Option<String>,
    force: Option<bool>,
    // SDKs send these along, and have acted on them themselves when they packed the files.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
}

fn given(text: Option<&String>) -> Option<String> {
    text.filter(|text| !text.is_empty()).cloned()
}

impl Step {
    fn action(&self) -> Result<Action, &'static str> {
        Ok(match (self.kind.to_ascii_uppercase().as_str(), self.args.as_deref().unwrap_or_default()) {
            (kind @ ("COPY" | "ADD"), [source, destination, rest @ ..]) if rest.len() <= 2 => Action::Copy(CopyStep {
                files: self.files_hash.clone().ok_or("COPY needs a filesHash")?,
                content: given(self.content_hash.as_ref()).or(self.files_hash.clone()).unwrap_or_default(),
                keep_owners: kind == "ADD",
                source: source.clone(),
                destination: destination.clone(),
                owner: given(rest.first()),
                mode: given(rest.get(1))
                    .map(|mode| {
                        u32::from_str_radix(&mode, 8)
                            .ok()
                            .filter(|mode| *mode <= 0o7777)
                            .ok_or("its mode is not octal, up to 7777")
                    })
                    .transpose()?,
            }),
            ("RUN" | "ENV" | "WORKDIR" | "USER", _)
                if given(self.files_hash.as_ref()).or(given(self.content_hash.as_ref())).is_some() =>
            {
                return Err("filesHash and contentHash go only with COPY and ADD");
            }
            ("RUN", [command, rest @ ..]) if rest.len() <= 1 => {
                Action::Run { command: command.clone(), user: given(rest.first()) }
            }
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                Action::Env(pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect())
            }
            ("WORKDIR", [path]) => Action::Workdir(path.clone()),
            ("USER", [user]) if !user.is_empty() => Action::User(user.clone()),
            _ => {
                return Err("a step is COPY [source, destination, owner, mode], RUN [command, user], \
                            ENV [name, value, ...], WORKDIR [path] or USER [name]");
            }
        })
    }
}

pub async fn start(
    State(api): Shared,
    Caller(team): Caller,
    Id((template, build)): Id<(String, String)>,
    Body(body): Body<Start>,
) -> Answer<StatusCode> {
    let [image, parent, archive] =
        [&body.from_image, &body.from_template, &body.from_archive].map(|text| given(text.as_ref()));
    if body.from_image_registry.is_some() && (image.is_none() || archive.is_some()) {
        return Err(ApiError::bad_request("fromImageRegistry goes only with an image in a registry; leave it out"));
    }
    let mut recipe = Recipe::new(match (image, parent, archive) {
        (image, None, Some(files)) => Base::Archive { files, image },
        (None, Some(parent), None) => Base::Template(untagged(&parent).to_owned()),
        (Some(image), None, None) if !E2B_BASE_IMAGES.contains(&image.as_str()) => {
            Base::Image(image_name(&team, &image, body.from_image_registry)?)
        }
        (_, None, None) => Base::Template("base".to_owned()),
        _ => return Err(ApiError::bad_request("fromTemplate goes with neither fromImage nor fromArchive")),
    });
    for (number, step) in (1..).zip(body.steps.unwrap_or_default()) {
        let action = step.action().map_err(|problem| ApiError::bad_request(format!("step {number}: {problem}")))?;
        recipe.steps.push(BuildStep { action, force: step.force == Some(true) });
    }
    recipe.startup = Startup { start: given(body.start_cmd.as_ref()), ready: given(body.ready_cmd.as_ref()) };
    recipe.force = body.force == Some(true);
    recipe.step_limit = body.step_timeout_seconds.map(|timeout| timeout.0);
    if recipe.step_limit.is_some_and(|limit| limit.is_zero()) {
        return Err(ApiError::bad_request("stepTimeoutSeconds must be at least 1"));
    }
    api.node.library().start_build(&team, &template, &build, recipe)?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Logs {
    logs_offset: Option<usize>,
    limit: Option<usize>,
}

fn entry_view(entry: &LogEntry) -> Value {
    let level = match entry.level {
        Level::Info => "info",
        Level::Warn => "warn",
        Level::Error => "error",
    };
    json!({"timestamp": time(entry.time), "level": level, "message": entry.message, "step": entry.step})
}

fn progress_view(progress: &Progress) -> Value {
    let phase = match progress.phase {
        Phase::Downloading => "downloading",
        Phase::Converting => "converting",
        Phase::Uploading => "uploading",
        Phase::Cached => "cached",
        Phase::Done => "done",
        _ => "waiting",
    };
    json!({"name": progress.name, "phase": phase, "done": progress.done_bytes, "total": progress.total_bytes})
}

pub async fn status(
    State(api): Shared,
    Caller(team): Caller,
    Id((template, build)): Id<(String, String)>,
    Parameters(logs): Parameters<Logs>,
) -> Answer<Json<Value>> {
    let report = api.node.library().build_report(&team, &template, &build).await?;
    let entries = report.build_log.entries(logs.logs_offset.unwrap_or(0), logs.limit.unwrap_or(100).min(MAX_LOG_PAGE));
    let common = json!({
        "templateID": report.template_id,
        "buildID": build,
        "status": templates::status(&report.status),
        "logs": [],
        "logEntries": entries.iter().map(entry_view).collect::<Vec<_>>(),
        "progress": report.build_log.progress().iter().map(progress_view).collect::<Vec<_>>(),
    });
    let outcome = match &report.status {
        BuildStatus::Failed { step, message } => {
            json!({"reason": {"message": message, "step": step, "logEntries": []}})
        }
        BuildStatus::Ready => json!({"durability": if report.in_store { "store" } else { "disk" }}),
        _ => Value::Null,
    };
    Ok(Json(with(common, outcome)))
}
