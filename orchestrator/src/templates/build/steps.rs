//! A build's steps. Each one that can change the disk adds a layer.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_oci::Fetched;
use aenv_proto::guest::{CopyFiles, ImageSettings, Role, Run, RunKind};
use aenv_service::tasks::run_blocking;
use serde::Serialize;

use super::accounts::NamedAccounts;
use super::expand::expand;
use super::worker::Claim;
use super::{BuildWorker, Disk, key, require_depth};
use crate::model::{Error, Manifest, Result, TemplateError, VmError, VmSize};
use crate::vm::{Agent, Vm};

/// What `$PATH` means in an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
const SHOWN_CHARS: usize = 400;
/// Raise this when the results of steps change, and cached steps run again.
const STEPS_VERSION: u32 = 2;

/// The tars of a build's COPY steps, by their hashes.
pub type Uploads = HashMap<String, Fetched>;

#[derive(Debug, Clone)]
pub struct BuildStep {
    pub action: Action,
    /// Run it, and all after it, even if they are cached.
    pub force: bool,
}

#[derive(Debug, Clone, Serialize)]
pub enum Action {
    Copy(CopyStep),
    Run { command: String, user: Option<String> },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

#[derive(Debug, Clone, Serialize)]
pub struct CopyStep {
    /// The hash that the tar was uploaded under.
    #[serde(skip)]
    pub files: String,
    /// Stands for the tar in the cache. It may leave out the files' times, so that a fresh checkout finds its steps.
    pub content: String,
    pub source: String,
    pub destination: String,
    pub owner: Option<String>,
    /// If there is no `owner`, the files get the tar's owners, as with ADD, instead of root.
    pub keep_owners: bool,
    pub mode: Option<u32>,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Self::Copy(CopyStep { source, destination, keep_owners, .. }) => {
                format!("{} {source} {destination}", if *keep_owners { "ADD" } else { "COPY" })
            }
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
    fn apply(&self, settings: &mut ImageSettings) -> Result<Option<Self>> {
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
                let path = Path::new("/").join(settings.workdir.as_deref().unwrap_or_default()).join(expand(path));
                settings.workdir = Some(path.components().collect::<PathBuf>().to_string_lossy().into_owned());
                return Ok(Some(self.clone()));
            }
            Self::Run { .. } => return Ok(Some(self.clone())),
            Self::Copy(copy) => {
                let (destination, owner) = (expand(&copy.destination), copy.owner.as_ref().map(expand));
                return Ok(Some(Self::Copy(CopyStep { destination, owner, ..copy.clone() })));
            }
        }
        Ok(None)
    }
}

/// What one guest does to a disk.
#[derive(Serialize)]
struct Change {
    /// These are made first, if the image lacks them.
    accounts: Vec<String>,
    action: Option<Action>,
    #[serde(skip)]
    force: bool,
    /// Its name in an error.
    #[serde(skip)]
    what: String,
}

impl BuildWorker<'_> {
    pub async fn run_steps(
        &mut self,
        mut disk: Disk,
        settings: &mut ImageSettings,
        size: VmSize,
        steps: &[BuildStep],
        uploads: &Uploads,
    ) -> Result<Disk> {
        let (mut force, mut named, build_log) = (false, NamedAccounts::default(), self.build_log.clone());
        for (number, step) in (1..).zip(steps) {
            build_log.begin(number);
            force |= step.force;
            let what = format!("step {number} ({})", step.action);
            let announce = |is_cached: bool| {
                let cached = if is_cached { "CACHED " } else { "" };
                build_log.say(format!("[{number}/{}] {cached}{}", steps.len(), step.action));
            };
            let Some(action) = step.action.apply(settings).map_err(Error::within(&what))? else {
                if let (Action::User(_), Some(user)) = (&step.action, &settings.user) {
                    named.note(user);
                }
                announce(false);
                continue;
            };
            let change = Change { accounts: named.needed_by(&action, settings), action: Some(action), force, what };
            disk = self.change(disk, Manifest::new(size, settings.clone()), change, uploads, announce).await?;
        }
        let accounts = named.rest();
        if accounts.is_empty() {
            return Ok(disk);
        }
        let change = Change { what: format!("USER {}", accounts.join(", ")), accounts, action: None, force };
        self.change(disk, Manifest::new(size, settings.clone()), change, uploads, drop).await
    }

    /// `announce` is told whether the result was cached, before any output.
    async fn change(
        &mut self,
        disk: Disk,
        mut outline: Manifest,
        change: Change,
        uploads: &Uploads,
        announce: impl FnOnce(bool),
    ) -> Result<Disk> {
        outline.disk_layers = disk.layers();
        require_depth(outline.disk_layers.len() + 1)?;
        // What a command fetched for one team is not what another's first build should get.
        let below = (&self.team, &outline.disk_layers, outline.size.disk_mib, &outline.image);
        let key = key("steps", (STEPS_VERSION, below, &change));
        let claim = self.claim(&key, (!change.force).then_some(Duration::ZERO)).await?;
        announce(matches!(claim, Claim::Cached(_)));
        let _making = match claim {
            Claim::Cached(cached) => return Ok(cached),
            Claim::Missing(making) => making,
        };
        let vm = self.guest(&outline, Role::Sandbox).await?;
        let captured = async {
            self.carry_out(&vm, &outline.image, &change, uploads).await?;
            vm.capture_disk(&outline).await
        };
        let captured = captured.await;
        let captured = self.or_dismiss(captured).await.map_err(Error::within(&change.what))?;
        // A mount or a kernel setting that reached the next step would make that depend on what is cached.
        self.leave().await;
        self.builder.remember(&key, captured.manifest_ref, disk.data_bytes + captured.added_bytes).await
    }

    async fn carry_out(&self, vm: &Vm, settings: &ImageSettings, change: &Change, uploads: &Uploads) -> Result<()> {
        let work = async {
            let mut agent = Agent::connect(&vm.connector).await?;
            agent.set_image(settings).await?;
            for name in &change.accounts {
                agent.add_account(name).await?;
            }
            match change.action.clone() {
                Some(Action::Run { command, user }) => {
                    let run = Run { command, user, kind: RunKind::Step };
                    self.require_success(&change.what, agent.run(&run, |text| self.build_log.output(&text)).await?)?;
                }
                Some(Action::Copy(CopyStep { files, source, destination, owner, keep_owners, mode, .. })) => {
                    let upload = uploads.get(&files).cloned().ok_or(TemplateError::NoFiles(files))?;
                    let tar =
                        run_blocking(move || upload.measure()).await?.reader().map_err(Error::io("read an upload"))?;
                    agent.copy(&CopyFiles { source, destination, owner, keep_owners, mode }, tar).await?;
                }
                Some(_) => agent.make_workdir().await?,
                None => {}
            }
            agent.freeze().await
        };
        self.in_time(&change.what, vm.while_alive(self.step_limit, work).await)
    }

    pub(super) fn require_success(&self, what: &str, exit_code: i32) -> Result<()> {
        if exit_code == 0 { Ok(()) } else { Err(self.failure(what, format!("failed with exit code {exit_code}"))) }
    }

    pub(super) fn in_time<T>(&self, what: &str, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error {
            Error::Vm(VmError::TooSlow(limit)) => self.failure(what, format!("timed out after {limit:?}")),
            _ => error,
        })
    }

    fn failure(&self, what: &str, outcome: String) -> Error {
        TemplateError::CommandFailed { what: what.to_owned(), outcome, output: self.build_log.tail() }.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_build_on_those_before_them() {
        let mut settings = ImageSettings::default();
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
