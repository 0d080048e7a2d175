//! Takes a build to the node, and follows it to its end.

use std::io::{self, Write};
use std::time::Duration;

use aenv_cli::api::{Api, Build, LOG_PAGE, Progress, Reason, Recipe};
use aenv_cli::context::Upload;
use aenv_cli::error::{Error, Result};

use super::arguments::Settings;
use super::progress::Display;

const POLL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Job {
    pub name: String,
    pub tags: Vec<String>,
    pub recipe: Recipe,
    /// Each with its label and its hash.
    uploads: Vec<(String, String, Upload)>,
    /// Where each step stands in the Dockerfile.
    pub places: Vec<String>,
}

impl Job {
    /// Returns the hash by which the recipe names it.
    pub fn attach(&mut self, label: &str, upload: Upload) -> Result<String> {
        let hash = upload.hash()?;
        self.uploads.push((label.to_owned(), hash.clone(), upload));
        Ok(hash)
    }

    pub async fn run(mut self, api: &Api, settings: Settings) -> Result<()> {
        (self.recipe.start_cmd, self.recipe.ready_cmd) = (settings.start_cmd, settings.ready_cmd);
        let build = api.new_build(&self.name, &self.tags, settings.sizes.shape()).await?;
        for (label, hash, upload) in &self.uploads {
            let link = api.upload_link(&build, hash).await?;
            if let Some(url) = link.url.filter(|_| self.recipe.force || !link.present) {
                send(api, &url, label, upload.pack(hash)?).await?;
            }
        }
        api.start_build(&build, &self.recipe).await?;
        self.follow(api, &build).await?;
        Ok(writeln!(io::stdout(), "{}", self.name)?)
    }

    async fn follow(&self, api: &Api, build: &Build) -> Result<()> {
        let (mut display, mut offset) = (Display::default(), 0);
        loop {
            let status = api.build_status(build, offset).await?;
            for progress in &status.progress {
                display.show(progress);
            }
            // The node logs a failure's reason too, which is printed once, as the error.
            let reason = status.reason.as_ref().map(|reason| &reason.message);
            for entry in status.log_entries.iter().filter(|entry| Some(&entry.message) != reason) {
                display.line(entry.message.trim_end_matches('\n'));
            }
            offset += status.log_entries.len();
            match status.status.as_str() {
                _ if status.log_entries.len() >= LOG_PAGE => {}
                "error" => return Err(self.failure(status.reason)),
                "ready" => {
                    if status.durability.as_deref() == Some("disk") {
                        display.line("note: the store does not answer, so only this node has the template for now");
                    }
                    return Ok(());
                }
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    fn failure(&self, reason: Option<Reason>) -> Error {
        let Some(Reason { message, step }) = reason else { return Error::Build("the build failed".to_owned()) };
        let message = message.trim_end();
        match step.and_then(|step| self.places.get(step.parse::<usize>().ok()?.checked_sub(1)?)) {
            Some(place) => Error::Build(format!("{place}: {message}")),
            None => Error::Build(message.to_owned()),
        }
    }
}

async fn send(api: &Api, url: &str, label: &str, file: std::fs::File) -> Result<()> {
    let (mut display, total) = (Display::default(), file.metadata()?.len());
    let bar = display.show(&Progress { name: label.to_owned(), phase: "sending".to_owned(), done: 0, total });
    api.upload(url, file, move |sent| bar.set_position(sent)).await
}
