//! Lists, describes, tags, deletes, pushes and warms templates.

use aenv_api_types::{self as api, Page, Time, untagged};
use aenv_orchestrator::{BuildStatus, Error, Team, TemplateError, TemplateInfo};

use super::Local;
use super::builds::{build_sizes, build_state, build_view};
use crate::control::paging::{PageRequest, Position};
use crate::control::validate::{self, V2_TIMEOUT};
use crate::control::{Answer, Caller, Templates};

fn view(template: &TemplateInfo) -> api::Template {
    let newest = &template.builds[template.builds.len() - 1];
    let usable = || template.builds.iter().rfind(|build| build.status == BuildStatus::Ready);
    let shown = template.default_build().or_else(usable).unwrap_or(newest);
    api::Template {
        sizes: build_sizes(shown),
        template_id: template.id.clone(),
        public: false,
        aliases: vec![template.name.clone()],
        names: vec![template.name.clone()],
        tags: template.tags.keys().cloned().collect(),
        created_at: Time(template.builds[0].created_at),
        updated_at: Time(newest.updated_at),
        created_by: (),
        last_spawned_at: (),
        spawn_count: 0,
        build_count: template.builds.len(),
        build_status: build_state(&shown.status),
        is_default: template.built_in,
    }
}

fn position(template: &TemplateInfo) -> Position<'_> {
    (template.builds[0].created_at.as_nanosecond(), &template.id)
}

impl Local {
    async fn newest_templates_first(&self, team: &Team) -> Answer<Vec<TemplateInfo>> {
        let mut templates = self.node.templates.list(team).await?;
        templates.sort_by(|a, b| position(b).cmp(&position(a)));
        Ok(templates)
    }
}

#[async_trait::async_trait]
impl Templates for Local {
    async fn list_templates(&self, caller: &Caller, request: api::ListTemplates) -> Answer<Page<api::Template>> {
        let page = PageRequest::new(request.query.limit, &request.query.next_token)?;
        Ok(page.cut(&self.newest_templates_first(caller.team()?).await?, false, position, view))
    }

    async fn list_templates_v1(&self, caller: &Caller, _: api::ListTemplatesV1) -> Answer<Vec<api::Template>> {
        Ok(self.newest_templates_first(caller.team()?).await?.iter().map(view).collect())
    }

    async fn get_template(&self, caller: &Caller, request: api::GetTemplate) -> Answer<api::TemplateDetail> {
        let template = self.node.templates.template(caller.team()?, untagged(&request.id)).await?;
        Ok(api::TemplateDetail {
            template: view(&template),
            builds: template.builds.iter().rev().map(|build| build_view(&template, build)).collect(),
            default_build: template.default_build().map(|build| build_view(&template, build)),
        })
    }

    async fn get_template_v1(&self, caller: &Caller, request: api::GetTemplateV1) -> Answer<api::TemplateDetail> {
        self.get_template(caller, api::GetTemplate { id: request.id }).await
    }

    /// To E2B's clients a snapshot is a template too.
    async fn delete_template(&self, caller: &Caller, request: api::DeleteTemplate) -> Answer<()> {
        let (team, id) = (caller.team()?, &request.id);
        if self.node.snapshots.get_local(team, untagged(id)).is_err() {
            match self.node.templates.delete(team, id).await {
                Err(Error::Template(TemplateError::NotFound { .. })) => {}
                outcome => return Ok(outcome?),
            }
        }
        self.node.snapshots.delete(team, untagged(id)).await?;
        Ok(())
    }

    async fn find_template(&self, caller: &Caller, request: api::FindTemplate) -> Answer<api::FoundTemplate> {
        let (team, name) = (caller.team()?, &request.name);
        let template_id = match self.node.templates.ready(team, name).await {
            Err(Error::Template(TemplateError::NotFound { .. })) => {
                self.node.snapshots.find(team, untagged(name)).await?.checkpoint.id.to_string()
            }
            outcome => outcome?,
        };
        Ok(api::FoundTemplate { template_id, public: false })
    }

    async fn assign_tags(&self, caller: &Caller, request: api::AssignTags) -> Answer<api::AssignedTags> {
        let api::NewTags { target, tags } = request.body;
        let build_id = self.node.templates.tag(caller.team()?, &target, &tags).await?;
        let tags = tags.iter().filter_map(|tag| tag.rsplit(':').next()).map(str::to_owned).collect();
        Ok(api::AssignedTags { tags, build_id })
    }

    async fn remove_tags(&self, caller: &Caller, request: api::RemoveTags) -> Answer<()> {
        self.node.templates.untag(caller.team()?, &request.body.name, &request.body.tags).await?;
        Ok(())
    }

    async fn list_tags(&self, caller: &Caller, request: api::ListTags) -> Answer<Vec<api::Tag>> {
        let tags = self.node.templates.template(caller.team()?, &request.id).await?.tags.into_iter();
        Ok(tags.map(|(tag, it)| api::Tag { tag, build_id: it.build, created_at: Time(it.created_at) }).collect())
    }

    async fn push_template(&self, caller: &Caller, request: api::PushTemplate) -> Answer<api::Pushed> {
        let team = caller.team()?;
        let target = validate::image_name(team, &request.body.image, request.body.image_registry)?;
        let image = target.reference.to_string();
        let pushed = self.node.snapshots.push(team, untagged(&request.id), target).await?;
        Ok(api::Pushed {
            image,
            digest: pushed.digest.to_string(),
            layers: pushed.layers,
            uploaded_bytes: pushed.uploaded_bytes,
        })
    }

    /// The path names what a create's `templateID` would, and the body has that create's sizes and drives.
    async fn warm_template(&self, caller: &Caller, request: api::WarmTemplate) -> Answer<api::Warmed> {
        let api::WarmOptions { image_registry, entrypoint, cpu_count, memory_mb, disk_size_mb, drives } = request.body;
        let template_id = Some(request.id);
        let create = api::NewSandbox {
            template_id,
            image_registry,
            entrypoint,
            cpu_count,
            memory_mb,
            disk_size_mb,
            drives,
            ..Default::default()
        };
        let (bytes, fetched_bytes) =
            self.node.sandboxes.warm(&self.new_sandbox(caller.team()?, create, V2_TIMEOUT)?).await?;
        Ok(api::Warmed { bytes, fetched_bytes })
    }
}
