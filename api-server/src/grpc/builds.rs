//! The calls that build a template.

use aenv_api_types::{self as api, Operation};
use aenv_proto::public as pb;
use aenv_proto::public::build_step::{self, Action};
use aenv_proto::public::layer_progress::Phase;
use aenv_proto::public::start_build_request::Base;
use futures_util::StreamExt;
use tonic::{Status, Streaming};

use super::client::Client;
use super::fields::{self, given, given_list, invalid, missing, required, time};
use super::{Answer, uploads};

pub fn status(state: api::BuildState) -> i32 {
    i32::from(match state {
        api::BuildState::Waiting => pb::BuildStatus::Waiting,
        api::BuildState::Building => pb::BuildStatus::Building,
        api::BuildState::Ready => pb::BuildStatus::Ready,
        api::BuildState::Error => pb::BuildStatus::Failed,
    })
}

fn wanted_status(number: i32) -> Answer<api::BuildState> {
    match fields::named("statuses", number)? {
        pb::BuildStatus::Unspecified => Err(invalid("statuses", "no build has BUILD_STATUS_UNSPECIFIED")),
        pb::BuildStatus::Waiting => Ok(api::BuildState::Waiting),
        pb::BuildStatus::Building => Ok(api::BuildState::Building),
        pb::BuildStatus::Ready => Ok(api::BuildState::Ready),
        pb::BuildStatus::Failed => Ok(api::BuildState::Error),
    }
}

pub fn build(api::Build { sizes, status: state, created_at, updated_at, finished_at, tags }: api::Build) -> pb::Build {
    let api::BuildSizes { build_id, cpu_count, memory_mb, disk_size_mb, envd_version: _ } = sizes;
    pb::Build {
        build_id,
        status: status(state),
        tags,
        cpu_count,
        memory_mb,
        disk_size_mb,
        created_at: Some(time(created_at)),
        updated_at: Some(time(updated_at)),
        finished_at: finished_at.map(time),
    }
}

fn log_entry(api::BuildLogEntry { timestamp, level, message, step }: api::BuildLogEntry) -> pb::BuildLogEntry {
    let level = match level {
        api::BuildLogLevel::Info => pb::LogLevel::Info,
        api::BuildLogLevel::Warn => pb::LogLevel::Warn,
        api::BuildLogLevel::Error => pb::LogLevel::Error,
    };
    pb::BuildLogEntry { time: Some(time(timestamp)), level: level.into(), message, step }
}

fn layer_progress(api::BuildProgress { name, phase, done, total }: api::BuildProgress) -> pb::LayerProgress {
    let phase = match phase {
        api::BuildPhase::Waiting => Phase::Waiting,
        api::BuildPhase::Downloading => Phase::Downloading,
        api::BuildPhase::Converting => Phase::Converting,
        api::BuildPhase::Uploading => Phase::Uploading,
        api::BuildPhase::Cached => Phase::Cached,
        api::BuildPhase::Done => Phase::Done,
    };
    pb::LayerProgress { name, phase: phase.into(), done_bytes: done, total_bytes: total }
}

/// The control plane takes a step in E2B's form: a keyword with positional arguments.
fn step(pb::BuildStep { action, force }: pb::BuildStep) -> Answer<api::BuildStep> {
    let (mut files_hash, mut cache_hash) = (None, None);
    let (kind, args) = match action.ok_or_else(|| missing("a step's action"))? {
        Action::Run(build_step::Run { command, user }) => ("RUN", vec![command, user]),
        Action::Copy(build_step::Copy { hash, source, destination, owner, mode, keep_owners, content_hash }) => {
            (files_hash, cache_hash) = (Some(required("a copy's hash", hash)?), given(content_hash));
            let mode = mode.map(|mode| format!("{mode:o}")).unwrap_or_default();
            (if keep_owners { "ADD" } else { "COPY" }, vec![source, destination, owner, mode])
        }
        Action::Env(build_step::Env { variables }) => {
            ("ENV", variables.into_iter().flat_map(|build_step::Variable { name, value }| [name, value]).collect())
        }
        Action::Workdir(path) => ("WORKDIR", vec![path]),
        Action::User(user) => ("USER", vec![user]),
    };
    Ok(api::BuildStep {
        kind: kind.to_owned(),
        args: Some(args),
        files_hash,
        content_hash: cache_hash,
        force: Some(force),
        // These say how an SDK has packed its files.
        force_upload: None,
        resolve_symlinks: None,
        gzip: None,
    })
}

fn dockerfile(message: pb::Dockerfile) -> Answer<api::Dockerfile> {
    let pb::Dockerfile { text, context, ignore, target, build_args, secrets, image_registries } = message;
    let mut logins = std::collections::BTreeMap::new();
    for (host, login) in image_registries {
        logins.extend(fields::registry(Some(login))?.map(|login| (host, login)));
    }
    Ok(api::Dockerfile {
        text,
        context: given(context),
        ignore,
        target: given(target),
        build_args: Some(fields::sorted(build_args)),
        secrets: Some(fields::sorted(secrets)),
        image_registries: Some(logins),
    })
}

pub async fn create(client: Client, request: pb::CreateBuildRequest) -> Answer<pb::CreateBuildResponse> {
    let pb::CreateBuildRequest { name, tags, cpu_count, memory_mb, disk_size_mb, min_free_disk_mb } = request;
    let body = api::NewBuild {
        name: Some(required("name", name)?),
        tags: given_list(tags),
        cpu_count,
        memory_mb,
        disk_size_mb,
        min_free_disk_mb,
        // These exist only for E2B's SDKs.
        alias: None,
        max_cpu_count: None,
        max_memory_mb: None,
    };
    let api::ReservedBuild { template_id, build_id, names, tags, public: _, aliases: _ } =
        client.call(api::RequestBuild { body }).await?;
    Ok(pb::CreateBuildResponse { template_id, build_id, names, tags })
}

async fn upload_link(client: &Client, pb::BuildFiles { template, hash }: pb::BuildFiles) -> Answer<api::UploadLink> {
    client.call(api::GetUploadLink { id: required("template", template)?, hash: required("hash", hash)? }).await
}

pub async fn check_files(client: Client, files: pb::BuildFiles) -> Answer<pb::CheckFilesResponse> {
    let api::UploadLink { present, url: _ } = upload_link(&client, files).await?;
    Ok(pb::CheckFilesResponse { present })
}

pub async fn upload_files(client: Client, mut requests: Streaming<pb::UploadFilesRequest>) -> Answer<()> {
    let Some(pb::UploadFilesRequest { files: Some(files), data }) = requests.message().await? else {
        return Err(Status::invalid_argument("the first message must have `files`"));
    };
    let link = upload_link(&client, files).await?;
    let (token, query) = link.parts().ok_or_else(|| Status::internal("the link for the upload is malformed"))?;
    let later = requests.map(|request| match request? {
        pb::UploadFilesRequest { files: None, data } => Ok(data),
        pb::UploadFilesRequest { files: Some(_), .. } => {
            Err(Status::invalid_argument("only the first message may have `files`"))
        }
    });
    let (upload, sent) = uploads::upload(data, later);
    let outcome = client
        .observed(api::UploadFiles::SPEC, |plane, caller| async move {
            plane.upload_files(&caller, api::UploadFiles { token, query }, upload).await
        })
        .await;
    sent.size().and(outcome)
}

pub async fn start(client: Client, request: pb::StartBuildRequest) -> Answer<()> {
    let pb::StartBuildRequest {
        template,
        build_id,
        base,
        image_registry,
        steps,
        force,
        start_command,
        ready_command,
        step_timeout_seconds,
        entrypoint,
    } = request;
    let mut from_dockerfile = None;
    let (from_image, from_template, from_archive) = match base {
        None => (None, None, None),
        Some(Base::FromDockerfile(message)) => {
            from_dockerfile = Some(dockerfile(message)?);
            (None, None, None)
        }
        Some(Base::FromImage(image)) => (Some(required("from_image", image)?), None, None),
        Some(Base::FromTemplate(template)) => (None, Some(required("from_template", template)?), None),
        Some(Base::FromArchive(pb::ImageArchive { hash, image })) => {
            (given(image), None, Some(required("from_archive.hash", hash)?))
        }
    };
    let body = api::Recipe {
        from_image,
        from_image_registry: fields::registry(image_registry)?,
        from_template,
        from_archive,
        from_dockerfile,
        entrypoint,
        force: Some(force),
        steps: Some(steps.into_iter().map(step).collect::<Answer<_>>()?),
        start_cmd: given(start_command),
        ready_cmd: given(ready_command),
        step_timeout_seconds: fields::seconds("step_timeout_seconds", step_timeout_seconds)?,
    };
    let (id, build) = (required("template", template)?, required("build_id", build_id)?);
    client.call(api::StartBuild { id, build, body }).await
}

pub async fn get(client: Client, request: pb::GetBuildRequest) -> Answer<pb::GetBuildResponse> {
    let pb::GetBuildRequest { template, build_id, log_offset, log_limit } = request;
    let query = api::BuildLogQuery { logs_offset: Some(log_offset as usize), limit: fields::limit(log_limit) };
    let (id, build) = (required("template", template)?, required("build_id", build_id)?);
    // The two logs that are left out are always empty.
    let api::BuildStatus { template_id, build_id, status: state, logs: _, log_entries, progress, durability, reason } =
        client.call(api::GetBuildStatus { id, build, query }).await?;
    Ok(pb::GetBuildResponse {
        template_id,
        build_id,
        status: status(state),
        log_entries: log_entries.into_iter().map(log_entry).collect(),
        progress: progress.into_iter().map(layer_progress).collect(),
        failure: reason.map(|api::BuildFailure { message, step, log_entries: _ }| pb::BuildFailure { message, step }),
        durability: fields::durability(durability),
    })
}

pub async fn list(client: Client, request: pb::ListBuildsRequest) -> Answer<pb::ListBuildsResponse> {
    let pb::ListBuildsRequest { template, statuses, tags, page_size, page_token } = request;
    let statuses = statuses.into_iter().map(|number| wanted_status(number).map(|state| state.to_string()));
    let query = api::BuildQuery {
        statuses: given_list(statuses.collect::<Answer<_>>()?).map(api::CommaSeparated),
        tags: given_list(tags).map(api::CommaSeparated),
        limit: fields::limit(page_size),
        next_token: given(page_token),
    };
    let page = client.call(api::ListBuilds { id: required("template", template)?, query }).await?;
    let (builds, next_page_token) = fields::page(page, build);
    Ok(pb::ListBuildsResponse { builds, next_page_token })
}
