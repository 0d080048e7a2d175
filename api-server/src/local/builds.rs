//! Reserves, starts and describes the builds of templates.

use aenv_api_types::{
    self as api, BuildLogLevel, BuildPhase, BuildState, CommaSeparated, MAX_BUILD_LOG_PAGE, Page, Time,
};
use aenv_orchestrator::{
    BuildInfo, BuildStatus, Level, LogEntry, NewBuild, Phase, Progress, TemplateInfo, template_id,
};
use aenv_proto::guest::ENVD_VERSION;

use super::Local;
use super::upload_links::UploadTarget;
use crate::control::paging::{PageRequest, Position};
use crate::control::{Answer, Builds, Caller, validate};

const DEFAULT_LOG_PAGE: usize = 100;

pub fn build_state(status: &BuildStatus) -> BuildState {
    match status {
        BuildStatus::Waiting => BuildState::Waiting,
        BuildStatus::Building => BuildState::Building,
        BuildStatus::Ready => BuildState::Ready,
        BuildStatus::Failed { .. } => BuildState::Error,
    }
}

pub fn build_sizes(build: &BuildInfo) -> api::BuildSizes {
    api::BuildSizes {
        build_id: build.id.clone(),
        cpu_count: build.size.cpu_count,
        memory_mb: build.size.memory_mib,
        disk_size_mb: build.size.disk_mib,
        envd_version: ENVD_VERSION.to_owned(),
    }
}

fn tags_of(template: &TemplateInfo, build: &BuildInfo) -> Vec<String> {
    template.tags.iter().filter(|(_, tag)| tag.build == build.id).map(|(name, _)| name.clone()).collect()
}

pub fn build_view(template: &TemplateInfo, build: &BuildInfo) -> api::Build {
    let is_finished = !matches!(build.status, BuildStatus::Waiting | BuildStatus::Building);
    api::Build {
        sizes: build_sizes(build),
        status: build_state(&build.status),
        created_at: Time(build.created_at),
        updated_at: Time(build.updated_at),
        finished_at: is_finished.then_some(Time(build.updated_at)),
        tags: tags_of(template, build),
    }
}

fn entry_view(entry: &LogEntry) -> api::BuildLogEntry {
    let level = match entry.level {
        Level::Info => BuildLogLevel::Info,
        Level::Warn => BuildLogLevel::Warn,
        Level::Error => BuildLogLevel::Error,
    };
    api::BuildLogEntry { timestamp: Time(entry.time), level, message: entry.message.clone(), step: entry.step.clone() }
}

fn progress_view(progress: &Progress) -> api::BuildProgress {
    let phase = match progress.phase {
        Phase::Waiting => BuildPhase::Waiting,
        Phase::Downloading => BuildPhase::Downloading,
        Phase::Converting => BuildPhase::Converting,
        Phase::Uploading => BuildPhase::Uploading,
        Phase::Cached => BuildPhase::Cached,
        Phase::Done => BuildPhase::Done,
    };
    api::BuildProgress { name: progress.name.clone(), phase, done: progress.done_bytes, total: progress.total_bytes }
}

fn position(build: &BuildInfo) -> Position<'_> {
    (build.created_at.as_nanosecond(), &build.id)
}

/// A filter that is missing or empty lets everything pass.
fn passes(filter: &Option<CommaSeparated<String>>, values: &[String]) -> bool {
    filter.as_ref().is_none_or(|wanted| wanted.0.is_empty() || wanted.0.iter().any(|one| values.contains(one)))
}

#[async_trait::async_trait]
impl Builds for Local {
    async fn request_build(&self, caller: &Caller, request: api::RequestBuild) -> Answer<api::ReservedBuild> {
        let new = validate::new_build(caller.team()?, request.body)?;
        let (build_id, NewBuild { name, tags, .. }) = self.node.templates.request_build(new).await?;
        Ok(api::ReservedBuild {
            template_id: template_id(&name),
            build_id,
            public: false,
            names: vec![name.clone()],
            aliases: vec![name],
            tags,
        })
    }

    /// There is a link even if the files are present, because a client may be told to upload them again.
    async fn get_upload_link(&self, caller: &Caller, request: api::GetUploadLink) -> Answer<api::UploadLink> {
        let target = UploadTarget { team: caller.team()?.clone(), template: request.id, hash: request.hash };
        let present = self.node.templates.files.has(&target.team, &target.template, &target.hash)?;
        Ok(api::UploadLink {
            present,
            url: format!("{}/uploads/{}", caller.base_url()?, self.upload_links.issue(&target)),
        })
    }

    async fn start_build(&self, caller: &Caller, request: api::StartBuild) -> Answer<()> {
        let team = caller.team()?;
        self.node.templates.start_build(team, &request.id, &request.build, validate::recipe(team, request.body)?)?;
        Ok(())
    }

    async fn get_build_status(&self, caller: &Caller, request: api::GetBuildStatus) -> Answer<api::BuildStatus> {
        let report = self.node.templates.build_report(caller.team()?, &request.id, &request.build).await?;
        let limit = request.query.limit.unwrap_or(DEFAULT_LOG_PAGE).min(MAX_BUILD_LOG_PAGE);
        let entries = report.build_log.entries(request.query.logs_offset.unwrap_or(0), limit);
        let durability = if report.in_store { api::Durability::Store } else { api::Durability::Disk };
        Ok(api::BuildStatus {
            template_id: report.template_id,
            build_id: request.build,
            status: build_state(&report.status),
            logs: Vec::new(),
            log_entries: entries.iter().map(entry_view).collect(),
            progress: report.build_log.progress().iter().map(progress_view).collect(),
            durability: (report.status == BuildStatus::Ready).then_some(durability),
            reason: match report.status {
                BuildStatus::Failed { step, message } => {
                    Some(api::BuildFailure { message, step, log_entries: Vec::new() })
                }
                BuildStatus::Waiting | BuildStatus::Building | BuildStatus::Ready => None,
            },
        })
    }

    async fn list_builds(&self, caller: &Caller, request: api::ListBuilds) -> Answer<Page<api::Build>> {
        let (template, query) = (self.node.templates.template(caller.team()?, &request.id).await?, request.query);
        let is_wanted = |build: &&BuildInfo| {
            passes(&query.statuses, &[build_state(&build.status).to_string()])
                && passes(&query.tags, &tags_of(&template, build))
        };
        let builds = Vec::from_iter(template.builds.iter().rev().filter(is_wanted).cloned());
        let page = PageRequest::new(query.limit, &query.next_token)?;
        Ok(page.cut(&builds, false, position, |build| build_view(&template, build)))
    }
}
