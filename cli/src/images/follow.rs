//! Sends a build to the node, and prints its progress until it ends.

use std::io::{self, Write};
use std::time::Duration;

use aenv_api_types::{
    BuildFailure, BuildLogLevel, BuildProgress, BuildState, BuildStep, Durability, NewBuild, Recipe, ReservedBuild,
};
use aenv_cli::api::{Api, LOG_PAGE};
use aenv_cli::context::{Hashes, Upload};
use aenv_cli::error::{Error, Result};

use super::arguments::Settings;
use super::progress::Display;

const POLL: Duration = Duration::from_millis(200);
const DEFAULT_TAG: &str = "default";

#[derive(Default)]
pub struct Job {
    pub name: String,
    pub tags: Vec<String>,
    pub recipe: Recipe,
    /// The files to upload, each with the label that the progress bar shows.
    uploads: Vec<(String, Hashes, Upload)>,
    /// The origin of each step, in the order of the recipe's steps.
    origins: Vec<Origin>,
}

/// Where a step is in the Dockerfile, and how the user wrote it.
#[derive(Clone)]
pub struct Origin {
    pub location: String,
    /// The text to show instead of the step as the node logs it. The two differ because the client wraps a RUN command,
    /// and because an ADD step does not carry its archive's name.
    pub written: Option<String>,
}

impl Job {
    pub fn add(&mut self, step: BuildStep, origin: Origin) {
        self.recipe.steps.get_or_insert_default().push(step);
        self.origins.push(origin);
    }

    /// Adds an upload to the job, and returns the hashes by which the recipe refers to it.
    pub fn attach(&mut self, label: &str, upload: Upload) -> Result<Hashes> {
        let hashes = upload.hashes()?;
        self.uploads.push((label.to_owned(), hashes.clone(), upload));
        Ok(hashes)
    }

    pub async fn run(mut self, api: &Api, settings: Settings) -> Result<()> {
        (self.recipe.start_cmd, self.recipe.ready_cmd) = (settings.start_cmd, settings.ready_cmd);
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
        for (label, hashes, upload) in &self.uploads {
            let link = api.upload_link(&build, &hashes.tar).await?;
            if self.recipe.force == Some(true) || !link.present {
                send(api, &link.url, label, upload.pack(hashes)?).await?;
            }
        }
        api.start_build(&build, self.recipe.clone()).await?;
        self.follow(api, &build).await?;
        Ok(writeln!(io::stdout(), "{}", self.name)?)
    }

    async fn follow(&self, api: &Api, build: &ReservedBuild) -> Result<()> {
        let (mut display, mut offset) = (Display::default(), 0);
        let (mut step, mut echo) = (String::new(), None);
        loop {
            let status = api.build_status(build, offset).await?;
            // The layers' progress is shown after the base image's log entries and before the rest. Errors are skipped
            // here, because the caller prints the failure once at the end.
            let mut entries = status.log_entries.iter().filter(|entry| entry.level != BuildLogLevel::Error).peekable();
            while let Some(entry) = entries.next_if(|entry| entry.step == "base") {
                display.line(&entry.message);
            }
            for BuildProgress { name, phase, done, total } in &status.progress {
                display.show(name, &phase.to_string(), *done, *total);
            }
            for entry in entries {
                let mut message = entry.message.clone();
                // A step's first entry is its heading.
                if entry.step != step {
                    step.clone_from(&entry.step);
                    let written = self.origin(&step).and_then(|origin| origin.written.as_ref());
                    let sent = message.split_once("] ").map(|(_, sent)| sent.trim_start_matches("CACHED "));
                    echo = sent.map(str::to_owned).zip(written);
                    message = as_written(message, &echo);
                }
                display.line(&message);
            }
            offset += status.log_entries.len();
            match status.status {
                _ if status.log_entries.len() >= LOG_PAGE => {}
                BuildState::Error => return Err(self.failure(status.reason, &echo)),
                BuildState::Ready => {
                    if status.durability == Some(Durability::Disk) {
                        display.line("note: the store does not answer, so only this node has the template for now");
                    }
                    return Ok(());
                }
                BuildState::Waiting | BuildState::Building => tokio::time::sleep(POLL).await,
            }
        }
    }

    fn origin(&self, step: &str) -> Option<&Origin> {
        self.origins.get(step.parse::<usize>().ok()?.checked_sub(1)?)
    }

    fn failure(&self, reason: Option<BuildFailure>, echo: &Option<(String, &String)>) -> Error {
        let Some(BuildFailure { message, step, .. }) = reason else {
            return Error::Build("the build failed".to_owned());
        };
        let location = self.origin(&step).map(|origin| format!("{}: ", origin.location)).unwrap_or_default();
        Error::Build(location + as_written(message, echo).trim_end())
    }
}

fn as_written(message: String, echo: &Option<(String, &String)>) -> String {
    echo.as_ref().map(|(sent, written)| message.replacen(sent, written, 1)).unwrap_or(message)
}

async fn send(api: &Api, url: &str, label: &str, file: std::fs::File) -> Result<()> {
    let (mut display, total) = (Display::default(), file.metadata()?.len());
    let bar = display.show(label, "sending", 0, total);
    api.upload(url, file, move |sent| bar.set_position(sent)).await
}
