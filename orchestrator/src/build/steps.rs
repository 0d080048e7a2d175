//! A build's steps. Each one that can change the disk adds a layer.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_oci::Fetched;
use aenv_proto::guest::{CopyFiles, Prepare, Role, Run, RunKind};
use serde::Serialize;

use super::expand::expand;
use super::{Bench, Disk, key, require_depth};
use crate::agent::Agent;
use crate::error::{Error, Result};
use crate::flights::blocking;
use crate::machine::Machine;
use crate::manifest::{Manifest, Shape};
use crate::team::Team;

/// What `$PATH` means in an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
const SHOWN_CHARS: usize = 400;

#[derive(Debug, Clone)]
pub struct BuildStep {
    pub action: Action,
    /// Run it, and all after it, even if they are cached.
    pub force: bool,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub enum Action {
    /// `files` is the hash that their tar was uploaded under.
    Copy {
        files: String,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    Run {
        command: String,
        user: Option<String>,
    },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Copy { source, destination, .. } => format!("COPY {source} {destination}"),
            Self::Run { command, .. } => format!("RUN {command}"),
            // Values may be secrets.
            Self::Env(pairs) => pairs.iter().fold("ENV".to_owned(), |text, (name, _)| text + " " + name),
            Self::Workdir(path) => format!("WORKDIR {path}"),
            Self::User(user) => format!("USER {user}"),
        };
        write!(f, "{text:.SHOWN_CHARS$}{}", if text.chars().count() > SHOWN_CHARS { "..." } else { "" })
    }
}

impl Action {
    /// Changes the settings, and returns what is left to do to the disk.
    fn apply(&self, settings: &mut Prepare) -> Result<Option<Self>> {
        let mut variables = settings.env.clone();
        variables.entry("PATH".to_owned()).or_insert_with(|| DEFAULT_PATH.to_owned());
        let expand = |text: &String| expand(text, &variables);
        match self {
            Self::Env(pairs) => {
                for (name, value) in pairs.iter().map(|(name, value)| (name.clone(), expand(value))) {
                    let too_long = name.len() + value.len() > MAX_VARIABLE_BYTES;
                    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') || too_long {
                        let rule = "named without `=`, free of NUL and shorter than 128 KiB";
                        return Err(Error::Invalid { what: "a variable", rule });
                    }
                    settings.env.insert(name, value);
                }
            }
            Self::User(user) => settings.user = Some(expand(user)),
            Self::Workdir(path) => {
                let path = Path::new(settings.workdir.as_deref().unwrap_or("/")).join(expand(path));
                settings.workdir = Some(path.components().collect::<PathBuf>().to_string_lossy().into_owned());
                return Ok(Some(self.clone()));
            }
            Self::Run { .. } => return Ok(Some(self.clone())),
            Self::Copy { .. } => {
                let mut copy = self.clone();
                if let Self::Copy { destination, owner, .. } = &mut copy {
                    (*destination, *owner) = (expand(destination), owner.as_ref().map(expand));
                }
                return Ok(Some(copy));
            }
        }
        Ok(None)
    }
}

impl Bench<'_> {
    /// `files` has the tars of the COPY steps.
    pub async fn run_steps(
        &mut self,
        team: &Team,
        mut disk: Disk,
        settings: &mut Prepare,
        shape: Shape,
        steps: &[BuildStep],
        files: &Path,
    ) -> Result<Disk> {
        let mut force = false;
        for (number, step) in (1..).zip(steps) {
            self.journal.begin(number);
            force |= step.force;
            let (count, what) = (format!("[{number}/{}]", steps.len()), format!("step {number} ({})", step.action));
            let Some(action) = step.action.apply(settings).map_err(Error::within(&what))? else {
                self.journal.say(format!("{count} {}", step.action));
                continue;
            };
            let outline = Manifest { disk_layers: disk.layers(), ..Manifest::new(shape, settings.clone()) };
            require_depth(outline.disk_layers.len() + 1)?;
            // What a command fetched for one team is not what another's first build should get.
            let key = key("steps", (team, &outline.disk_layers, shape.disk_mib, &outline.image, &action));
            let _making = self.claim(&key).await?;
            if !force && let Some(cached) = self.builder.cached_within(&key, Duration::ZERO).await? {
                self.journal.say(format!("{count} CACHED {}", step.action));
                disk = cached;
                continue;
            }
            self.journal.say(format!("{count} {}", step.action));
            let machine = self.guest(&outline, Role::Sandbox).await?;
            let captured = async {
                self.carry_out(&machine, &outline.image, action, &what, files).await?;
                machine.capture_disk(&outline).await
            };
            let captured = captured.await;
            let captured = self.or_dismiss(captured).await.map_err(Error::within(&what))?;
            // A mount or a kernel setting that reached the next step would make that depend on what is cached.
            self.dismiss().await;
            disk = self.builder.remember(&key, captured.kept, disk.data_bytes + captured.added_bytes).await?;
        }
        Ok(disk)
    }

    async fn carry_out(
        &self,
        machine: &Machine,
        settings: &Prepare,
        action: Action,
        what: &str,
        files: &Path,
    ) -> Result<()> {
        let work = async {
            let mut agent = Agent::connect(&machine.link).await?;
            agent.set_image(settings).await?;
            match action {
                Action::Run { command, user } => {
                    let run = Run { command, user, kind: RunKind::Step };
                    self.require_success(what, agent.run(&run, |text| self.journal.output(&text)).await?)?;
                }
                Action::Copy { files: hash, source, destination, owner, mode } => {
                    let file = std::fs::File::open(files.join(&hash)).map_err(|_| Error::NoFiles(hash))?;
                    let upload = Fetched::of_file(file, format!("the upload of {source}"))?;
                    let tar =
                        blocking(move || upload.measure()).await?.reader().map_err(Error::io("read an upload"))?;
                    agent.copy(&CopyFiles { source, destination, owner, mode }, tar).await?;
                }
                _ => agent.make_workdir().await?,
            }
            agent.freeze().await
        };
        self.in_time(what, machine.while_alive(self.step_limit, work).await)
    }

    pub(super) fn require_success(&self, what: &str, exit_code: i32) -> Result<()> {
        if exit_code == 0 { Ok(()) } else { Err(self.failure(what, format!("failed with exit code {exit_code}"))) }
    }

    pub(super) fn in_time<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error {
            Error::TooSlow(limit) => self.failure(what, format!("timed out after {limit:?}")),
            _ => error,
        })
    }

    fn failure(&self, what: &str, outcome: String) -> Error {
        Error::CommandFailed { what: what.to_owned(), outcome, output: self.journal.tail() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_build_on_those_before_them() {
        let mut settings = Prepare::default();
        let env =
            |pairs: &[(&str, &str)]| Action::Env(pairs.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect());
        let workdir = |path: &str| Action::Workdir(path.to_owned());
        for action in [env(&[("A", "app"), ("B", "$A"), ("PATH", "/x:$PATH")]), workdir("/$A/"), workdir("./src")] {
            action.apply(&mut settings).unwrap();
        }
        assert_eq!(settings.workdir.as_deref(), Some("/app/src"));
        assert_eq!((settings.env["B"].as_str(), &settings.env["PATH"]), ("", &format!("/x:{DEFAULT_PATH}")));
        assert!(env(&[("A=B", "")]).apply(&mut settings).is_err());
    }
}
