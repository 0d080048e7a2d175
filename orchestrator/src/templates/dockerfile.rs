//! Builds the stages of a Dockerfile, each from the steps that its instructions come to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::SystemTime;

use aenv_dockerfile::context::{Context, Files};
use aenv_dockerfile::{self as file, Base, Dockerfile, Source, State};
use aenv_oci::{Fetched, Login};
use aenv_proto::guest::{Command, CopyFiles, CopySource, Ownership};
use aenv_service::tasks::run_blocking;
use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};

use super::bases::{Opened, Outer, decompressed};
use super::build::{
    Action, BuildWorker, CopyStep, Disk, Heading, Mount, MountKind, Origin, RunStep, Stage, literal, shortened,
};
use super::download::{Download, download, failure};
use super::recipe::give_copy_to_the_present_user;
use super::{BuildUser, Sizes, TemplateService};
use crate::model::{Error, Result, TemplateError};
use crate::storage::ImageName;

/// In a tar of selected files, this pattern matches each of them.
const EACH_SELECTED: &str = "*";
/// Where a disk that holds a part of the context, or a cache, has that.
const CONTENT: &str = "/content";

/// A Dockerfile with all that its build needs. It holds secrets.
#[derive(Clone)]
pub struct FromDockerfile {
    pub file: Dockerfile,
    /// The hash under which the tar of its context was uploaded.
    pub context: Option<String>,
    /// The rules to use in place of the context's `.dockerignore`.
    pub ignore: Option<String>,
    pub secrets: BTreeMap<String, String>,
    /// The logins for registries, by their hosts.
    pub logins: BTreeMap<String, Login>,
}

impl FromDockerfile {
    pub(super) fn require_secrets(&self) -> Result<()> {
        for step in self.file.outlined_steps() {
            for mount in step.action.mounts() {
                // An id that has a variable of the image in it is known only at its step.
                if let file::MountKind::Secret { id, is_required: true, .. } = &mount.kind
                    && !id.contains('\0')
                    && !self.secrets.contains_key(id)
                {
                    return Err(TemplateError::NoSecret { line: step.line, id: id.clone() }.into());
                }
            }
        }
        Ok(())
    }
}

pub(super) struct DockerfileBuild<'a, 'b> {
    templates: &'a TemplateService,
    worker: &'a mut BuildWorker<'b>,
    recipe: &'a FromDockerfile,
    context: Arc<Context>,
    sizes: Sizes,
    /// The stages that are done, and the outside images and templates that steps have read.
    done: HashMap<Base, (Opened, State)>,
}

impl<'a, 'b> DockerfileBuild<'a, 'b> {
    pub async fn new(
        templates: &'a TemplateService,
        worker: &'a mut BuildWorker<'b>,
        recipe: &'a FromDockerfile,
        upload: Option<Fetched>,
        sizes: Sizes,
    ) -> Result<Self> {
        let (ignore, scratch) = (recipe.ignore.clone(), templates.builder.scratch.clone());
        let open = move || {
            let copy = upload.as_ref().map(|upload| decompressed(upload, &scratch)).transpose()?.flatten();
            let copy = copy.map(|copy| Fetched::of_file(copy.into_file(), "the context".to_owned())).transpose()?;
            Context::of_archive(copy.or(upload).as_ref(), ignore.as_deref()).map_err(of_context)
        };
        let context = run_blocking(open).await?.into();
        Ok(Self { templates, worker, recipe, context, sizes, done: HashMap::new() })
    }

    /// Returns the target, with the configuration that its instructions have given it.
    pub async fn run(mut self, force: bool) -> Result<Opened> {
        let (file, build_log) = (&self.recipe.file, self.worker.build_log.clone());
        file.notes.iter().for_each(|note| build_log.say(format!("note: {note}")));
        let (count, mut number, mut last) = (file.outlined_steps().count(), 0, None);
        for from in &file.stages {
            build_log.begin("base");
            build_log.say(format!("[base] {}", shortened(&from.written)));
            let is_kept = file.lineage().any(|stage| stage.number == from.number);
            let what = format!("line {}: {}", from.line, shortened(&from.written));
            let (mut opened, mut state) = self.open(&from.base, is_kept).await.map_err(Error::within(what))?;
            opened.stage.force = force;
            for file::Step { line, written, action } in
                file.steps(from.number, &mut state).map_err(TemplateError::from)?
            {
                number += 1;
                build_log.begin(number);
                let mut heading = Heading { number, count, text: shortened(&written), line: Some(line) };
                let actions = Box::pin(self.lower(action, &heading)).await.map_err(Error::within(heading.what()))?;
                if actions.is_empty() {
                    build_log.say(format!("[{number}/{count}] {}: nothing matches", heading.text));
                }
                for mut action in actions {
                    if matches!(action, Action::Env(_)) {
                        heading.text = action.to_string();
                    }
                    if self.templates.build_user == BuildUser::AsE2b {
                        give_copy_to_the_present_user(&mut action, &opened.stage);
                    }
                    self.worker.run_step(&mut opened.stage, &heading, action).await?;
                }
            }
            opened.config = state.config.clone();
            self.done.insert(Base::Stage(from.number), (opened.clone(), state));
            last = Some(opened);
        }
        Ok(last.expect("a Dockerfile has a stage"))
    }

    /// The template's disk size binds only the stages that `is_kept` says it is made of. It may enlarge the others.
    async fn open(&mut self, base: &Base, is_kept: bool) -> Result<(Opened, State)> {
        if let Some(done) = self.done.get(base).filter(|_| !is_kept || matches!(base, Base::Stage(_))) {
            return Ok(done.clone());
        }
        let name;
        let outer = match base {
            Base::Stage(_) => unreachable!("a stage comes after those that it needs"),
            Base::Scratch => Outer::Nothing,
            Base::Template(name) => Outer::Template(name),
            Base::Image(reference) => {
                let credentials = self.recipe.logins.get(reference.registry()).cloned();
                name = ImageName { reference: reference.clone(), credentials, team: self.worker.team.clone() };
                Outer::Image(&name)
            }
        };
        let sizes = Sizes { disk_mib: self.sizes.disk_mib.filter(|_| is_kept), ..self.sizes };
        let mut opened = Box::pin(self.templates.open_base(self.worker, outer, sizes, false)).await?;
        opened.stage.size.disk_mib = opened.stage.size.disk_mib.max(self.sizes.disk_mib.unwrap_or(0));
        let done = (opened.clone(), State::of_image(opened.config));
        if !is_kept {
            self.done.insert(base.clone(), done.clone());
        }
        Ok(done)
    }

    async fn disk(&mut self, base: &Base) -> Result<Disk> {
        Ok(self.open(base, false).await?.0.stage.disk)
    }

    /// Gets what an instruction reads, and returns the actions that carry it out.
    async fn lower(&mut self, action: file::Action, heading: &Heading) -> Result<Vec<Action>> {
        Ok(vec![match action {
            file::Action::Copy(copy) => return Ok(self.copies(copy).await?.into_iter().map(Action::Copy).collect()),
            file::Action::Env(pairs) => {
                Action::Env(pairs.into_iter().map(|(name, text)| (name, literal(&text))).collect())
            }
            file::Action::Workdir(path) => Action::Workdir(literal(&path)),
            file::Action::User(user) => Action::User(literal(&user)),
            file::Action::Run(file::Run { program, variables, mounts: wanted, is_offline }) => {
                let mut mounts = Vec::new();
                for file::Mount { target, kind } in wanted {
                    mounts.extend(self.mount(kind, heading).await?.map(|kind| Mount { target, kind }));
                }
                Action::Run(RunStep { command: Command::Program(program), user: None, variables, mounts, is_offline })
            }
        }])
    }

    /// Returns `None` for a secret that is not required and was not given.
    async fn mount(&mut self, kind: file::MountKind, heading: &Heading) -> Result<Option<MountKind>> {
        let owned = |file::Ownership { uid, gid, mode }| Ownership { uid, gid, mode };
        Ok(Some(match kind {
            file::MountKind::Bind { from: Some(from), source, is_writable } => {
                MountKind::Bind { disk: self.disk(&from).await?, path: source, is_writable }
            }
            file::MountKind::Bind { from: None, source, is_writable } => {
                let disk = self.disk_of_context(source, heading).await?;
                MountKind::Bind { disk, path: CONTENT.to_owned(), is_writable }
            }
            file::MountKind::Cache { id, seed, is_writable, ownership } => {
                let (from, path) = seed.unwrap_or((Base::Scratch, CONTENT.to_owned()));
                MountKind::Cache { id, seed: self.disk(&from).await?, path, is_writable, ownership: owned(ownership) }
            }
            file::MountKind::Secret { id, variable, is_required, ownership } => match self.recipe.secrets.get(&id) {
                Some(value) => MountKind::Secret { id, value: value.clone(), variable, ownership: owned(ownership) },
                None if is_required => {
                    return Err(TemplateError::NoSecret { line: heading.line.unwrap_or_default(), id }.into());
                }
                None => return Ok(None),
            },
            file::MountKind::Tmpfs { bytes } => MountKind::Tmpfs { bytes },
            file::MountKind::Script(text) => MountKind::Script(text),
        }))
    }

    /// Copies a part of the context to an empty disk, which is cached as any step's result is.
    async fn disk_of_context(&mut self, source: String, heading: &Heading) -> Result<Disk> {
        let sources = vec![Source::Path { pattern: source.clone(), unpack: false }];
        let copy = file::Copy { sources, destination: CONTENT.to_owned(), ..file::Copy::default() };
        let not_found = || of_context(aenv_dockerfile::context::Error::NotFound(source.into()));
        let copy = self.copies(copy).await?.pop().ok_or_else(not_found)?;
        let mut stage: Stage = self.open(&Base::Scratch, false).await?.0.stage;
        self.worker.copy_quietly(&mut stage, heading.what(), copy).await?;
        Ok(stage.disk)
    }

    /// Each archive that is unpacked is a copy of its own, and the files between two archives are one copy.
    async fn copies(&mut self, copy: file::Copy) -> Result<Vec<CopyStep>> {
        let file::Copy { from, sources, destination, owner, mode } = copy;
        let (owner, source) = (owner.as_deref().map(literal), CopySource::Tar(EACH_SELECTED.to_owned()));
        let request = CopyFiles { source, destination: literal(&destination), owner, keep_owners: false, mode };
        let (mut copies, mut selected, mut on_disk) = (Vec::new(), Vec::new(), Vec::new());
        for source in sources {
            match source {
                Source::Path { pattern, .. } if from.is_some() => on_disk.push(pattern),
                Source::Path { pattern, unpack } => {
                    let context = self.context.clone();
                    let found = run_blocking(move || context.select(&pattern)).await.map_err(of_context)?;
                    selected.extend(found.into_iter().map(|files| (files, unpack)));
                }
                Source::Heredoc { name, text } => {
                    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                    selected.push((Files::of_text(&name, text, now), false));
                }
                Source::Url { url, checksum, unpack } => {
                    selected.push((self.download(&url, checksum.as_ref()).await?, unpack));
                }
            }
        }
        if let Some(from) = from.filter(|_| !on_disk.is_empty()) {
            let disk = self.disk(&from).await?;
            let files = CopyFiles { source: CopySource::Drive(on_disk), keep_owners: true, ..request.clone() };
            copies.push(CopyStep { content: disk.layers().join(" "), origin: Origin::Disk(disk), files });
        }
        copies.extend(run_blocking(move || group(selected, &request)).await?);
        Ok(copies)
    }

    async fn download(&self, url: &reqwest::Url, checksum: Option<&aenv_oci::Digest>) -> Result<Files> {
        let (builder, limit) = (&self.templates.builder, self.worker.step_limit);
        let work = tokio::time::timeout(limit, download(&builder.context.outside, url, checksum, &builder.scratch));
        let outcome = self.worker.cancel.run_until_cancelled(work).await.ok_or(crate::model::VmError::Stopped)?;
        let Download { content, modified } =
            outcome.map_err(|_| failure(url, format!("it timed out after {limit:?}")))??;
        let path = percent_decode_str(url.path()).decode_utf8_lossy();
        // This is Docker's name for the file of a URL that has none.
        let name = path.rsplit('/').find(|part| !matches!(*part, "" | "." | "..")).unwrap_or("__unnamed__");
        Ok(Files::of_download(name, content, modified))
    }
}

fn of_context(error: aenv_dockerfile::context::Error) -> Error {
    TemplateError::Context(error).into()
}

/// Each selection comes with whether it is unpacked if it is an archive. This call blocks, as it hashes them all.
fn group(selected: Vec<(Files, bool)>, request: &CopyFiles) -> Result<Vec<CopyStep>> {
    let mut origins = Vec::new();
    for (files, unpack) in selected {
        match (unpack.then(|| files.as_archive().cloned()).flatten(), origins.last_mut()) {
            (Some(archive), _) => origins.push(Origin::Tar(archive)),
            (None, Some(Origin::Selected(earlier))) => earlier.append(files),
            (None, _) => origins.push(Origin::Selected(files)),
        }
    }
    let step = |origin| {
        let (content, files) = match &origin {
            Origin::Tar(archive) => {
                let mut hash = Sha256::new();
                std::io::copy(&mut archive.raw(), &mut hash).map_err(Error::io("read an archive"))?;
                let (source, destination) = (CopySource::Tar(".".to_owned()), format!("{}/", request.destination));
                (hex::encode(hash.finalize()), CopyFiles { source, destination, keep_owners: true, ..request.clone() })
            }
            Origin::Selected(files) => (files.content_hash().map_err(of_context)?, request.clone()),
            Origin::Upload(_) | Origin::Disk(_) => unreachable!("only the two kinds above were collected"),
        };
        Ok(CopyStep { origin, content, files })
    };
    origins.into_iter().map(step).collect()
}
