//! What a RUN step has mounted. Other disks reach its guest as drives, and secrets only ever reach its memory.

use aenv_proto::guest::{MountSource, Ownership, Run, StepMount};
use serde::{Serialize, Serializer};

use super::{BuildWorker, Disk, key};
use crate::model::{Drive, Manifest, Result, VmSize};

/// A cache gains a layer with each use, and its layers are never merged. At this depth a build starts it anew.
const MAX_CACHE_LAYERS: usize = 150;
/// Hiding a shorter line of a secret would garble the log, and give away as much as it hides.
const MIN_HIDDEN_BYTES: usize = 4;

/// Its serialized form is part of a step's key, and so has neither a secret nor what a cache holds.
#[derive(Clone, Serialize)]
pub struct Mount {
    /// It is empty for a secret that is only a variable.
    pub target: String,
    pub kind: MountKind,
}

#[derive(Clone, Serialize)]
pub enum MountKind {
    Bind {
        #[serde(serialize_with = "layers_of")]
        disk: Disk,
        path: String,
        is_writable: bool,
    },
    Cache {
        id: String,
        /// What it holds at first.
        #[serde(serialize_with = "layers_of")]
        seed: Disk,
        path: String,
        is_writable: bool,
        ownership: Ownership,
    },
    Tmpfs {
        bytes: Option<u64>,
    },
    Secret {
        id: String,
        #[serde(skip)]
        value: String,
        variable: Option<String>,
        ownership: Ownership,
    },
    Script(String),
}

fn layers_of<S: Serializer>(disk: &Disk, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    disk.layers().serialize(serializer)
}

impl Disk {
    /// The guest may write to it, since that also lets it replay a journal. What it writes is dropped unless it is kept.
    pub(super) fn as_drive(&self) -> Drive {
        Drive { size_mib: self.size_mib(), read_only: false, layers: self.layers() }
    }
}

/// A disk that a step has as a drive.
pub(super) struct Attached {
    pub disk: Disk,
    /// If it is a cache that the step may change, the key under which the changes are kept.
    kept_as: Option<String>,
}

impl BuildWorker<'_> {
    /// Adds the mounts and their variables to `run`, and returns its drives. With `force`, a build's caches start anew.
    pub(super) async fn attach(&mut self, mounts: &[Mount], force: bool, run: &mut Run) -> Result<Vec<Attached>> {
        let mut drives = Vec::new();
        for Mount { target, kind } in mounts.iter().cloned() {
            let source = match kind {
                MountKind::Bind { disk, path, is_writable } => {
                    drives.push(Attached { disk, kept_as: None });
                    MountSource::Drive { path, is_writable, create: None }
                }
                MountKind::Cache { id, seed, path, is_writable, ownership } => {
                    let key = key("mounts", (&self.team, id, seed.layers(), &path, ownership));
                    let disk = match self.caches.get(&key) {
                        Some(of_this_build) => Some(of_this_build.clone()),
                        None if force => None,
                        None => self.builder.cached(&key).await?.filter(|disk| disk.layers().len() < MAX_CACHE_LAYERS),
                    };
                    drives.push(Attached { disk: disk.unwrap_or(seed), kept_as: is_writable.then_some(key) });
                    MountSource::Drive { path, is_writable, create: Some(ownership) }
                }
                MountKind::Tmpfs { bytes } => MountSource::Tmpfs { bytes },
                MountKind::Secret { value, variable, ownership, id: _ } => {
                    run.variables.extend(variable.map(|name| (name, value.clone())));
                    MountSource::File { text: value, ownership }
                }
                MountKind::Script(text) => {
                    MountSource::File { text, ownership: Ownership { uid: 0, gid: 0, mode: 0o755 } }
                }
            };
            run.mounts.extend((!target.is_empty()).then_some(StepMount { target, source }));
        }
        Ok(drives)
    }

    /// Keeps what a step has left in its caches. `captured` has the step's drives.
    pub(super) async fn keep_caches(&mut self, attached: Vec<Attached>, captured: &Manifest) -> Result<()> {
        for (Attached { kept_as, .. }, Drive { size_mib, layers, .. }) in attached.into_iter().zip(&captured.drives) {
            let Some(key) = kept_as else { continue };
            let outline = Manifest::new(VmSize { disk_mib: *size_mib, ..captured.size }, Default::default());
            let kept = self.builder.context.storage.keep(Manifest { disk_layers: layers.clone(), ..outline });
            let disk = self.builder.remember(&key, kept, 0).await?;
            self.caches.insert(key, disk);
        }
        Ok(())
    }
}

/// Replaces the secrets in a step's output. That comes in whole lines, so each line of a secret is hidden by itself.
pub(super) fn without_secrets(text: String, mounts: &[Mount]) -> String {
    let values = mounts.iter().filter_map(|mount| match &mount.kind {
        MountKind::Secret { value, .. } => Some(value.trim()),
        _ => None,
    });
    let lines = values.clone().flat_map(str::lines).map(str::trim).filter(|line| line.len() >= MIN_HIDDEN_BYTES);
    let mut parts = Vec::from_iter(values.filter(|value| !value.is_empty()).chain(lines));
    // One secret may be a part of another.
    parts.sort_by_key(|part| std::cmp::Reverse(part.len()));
    parts.into_iter().fold(text, |text, part| text.replace(part, "***"))
}

#[test]
fn a_secret_is_in_no_key_and_no_output() {
    let secret = |value: &str| {
        let (id, ownership) = ("id".to_owned(), Ownership { uid: 0, gid: 0, mode: 0 });
        Mount {
            target: String::new(),
            kind: MountKind::Secret { id, value: value.to_owned(), variable: None, ownership },
        }
    };
    assert_eq!(key("steps", secret("one")), key("steps", secret("another")));
    let mounts = [secret("abc\n"), secret("{\r\n  abcdef\r\n}"), secret("")];
    assert_eq!(without_secrets("{ abcdef abc }\n".to_owned(), &mounts), "{ *** *** }\n");
}
