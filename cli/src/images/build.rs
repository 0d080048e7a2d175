//! `aenv build` converts a Dockerfile and its context into build steps and uploads.

use std::path::Path;
use std::{fs, io};

use aenv_api_types::BuildStep;
use aenv_cli::api::{Api, seconds};
use aenv_cli::context::{self, Context, Hashes, Selection, Upload};
use aenv_cli::error::{Error, Result};
use aenv_dockerfile::{Action, Base, Dockerfile, Source};

use super::arguments::Build;
use super::follow::{Job, Origin};
use super::login;

pub async fn run(api: &Api, build: Build) -> Result<()> {
    let file = build.file.clone().unwrap_or_else(|| build.context.join("Dockerfile"));
    let context = Context::open(&build.context, &file)?;
    let (label, Dockerfile { base, steps, notes }) = read(&file, &build)?;
    for note in notes {
        eprintln!("note: {note}");
    }
    let mut job = Job::default();
    (job.name, job.tags) = (build.name, build.tag);
    job.recipe.force = Some(build.no_cache);
    job.recipe.step_timeout_seconds = build.step_timeout.map(seconds).transpose()?;
    match base {
        Base::Template(template) => job.recipe.from_template = Some(template),
        Base::Image(image) => {
            job.recipe.from_image_registry = login::choose(&build.settings.account, &image)?;
            job.recipe.from_image = Some(image);
        }
    }
    for (line, action) in steps {
        let location = format!("{label}, line {line}");
        add(&mut job, &context, action, &location).map_err(|error| Error::Build(format!("{location}: {error}")))?;
    }
    job.run(api, build.settings).await
}

/// Parses the Dockerfile, and also returns its name for error messages.
fn read(file: &Path, build: &Build) -> Result<(String, Dockerfile)> {
    let (label, text) = match file.to_str() {
        Some("-") if build.settings.account.password_stdin => {
            return Err(Error::Usage("standard input cannot hold both the Dockerfile and the password"));
        }
        Some("-") => ("standard input".to_owned(), io::read_to_string(io::stdin())),
        _ => (file.strip_prefix(".").unwrap_or(file).display().to_string(), fs::read_to_string(file)),
    };
    let text = text.map_err(|source| context::Error::Read { path: label.clone().into(), source })?;
    let args = build.build_arg.iter().filter_map(|arg| match arg.split_once('=') {
        Some((name, value)) => Some((name.to_owned(), value.to_owned())),
        None => Some((arg.clone(), std::env::var(arg).ok()?)),
    });
    match aenv_dockerfile::parse(&text, &args.collect()) {
        Ok(parsed) => Ok((label, parsed)),
        Err(refusal) => Err(Error::Build(format!("{label}, {refusal}"))),
    }
}

fn add(job: &mut Job, context: &Context, action: Action, location: &str) -> Result<()> {
    let mut origin = Origin { location: location.to_owned(), written: None };
    let (kind, args) = match action {
        Action::Run { command, written } => {
            origin.written = Some(format!("RUN {written}"));
            ("RUN", vec![command])
        }
        Action::Env(pairs) => ("ENV", pairs.into_iter().flat_map(<[String; 2]>::from).collect()),
        Action::Workdir(path) => ("WORKDIR", vec![path]),
        Action::User(user) => ("USER", vec![user]),
        Action::Copy(source, target) => {
            for Selection { source, upload, unpacked } in select(context, source, location)? {
                let slash = if unpacked && !target.path.ends_with('/') { "/" } else { "" };
                let archive = if let Upload::Archive(path) = &upload { path.file_name() } else { None };
                let label = archive.map_or_else(|| source.clone(), |name| name.display().to_string());
                origin.written = unpacked.then(|| format!("ADD {label} {}", target.path));
                let Hashes { tar, content } = job.attach(&label, upload)?;
                let args = vec![source, target.path.clone() + slash, target.owner.clone(), target.mode.clone()];
                let kind = if unpacked { "ADD" } else { "COPY" };
                let step = BuildStep { files_hash: Some(tar), content_hash: Some(content), ..step(kind, args) };
                job.add(step, origin.clone());
            }
            return Ok(());
        }
    };
    job.add(step(kind, args), origin);
    Ok(())
}

fn step(kind: &str, args: Vec<String>) -> BuildStep {
    BuildStep { kind: kind.to_owned(), args: Some(args), ..BuildStep::default() }
}

fn select(context: &Context, source: Source, location: &str) -> Result<Vec<Selection>> {
    match source {
        Source::Heredoc { name, text } => {
            let upload = Upload::Text { name: name.clone(), text, modified: jiff::Timestamp::now() };
            Ok(vec![Selection { source: name, upload, unpacked: false }])
        }
        Source::Context { pattern, unpack } => {
            let selections = context.select(&pattern, unpack)?;
            if selections.is_empty() {
                eprintln!("note: {location}: nothing matches {pattern}");
            }
            Ok(selections)
        }
    }
}
