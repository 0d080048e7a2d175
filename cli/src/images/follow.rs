//! Sends a build to the node, and prints its progress until it ends.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use aenv_api_types::{BuildLogLevel, BuildProgress, BuildState, Durability, NewBuild, Recipe, ReservedBuild};
use aenv_cli::api::{Api, LOG_PAGE};
use aenv_cli::error::{Error, Result};

use super::arguments::Settings;
use super::progress::Display;
use super::upload::Upload;

/// The time between two polls grows with the build's, so that a build whose steps are cached returns at once.
const POLL: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(200));
const DEFAULT_TAG: &str = "default";

#[derive(Default)]
pub struct Job {
    pub name: String,
    pub tags: Vec<String>,
    pub recipe: Recipe,
    /// The file to upload, with the label that the progress bar shows, and its hash.
    upload: Option<(&'static str, String, Upload)>,
}

impl Job {
    /// Gives the job its upload, and returns the hash by which the recipe refers to that.
    pub fn attach(&mut self, label: &'static str, upload: Upload) -> Result<String> {
        let hash = upload.hash()?;
        self.upload = Some((label, hash.clone(), upload));
        Ok(hash)
    }

    pub async fn run(mut self, api: &Api, settings: Settings) -> Result<()> {
        (self.recipe.start_cmd, self.recipe.ready_cmd) = (settings.start_cmd, settings.ready_cmd);
        self.recipe.entrypoint = Some(!settings.no_entrypoint);
        // The node adds the default tag to a name without a tag only if the build has no other tags.
        if !self.name.contains(':') {
            self.tags.push(DEFAULT_TAG.to_owned());
        }
        let new = NewBuild {
            name: Some(self.name.clone()),
            tags: Some(self.tags.clone()),
            cpu_count: settings.sizes.cpus,
            memory_mb: settings.sizes.memory,
            disk_size_mb: settings.sizes.disk,
            ..NewBuild::default()
        };
        let build = api.new_build(new).await?;
        if let Some((label, hash, upload)) = &self.upload {
            let link = api.upload_link(&build, hash).await?;
            if self.recipe.force == Some(true) || !link.present {
                send(api, &link.url, label, upload.pack_as(hash)?).await?;
            }
        }
        api.start_build(&build, self.recipe.clone()).await?;
        follow(api, &build).await?;
        Ok(writeln!(io::stdout(), "{}", self.name)?)
    }
}

async fn follow(api: &Api, build: &ReservedBuild) -> Result<()> {
    let (mut display, mut offset, began) = (Display::default(), 0, Instant::now());
    loop {
        let status = api.build_status(build, offset).await?;
        // The layers' progress is shown after the base image's log entries and before the rest. Errors are skipped here,
        // because the caller prints the failure once at the end.
        let mut entries = status.log_entries.iter().filter(|entry| entry.level != BuildLogLevel::Error).peekable();
        while let Some(entry) = entries.next_if(|entry| entry.step == "base") {
            display.line(&entry.message);
        }
        for BuildProgress { name, phase, done, total } in &status.progress {
            display.show(name, &phase.to_string(), *done, *total);
        }
        entries.for_each(|entry| display.line(&entry.message));
        offset += status.log_entries.len();
        match status.status {
            _ if status.log_entries.len() >= LOG_PAGE => {}
            BuildState::Error => {
                let message = status.reason.as_ref().map_or("the build failed", |reason| reason.message.trim_end());
                return Err(Error::Build(message.to_owned()));
            }
            BuildState::Ready => {
                if status.durability == Some(Durability::Disk) {
                    display.line("note: the store does not answer, so only this node has the template for now");
                }
                return Ok(());
            }
            BuildState::Waiting | BuildState::Building => {
                tokio::time::sleep((began.elapsed() / 10).clamp(POLL.0, POLL.1)).await
            }
        }
    }
}

async fn send(api: &Api, url: &str, label: &str, file: std::fs::File) -> Result<()> {
    let (mut display, total) = (Display::default(), file.metadata()?.len());
    let bar = display.show(label, "sending", 0, total);
    api.upload(url, file, move |sent| bar.set_position(sent)).await
}
