//! Checks the requests that reserve and start a build.

use aenv_api_types::{self as api, Seconds, untagged};
use aenv_dockerfile::Dockerfile;
use aenv_orchestrator::{
    Action, Base, BuildStep, CopyOrigin, CopyStep, Error, FromDockerfile, NewBuild, Recipe, RunStep, Sizes, Startup,
    Team,
};
use aenv_proto::guest::{CopyFiles, CopySource};

use super::image_name;
use super::images::login;
use crate::control::{Answer, ApiError};

/// SDKs build on these when they are given no image.
const E2B_BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];

/// Treats an empty string as missing.
fn given(text: Option<&String>) -> Option<String> {
    text.filter(|text| !text.is_empty()).cloned()
}

pub fn new_build(team: &Team, body: api::NewBuild) -> Answer<NewBuild> {
    if body.max_cpu_count.or(body.max_memory_mb).is_some() {
        return Err(ApiError::bad_request(
            "maxCpuCount and maxMemoryMB are not supported, as a sandbox may ask for any size here; leave them out",
        ));
    }
    if body.name.as_ref().zip(given(body.alias.as_ref())).is_some_and(|(name, alias)| *name != alias) {
        return Err(ApiError::bad_request("alias is the older word for name; give only one of them"));
    }
    Ok(NewBuild {
        team: team.clone(),
        name: body.name.or(body.alias).ok_or_else(|| api::InvalidRequest::missing("name"))?,
        tags: body.tags.unwrap_or_default(),
        sizes: Sizes { cpu_count: body.cpu_count, memory_mib: body.memory_mb, disk_mib: body.disk_size_mb },
        min_free_mib: body.min_free_disk_mb,
    })
}

pub fn recipe(team: &Team, body: api::Recipe) -> Answer<Recipe> {
    let [image, parent, archive] =
        [&body.from_image, &body.from_template, &body.from_archive].map(|text| given(text.as_ref()));
    if body.from_image_registry.is_some() && (image.is_none() || archive.is_some()) {
        return Err(ApiError::bad_request("fromImageRegistry goes only with an image in a registry; leave it out"));
    }
    let steps = body.steps.unwrap_or_default();
    let mut recipe = Recipe::new(match (image, parent, archive, body.from_dockerfile) {
        (None, None, None, Some(dockerfile)) if steps.is_empty() => {
            Base::Dockerfile(from_dockerfile(dockerfile)?.into())
        }
        (.., Some(_)) => {
            return Err(ApiError::bad_request("fromDockerfile goes with no other base, and with no steps"));
        }
        (image, None, Some(files), None) => Base::Archive { files, image },
        (None, Some(parent), None, None) => Base::Template(untagged(&parent).to_owned()),
        (Some(image), None, None, None) if !E2B_BASE_IMAGES.contains(&image.as_str()) => {
            Base::Image(image_name(team, &image, body.from_image_registry)?)
        }
        (_, None, None, None) => Base::Template("base".to_owned()),
        _ => return Err(ApiError::bad_request("fromTemplate goes with neither fromImage nor fromArchive")),
    });
    for (number, step) in (1..).zip(steps) {
        let action = action(&step).map_err(|problem| ApiError::bad_request(format!("step {number}: {problem}")))?;
        recipe.steps.push(BuildStep { action, force: step.force == Some(true) });
    }
    let [start, ready] = [&body.start_cmd, &body.ready_cmd].map(|text| given(text.as_ref()));
    (recipe.startup, recipe.entrypoint) = (Startup { start, ready, ..Startup::default() }, body.entrypoint);
    recipe.force = body.force == Some(true);
    recipe.step_limit = body.step_timeout_seconds.map(Seconds::duration);
    if recipe.step_limit.is_some_and(|limit| limit.is_zero()) {
        return Err(ApiError::bad_request("stepTimeoutSeconds must be at least 1"));
    }
    Ok(recipe)
}

fn from_dockerfile(body: api::Dockerfile) -> Answer<FromDockerfile> {
    let api::Dockerfile { text, context, ignore, target, build_args, secrets, image_registries } = body;
    let file = Dockerfile::parse(&text, &build_args.unwrap_or_default(), given(target.as_ref()).as_deref());
    let file = file.map_err(|refusal| ApiError::bad_request(format!("the Dockerfile, {refusal}")))?;
    let mut logins = std::collections::BTreeMap::new();
    for (host, registry) in image_registries.unwrap_or_default() {
        logins.insert(aenv_oci::registry_name(&host).map_err(Error::Image)?, login(registry));
    }
    Ok(FromDockerfile { file, context: given(context.as_ref()), ignore, secrets: secrets.unwrap_or_default(), logins })
}

fn action(step: &api::BuildStep) -> Result<Action, &'static str> {
    Ok(match (step.kind.to_ascii_uppercase().as_str(), step.args.as_deref().unwrap_or_default()) {
        (kind @ ("COPY" | "ADD"), [source, destination, rest @ ..]) if rest.len() <= 2 => Action::Copy(CopyStep {
            origin: CopyOrigin::Upload(step.files_hash.clone().ok_or("COPY needs a filesHash")?),
            content: given(step.content_hash.as_ref()).or(step.files_hash.clone()).unwrap_or_default(),
            files: CopyFiles {
                keep_owners: kind == "ADD",
                source: CopySource::Tar(source.clone()),
                destination: destination.clone(),
                owner: given(rest.first()),
                mode: given(rest.get(1)).map(|text| mode(&text)).transpose()?,
            },
        }),
        ("RUN" | "ENV" | "WORKDIR" | "USER", _)
            if given(step.files_hash.as_ref()).or(given(step.content_hash.as_ref())).is_some() =>
        {
            return Err("filesHash and contentHash go only with COPY and ADD");
        }
        ("RUN", [command, rest @ ..]) if rest.len() <= 1 => {
            Action::Run(RunStep::of_script(command.clone(), given(rest.first())))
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

fn mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777).ok_or("its mode is not octal, up to 7777")
}
