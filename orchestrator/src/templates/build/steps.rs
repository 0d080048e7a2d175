//! Runs a build's steps. Each one that can change the disk adds a layer.

use std::io::{self, BufWriter, Read};
use std::time::Duration;

use aenv_proto::guest::{Edit, EditAction, ImageSettings, Role, Run, RunKind};
use aenv_service::tasks::run_blocking;
use serde::Serialize;

use super::accounts::NamedAccounts;
use super::action::{Action, CopyStep, Origin, RunStep};
use super::mounts::without_secrets;
use super::worker::Claim;
use super::{BuildWorker, Disk, key, require_depth};
use crate::model::{Error, Manifest, Result, TemplateError, VmError, VmSize};
use crate::vm::{Agent, Capture};

/// Raise this when the results of steps change, and cached steps run again.
const STEPS_VERSION: u32 = 3;
const PIPE_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct BuildStep {
    pub action: Action,
    /// Run it, and all after it, even if they are cached.
    pub force: bool,
}

/// A disk with its settings, as far as the steps have got.
#[derive(Clone)]
pub struct Stage {
    pub disk: Disk,
    pub settings: ImageSettings,
    /// The size of its steps' guests.
    pub size: VmSize,
    /// Whether its steps run even if they are cached.
    pub force: bool,
    named: NamedAccounts,
}

/// How a step appears in the log and in errors.
pub struct Heading {
    pub number: usize,
    pub count: usize,
    pub text: String,
    /// Its line, if it is from a Dockerfile.
    pub line: Option<usize>,
}

impl Stage {
    pub fn new(disk: Disk, settings: ImageSettings, size: VmSize) -> Self {
        Self { disk, settings, size, force: false, named: NamedAccounts::default() }
    }

    pub fn outline(&self) -> Manifest {
        Manifest { disk_layers: self.disk.layers(), ..Manifest::new(self.size, self.settings.clone()) }
    }
}

impl Heading {
    pub fn what(&self) -> String {
        let line = self.line.map(|line| format!("line {line}: ")).unwrap_or_default();
        format!("{line}step {} ({})", self.number, self.text)
    }
}

/// What one guest does to a disk.
#[derive(Serialize)]
struct Change {
    /// These are made first, if the image lacks them.
    accounts: Vec<String>,
    action: Option<Action>,
    /// Its name in an error.
    #[serde(skip)]
    what: String,
}

impl BuildWorker<'_> {
    pub async fn run_step(&mut self, stage: &mut Stage, heading: &Heading, action: Action) -> Result<()> {
        let (build_log, Heading { number, count, text, .. }) = (self.build_log.clone(), heading);
        let announce = |is_cached: bool| {
            build_log.say(format!("[{number}/{count}] {}{text}", if is_cached { "CACHED " } else { "" }));
        };
        let (what, names_user) = (heading.what(), matches!(action, Action::User(_)));
        let Some(action) = action.apply(&mut stage.settings).map_err(Error::within(&what))? else {
            if let (true, Some(user)) = (names_user, &stage.settings.user) {
                stage.named.note(user);
            }
            announce(false);
            return Ok(());
        };
        let accounts = stage.named.needed_by(&action, &stage.settings);
        self.change(stage, Change { accounts, action: Some(action), what }, announce).await
    }

    /// Makes a change that is no step of its own, and so is not in the log.
    pub async fn copy_quietly(&mut self, stage: &mut Stage, what: String, copy: CopyStep) -> Result<()> {
        self.change(stage, Change { accounts: Vec::new(), action: Some(Action::Copy(copy)), what }, drop).await
    }

    /// Adds the accounts that USER steps have named, and that no step has needed.
    pub async fn finish_steps(&mut self, stage: &mut Stage) -> Result<()> {
        let accounts = std::mem::take(&mut stage.named).rest();
        if accounts.is_empty() {
            return Ok(());
        }
        self.change(stage, Change { what: format!("USER {}", accounts.join(", ")), accounts, action: None }, drop).await
    }

    /// `announce` is told whether the result was cached, before any output.
    async fn change(&mut self, stage: &mut Stage, change: Change, announce: impl FnOnce(bool)) -> Result<()> {
        let outline = stage.outline();
        require_depth(outline.disk_layers.len() + 1)?;
        // What a command fetched for one team is not what another's first build should get.
        let below = (&self.team, &outline.disk_layers, outline.size.disk_mib, &outline.image);
        let key = key("steps", (STEPS_VERSION, below, &change));
        let claim = self.claim(&key, (!stage.force).then_some(Duration::ZERO)).await?;
        announce(matches!(claim, Claim::Cached(_)));
        let _making = match claim {
            Claim::Cached(cached) => {
                stage.disk = cached;
                return Ok(());
            }
            Claim::Missing(making) => making,
        };
        let captured = match &change.action {
            Some(Action::Run(run)) => Box::pin(self.run(outline, &change, run, stage.force)).await,
            _ => Box::pin(self.edit(outline, &change)).await,
        };
        let captured = self.or_dismiss(captured).await.map_err(Error::within(&change.what))?;
        // A mount or a kernel setting that reached the next step would make that depend on what is cached.
        self.leave().await;
        let root = Manifest { drives: Vec::new(), ..Manifest::clone(&captured.manifest_ref.manifest()) };
        let (root, data_bytes) =
            (self.builder.context.storage.keep(root), stage.disk.data_bytes + captured.added_bytes);
        stage.disk = self.builder.remember(&key, root, data_bytes).await?;
        Ok(())
    }

    async fn run(&mut self, mut outline: Manifest, change: &Change, step: &RunStep, force: bool) -> Result<Capture> {
        let RunStep { command, user, variables, mounts, is_offline } = step.clone();
        let mut run = Run { user, variables, ..Run::new(command, RunKind::Step) };
        let attached = self.attach(&mounts, force, &mut run).await?;
        outline.drives = attached.iter().map(|one| one.disk.as_drive()).collect();
        let vm = self.guest(&outline, Role::Sandbox).await?;
        if is_offline {
            vm.egress.iter().for_each(|egress| egress.set_policy(aenv_egress::Policy::offline()));
        }
        let work = async {
            let mut agent = Agent::connect(&vm.connector).await?;
            agent.set_image(&outline.image).await?;
            for name in &change.accounts {
                agent.add_account(name).await?;
            }
            let exit_code = agent.run(&run, |text| self.build_log.output(&without_secrets(text, &mounts))).await?;
            self.require_success(&change.what, exit_code)?;
            agent.freeze().await
        };
        self.in_time(&change.what, vm.while_alive(self.step_limit, work).await)?;
        let captured = vm.capture_disk(&outline).await?;
        self.keep_caches(attached, &captured.manifest_ref.manifest()).await?;
        Ok(captured)
    }

    async fn edit(&mut self, mut outline: Manifest, change: &Change) -> Result<Capture> {
        let (action, origin) = match &change.action {
            Some(Action::Copy(CopyStep { origin, files, .. })) => (Some(EditAction::Copy(files.clone())), Some(origin)),
            other => (other.as_ref().map(|_| EditAction::MakeWorkdir), None),
        };
        let ImageSettings { user, workdir, .. } = outline.image.clone();
        let edit = Edit { user, workdir, accounts: change.accounts.clone(), action };
        if let Some(Origin::Disk(source)) = origin {
            outline.drives.push(source.as_drive());
        }
        let vm = self.guest(&outline, Role::Builder).await?;
        let work = async { send(Agent::connect(&vm.connector).await?, &edit, origin.cloned()).await };
        self.in_time(&change.what, vm.while_alive(self.step_limit, work).await)?;
        vm.capture_disk(&outline).await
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

async fn send(mut agent: Agent, edit: &Edit, origin: Option<Origin>) -> Result<()> {
    let tar: Box<dyn Read + Send> = match origin {
        None | Some(Origin::Disk(_)) => Box::new(io::empty()),
        Some(Origin::Upload(hash)) => return Err(TemplateError::NoFiles(hash).into()),
        Some(Origin::Tar(tar)) => {
            run_blocking(move || tar.measure()).await?.reader().map_err(Error::io("read an upload"))?
        }
        Some(Origin::Selected(files)) => {
            let (tar, writer) = io::pipe().map_err(Error::io("make a pipe"))?;
            let packing = run_blocking(move || files.write(BufWriter::with_capacity(PIPE_BYTES, writer)));
            // A tar whose packing has failed may look whole to the guest.
            let (sent, packed) = tokio::join!(agent.edit(edit, tar), packing);
            return sent.and(packed.map_err(|error| TemplateError::from(error).into()));
        }
    };
    agent.edit(edit, tar).await
}
