//! The calls about finished templates, their tags, and images.

use aenv_api_types as api;
use aenv_proto::public as pb;
use aenv_proto::public::warm_request::Source;

use super::client::Client;
use super::fields::{self, given, missing, required, time};
use super::{Answer, builds};
use crate::control::validate::IMAGE_SCHEME;

fn id(pb::TemplateRequest { template }: pb::TemplateRequest) -> Answer<String> {
    required("template", template)
}

fn template(template: api::Template) -> pb::Template {
    let api::Template {
        sizes: api::BuildSizes { build_id, cpu_count, memory_mb, disk_size_mb, envd_version: _ },
        template_id,
        names,
        tags,
        created_at,
        updated_at,
        build_count,
        build_status,
        is_default,
        // These exist only for E2B's SDKs.
        public: _,
        aliases: _,
        created_by: (),
        last_spawned_at: (),
        spawn_count: _,
    } = template;
    pb::Template {
        template_id,
        names,
        tags,
        built_in: is_default,
        created_at: Some(time(created_at)),
        updated_at: Some(time(updated_at)),
        build_count: build_count as u64,
        build_id,
        build_status: builds::status(build_status),
        cpu_count,
        memory_mb,
        disk_size_mb,
    }
}

pub async fn list(client: Client, request: pb::ListTemplatesRequest) -> Answer<pb::ListTemplatesResponse> {
    let pb::ListTemplatesRequest { page_size, page_token } = request;
    let query = api::Paging { limit: fields::limit(page_size), next_token: given(page_token) };
    let (templates, next_page_token) = fields::page(client.call(api::ListTemplates { query }).await?, template);
    Ok(pb::ListTemplatesResponse { templates, next_page_token })
}

pub async fn get(client: Client, request: pb::TemplateRequest) -> Answer<pb::GetTemplateResponse> {
    let api::TemplateDetail { template: found, builds, default_build } =
        client.call(api::GetTemplate { id: id(request)? }).await?;
    Ok(pb::GetTemplateResponse {
        template: Some(template(found)),
        builds: builds.into_iter().map(builds::build).collect(),
        default_build: default_build.map(builds::build),
    })
}

pub async fn resolve(client: Client, request: pb::TemplateRequest) -> Answer<pb::ResolveTemplateResponse> {
    let api::FoundTemplate { template_id, public: _ } = client.call(api::FindTemplate { name: id(request)? }).await?;
    Ok(pb::ResolveTemplateResponse { template_id })
}

pub async fn delete(client: Client, request: pb::TemplateRequest) -> Answer<()> {
    client.call(api::DeleteTemplate { id: id(request)? }).await
}

pub async fn list_tags(client: Client, request: pb::TemplateRequest) -> Answer<pb::ListTagsResponse> {
    let tag =
        |api::Tag { tag, build_id, created_at }| pb::Tag { name: tag, build_id, created_at: Some(time(created_at)) };
    let tags = client.call(api::ListTags { id: id(request)? }).await?;
    Ok(pb::ListTagsResponse { tags: tags.into_iter().map(tag).collect() })
}

pub async fn assign_tags(client: Client, request: pb::AssignTagsRequest) -> Answer<pb::AssignTagsResponse> {
    let pb::AssignTagsRequest { target, tags } = request;
    let body = api::NewTags { target: required("target", target)?, tags };
    let api::AssignedTags { tags, build_id } = client.call(api::AssignTags { body }).await?;
    Ok(pb::AssignTagsResponse { build_id, tags })
}

pub async fn remove_tags(
    client: Client,
    pb::RemoveTagsRequest { template, tags }: pb::RemoveTagsRequest,
) -> Answer<()> {
    client.call(api::RemoveTags { body: api::TagRemoval { name: required("template", template)?, tags } }).await
}

pub async fn push(client: Client, request: pb::PushRequest) -> Answer<pb::PushResponse> {
    let pb::PushRequest { template, image, image_registry } = request;
    let body = api::PushOptions { image: required("image", image)?, image_registry: fields::registry(image_registry)? };
    let api::Pushed { image, digest, layers, uploaded_bytes } =
        client.call(api::PushTemplate { id: required("template", template)?, body }).await?;
    Ok(pb::PushResponse { image, digest, layers: layers as u64, uploaded_bytes })
}

pub async fn warm(client: Client, request: pb::WarmRequest) -> Answer<pb::WarmResponse> {
    let pb::WarmRequest { source, image_registry, cpu_count, memory_mb, disk_size_mb, drives, entrypoint } = request;
    let id = match source.ok_or_else(|| missing("template or image"))? {
        Source::Template(template) => required("template", template)?,
        Source::Image(image) => format!("{IMAGE_SCHEME}{}", image.strip_prefix(IMAGE_SCHEME).unwrap_or(&image)),
    };
    let (image_registry, drives) = (fields::registry(image_registry)?, fields::drives(drives)?);
    let body = api::WarmOptions { image_registry, entrypoint, cpu_count, memory_mb, disk_size_mb, drives };
    let api::Warmed { bytes, fetched_bytes } = client.call(api::WarmTemplate { id, body }).await?;
    Ok(pb::WarmResponse { bytes, fetched_bytes })
}
