//! Checks the requests that create, fork, snapshot, pause and resume a sandbox.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};
use std::time::Duration;

use aenv_api_types::{self as api, MAX_FORKS, Seconds, Strings, WaitFor, untagged};
use aenv_orchestrator::{Lifecycle, NewFork, NewSandbox, NewSnapshot, OnTimeout, Pause, Resume, SandboxInfo, Team};
use aenv_proto::guest::VolumeMount;
use aenv_proto::volume::MAX_MOUNTS;
use serde_json::Number;

use super::images::{VM_KEYS, fill_vm};
use super::{network, request_key};
use crate::control::{Answer, ApiError, Caller};

/// The default timeout in the first version of E2B's API.
pub const V1_TIMEOUT: Duration = Duration::from_secs(15);
pub const V2_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_METADATA_BYTES: usize = 64 << 10;
/// Linux starts no program with a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
const MAX_RETENTION_SECONDS: u32 = 100 * 365 * 86_400;
const MAX_PATH_BYTES: usize = 4095;

/// The server's settings that decide what a request may ask for.
pub struct Rules {
    pub min_paused_retention: u32,
    /// The metadata key whose value names an image.
    pub image_metadata_key: String,
}

impl Rules {
    /// `find_volume` gives the id of the team's volume with that name.
    pub fn new_sandbox(
        &self,
        team: &Team,
        mut body: api::NewSandbox,
        default_timeout: Duration,
        find_volume: impl Fn(&str) -> Option<String>,
    ) -> Answer<NewSandbox> {
        let (mut policy, ingress) = network(body.network.take().unwrap_or_default())?;
        policy.offline |= body.allow_internet_access == Some(false);
        let mut new = NewSandbox {
            lifecycle: self.lifecycle(&body)?,
            timeout: body.timeout.map_or(default_timeout, Seconds::duration),
            metadata: body.metadata.take().unwrap_or_default(),
            env: body.env_vars.take().unwrap_or_default(),
            policy,
            ingress,
            volumes: volume_mounts(body.volume_mounts.take().unwrap_or_default(), find_volume)?,
            ..NewSandbox::of(team.clone())
        };
        fill_vm(&mut new, body, &self.image_metadata_key)?;
        check_metadata(&new.metadata)?;
        check_variables(&new.env)?;
        Ok(new)
    }

    fn lifecycle(&self, body: &api::NewSandbox) -> Answer<Lifecycle> {
        let mut lifecycle = Lifecycle::default();
        if body.auto_pause == Some(true) {
            lifecycle.on_timeout = OnTimeout::Pause { memory: body.auto_pause_memory != Some(false) };
        } else if body.auto_pause_memory == Some(false) {
            return Err(ApiError::bad_request("autoPauseMemory goes only with autoPause: true; leave it out"));
        }
        lifecycle.auto_resume = body.auto_resume.as_ref().is_some_and(|resume| resume.enabled == Some(true));
        lifecycle.paused_retention = self.paused_retention(body.paused_retention_seconds.as_ref())?;
        if lifecycle.auto_resume && lifecycle.on_timeout == (OnTimeout::Pause { memory: false }) {
            return Err(ApiError::bad_request(
                "autoResume needs the memory that autoPauseMemory: false drops; leave one out",
            ));
        }
        Ok(lifecycle)
    }

    pub fn paused_retention(&self, seconds: Option<&Number>) -> Answer<Option<Duration>> {
        let Some(seconds) = seconds else { return Ok(None) };
        let (min, max) = (self.min_paused_retention, MAX_RETENTION_SECONDS);
        match seconds.as_f64() {
            Some(seconds) if seconds.fract() == 0.0 && (min.into()..=max.into()).contains(&seconds) => {
                Ok(Some(Duration::from_secs_f64(seconds)))
            }
            _ => Err(ApiError::bad_request(format!(
                "pausedRetentionSeconds must be null or a whole number from {min} to {max}"
            ))),
        }
    }
}

fn volume_mounts(wanted: Vec<api::VolumeMount>, find: impl Fn(&str) -> Option<String>) -> Answer<Vec<VolumeMount>> {
    let refuse = |problem: String| ApiError::bad_request(format!("volumeMounts: {problem}"));
    if wanted.len() > usize::from(MAX_MOUNTS) {
        return Err(refuse(format!("a sandbox takes at most {MAX_MOUNTS}")));
    }
    let mut taken = HashSet::new();
    let checked = wanted.into_iter().map(|api::VolumeMount { name, path, read_only }| {
        let parts: Vec<_> = Path::new(&path).components().collect();
        let is_plain = matches!(&parts[..], [Component::RootDir, _, ..]) && !parts.contains(&Component::ParentDir);
        if !is_plain || path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(refuse(format!("the path {path:?} must be absolute, without `..`, and other than /")));
        }
        if !taken.insert(Path::new(&path).to_owned()) {
            return Err(refuse(format!("the path {path:?} is given twice")));
        }
        let id = find(&name).ok_or_else(|| refuse(format!("the volume {name:?} was not found; create it first")))?;
        Ok(VolumeMount { id, name, path, read_only: read_only.unwrap_or(false) })
    });
    checked.collect()
}

/// A fork's children have their parent's metadata, with that of the fork on top.
pub fn check_child_metadata(parent: &SandboxInfo, fork: &NewFork) -> Answer<()> {
    check_metadata(BTreeMap::from_iter(parent.metadata.iter().chain(&fork.metadata)))
}

fn check_metadata<'a>(metadata: impl IntoIterator<Item = (&'a String, &'a String)>) -> Answer<()> {
    if metadata.into_iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA_BYTES {
        return Err(ApiError::bad_request("metadata is larger than the limit of 64 KiB"));
    }
    Ok(())
}

fn check_variables(env: &Strings) -> Answer<()> {
    for (name, value) in env {
        let too_long = name.len() + value.len() > MAX_VARIABLE_BYTES;
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') || too_long {
            let rule = "a variable has a name without `=`, holds no NUL and is shorter than 128 KiB";
            return Err(ApiError::bad_request(format!("envVars: cannot set {name:?}: {rule}")));
        }
    }
    Ok(())
}

/// `image_key` is the server's `--image-metadata-key`.
pub fn new_fork(caller: &Caller, request: api::ForkSandbox, image_key: &str) -> Answer<NewFork> {
    let request_key = request_key(caller, ("fork", &request.id, &request.body))?;
    let api::ForkOptions { count, timeout, metadata, env_vars } = request.body;
    let mut new = NewFork::new(count.unwrap_or(1), timeout.map_or(V1_TIMEOUT, Seconds::duration));
    if !(1..=MAX_FORKS).contains(&new.count) {
        return Err(ApiError::bad_request(format!("count must be from 1 to {MAX_FORKS}")));
    }
    (new.metadata, new.env) = (metadata.unwrap_or_default(), env_vars.unwrap_or_default());
    new.request_key = request_key;
    if let Some(key) = VM_KEYS.into_iter().chain([image_key]).find(|key| new.metadata.contains_key(*key)) {
        let rule = "a fork has its parent's image, sizes and drives; leave it out";
        return Err(ApiError::bad_request(format!("metadata {key}: {rule}")));
    }
    check_metadata(&new.metadata)?;
    check_variables(&new.env)?;
    Ok(new)
}

pub fn new_snapshot(caller: &Caller, api::CreateSnapshot { id, body }: api::CreateSnapshot) -> Answer<NewSnapshot> {
    check_metadata(body.metadata.iter().flatten())?;
    Ok(NewSnapshot {
        request_key: request_key(caller, ("snapshot", &id, &body))?,
        name: body.name.as_deref().map(|name| untagged(name).to_owned()),
        metadata: body.metadata.unwrap_or_default(),
        memory: body.memory != Some(false),
        wait_for_disk: body.wait_for == Some(WaitFor::Disk),
        wait_for_store: body.wait_for == Some(WaitFor::Store),
    })
}

pub fn pause(options: &api::PauseOptions) -> Pause {
    Pause {
        memory: options.memory != Some(false),
        require_healthy_guest: options.require_healthy_guest == Some(true),
        wait_for_disk: options.wait_for == Some(WaitFor::Disk),
        wait_for_store: options.wait_for == Some(WaitFor::Store),
        ..Pause::default()
    }
}

pub fn resume(options: &api::ResumeOptions) -> Resume {
    let mut resume = Resume::new(options.timeout.map_or(V2_TIMEOUT, Seconds::duration));
    resume.memory = options.memory != Some(false);
    resume.on_timeout =
        options.auto_pause.map(|pause| if pause { OnTimeout::Pause { memory: true } } else { OnTimeout::Kill });
    resume
}
