//! `aenv build` checks a Dockerfile, and sends it to the node with the files that it needs.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, io};

use aenv_api_types::{self as api, Registry};
use aenv_cli::api::{Api, seconds};
use aenv_cli::error::{Error, Result};
use aenv_dockerfile::context::Context;
use aenv_dockerfile::{Base, Dockerfile};

use super::arguments::{Account, Build, Secret};
use super::follow::Job;
use super::login;
use super::upload::Upload;

pub async fn run(connect: impl FnOnce() -> Result<Api>, build: Build) -> Result<()> {
    let path = build.file.clone().unwrap_or_else(|| build.context.join("Dockerfile"));
    let (label, text) = read(&path, &build.settings.account)?;
    let build_args = BTreeMap::from_iter(build.build_arg.iter().filter_map(|arg| match arg.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((arg.clone(), env::var(arg).ok()?)),
    }));
    let file = Dockerfile::parse(&text, &build_args, build.target.as_deref());
    let file = file.map_err(|refusal| Error::Build(format!("{label}, {refusal}")))?;
    let Some(name) = build.name.filter(|_| !build.check) else {
        file.notes.iter().for_each(|note| eprintln!("note: {note}"));
        return Ok(());
    };

    let steps = file.outlined_steps();
    let sources = steps.flat_map(|step| step.action.context_sources().map(|source| (step.line, source)));
    let files = Context::open(&build.context, &path)?.needed_for(sources);
    let files = files.map_err(|(line, error)| Error::Build(format!("{label}, line {line}: {error}")))?;
    let mut job = Job::default();
    (job.name, job.tags) = (name, build.tag);
    job.recipe.force = Some(build.no_cache);
    job.recipe.step_timeout_seconds = build.step_timeout.map(seconds).transpose()?;
    job.recipe.from_dockerfile = Some(api::Dockerfile {
        text,
        context: Some(job.attach("context", Upload::Files(files))?),
        // The upload has only what the rules let through.
        ignore: Some(String::new()),
        target: build.target,
        build_args: Some(build_args),
        secrets: Some(build.secret.into_iter().map(read_secret).collect::<Result<_>>()?),
        image_registries: Some(logins(&file, &build.settings.account)?),
    });
    job.run(&connect()?, build.settings).await.map_err(|error| match error {
        Error::Build(message) if message.starts_with("line ") => Error::Build(format!("{label}, {message}")),
        other => other,
    })
}

/// Returns the Dockerfile's name for error messages, and its text.
fn read(path: &Path, account: &Account) -> Result<(String, String)> {
    let (label, text) = match path.to_str() {
        Some("-") if account.password_stdin => {
            return Err(Error::Usage("standard input cannot hold both the Dockerfile and the password"));
        }
        Some("-") => ("standard input".to_owned(), io::read_to_string(io::stdin())),
        _ => (path.strip_prefix(".").unwrap_or(path).display().to_string(), fs::read_to_string(path)),
    };
    let text = text.map_err(|source| Error::Local { action: "read", path: label.clone().into(), source })?;
    Ok((label, text))
}

fn read_secret(Secret { id, file, variable }: Secret) -> Result<(String, String)> {
    let name = variable.as_ref().unwrap_or(&id);
    let value = match file {
        Some(path) => fs::read_to_string(&path).map_err(|source| Error::Local { action: "read", path, source })?,
        None => env::var(name).map_err(|_| {
            Error::Build(format!("the variable {name} has no text for the secret {id}; set it, or give src=FILE"))
        })?,
    };
    Ok((id, value))
}

/// `--username` is for the registry of the image that the template is built on, or else of the first image.
fn logins(file: &Dockerfile, account: &Account) -> Result<BTreeMap<String, Registry>> {
    let own = file.lineage().find_map(|stage| if let Base::Image(image) = &stage.base { Some(image) } else { None });
    let mut logins = BTreeMap::new();
    for (number, image) in own.into_iter().chain(file.images()).enumerate() {
        if !logins.contains_key(image.registry()) {
            let name = image.to_string();
            logins.insert(
                image.registry(),
                if number == 0 { login::choose(account, &name) } else { login::saved(&name) }?,
            );
        }
    }
    Ok(logins.into_iter().filter_map(|(host, login)| Some((host.to_owned(), login?))).collect())
}
